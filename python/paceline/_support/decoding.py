"""Turning a user's file into text."""

import re

# What editors, spreadsheets and shells save. Latin-1 takes any bytes, so there is always a match.
_UNIT_BYTES = {"utf_8": 1, "utf_16": 2, "utf_32": 4, "cp1252": 1, "latin_1": 1}
_SAMPLE_BYTES = 65_536
# Up to the end of the first line that is not ASCII. In UTF-16, half of an emoji can be a newline's
# byte, and is then followed by one that is not ASCII.
_START = re.compile(rb"[\0-\x7f]*.*?(?:[\n\r][\0-\x7f]|\Z)", re.DOTALL)
_PARTS_OF_A_CHARACTER = bytes(range(0x80, 0xF5))  # In UTF-8.


def text_of(content: bytes) -> str:
    """The text of a file, without byte order marks or zero bytes.

    A crash can leave zeros or half of a character, and each resume can add a mark. So the file's
    start alone names its encoding. Without its zeros, UTF-16 that has no mark is Latin-1.
    """
    from charset_normalizer import from_bytes

    start = next(_START.finditer(content, 0, _SAMPLE_BYTES))[0].rstrip(_PARTS_OF_A_CHARACTER)
    # Its scores are made for prose, and would reject a progress bar or a table of numbers. These
    # settings turn them off, so that it takes the first encoding in which the sample is valid.
    matches = from_bytes(
        _padded(start, 4),
        cp_isolation=list(_UNIT_BYTES),
        preemptive_behaviour=False,
        steps=1,
        chunk_size=1,
        threshold=1e9,
        language_threshold=1e9,
    )
    encoding = matches[0].encoding
    text = _padded(content, _UNIT_BYTES[encoding]).decode(encoding, "replace")
    if "\0" in text:  # Much faster than a replace that finds nothing.
        text = text.replace("\0", "")
    return text.replace("\ufeff", "")


def _padded(content: bytes, unit: int) -> bytes:
    """To a whole number of units. Only content that needs padding is copied."""
    return content + bytes(-len(content) % unit)
