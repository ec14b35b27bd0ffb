"""Users' text: decoding it as people save it, and showing it without side effects."""

import codecs
from collections.abc import Iterable

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def encoding_of(start: bytes) -> str:
    """Guess a file's encoding from its first bytes."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # UTF-16 with no mark: in mostly ASCII text, every other byte is 0.
    even, odd = start[:200:2].count(0), start[1:200:2].count(0)
    if abs(even - odd) > len(start[:200]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def inert(text: object, most: int = 80) -> str:
    """`text`, shortened, with nothing in it that a terminal would act on."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:most])
    return shown + "..." if len(whole) > most else shown


def listing(names: Iterable[object], most: int = 40) -> str:
    """Names, for a message."""
    shown = [inert(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"
