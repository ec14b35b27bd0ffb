"""The lines of a text file, however it was saved."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

from paceline._text import encoding_of, inert
from paceline.logs._columns import warn

MAX_LINE = 1_000_000

Progress = Callable[[int], None]  # Is told how many bytes have been read.


def decoded(file: BinaryIO, start: bytes) -> TextIO:
    """Every kind of line ending reads as a newline."""
    return io.TextIOWrapper(file, encoding_of(start), "replace")


def lines_of(text: TextIO, progress: Progress | None) -> Iterator[str]:
    """With their newlines, so that a torn last one shows."""
    number = 0
    while line := text.readline(MAX_LINE + 2):
        number += 1
        if len(line) > MAX_LINE and len(line.rstrip("\n")) > MAX_LINE:
            raise ValueError(f"line {number} is longer than {MAX_LINE:,} characters")
        if not line.isascii() or "\0" in line:
            # A crash can leave zero bytes, and each resume can add a byte order mark.
            line = line.translate(_CLEANED)
        if progress is not None and number % 20_000 == 0 and text.seekable():
            progress(text.buffer.tell())
        yield line


_CLEANED = str.maketrans({"\0": None, "\ufeff": None, "\xa0": " ", "\u2212": "-"})


def looks_cut(last: str, earlier: list[str]) -> bool:
    """Whether a number at the very end of a file, with no newline, has lost its tail."""
    if not earlier:
        return False
    if not last:
        return all(earlier)
    try:
        value, previous = (float(text.replace(",", ".")) for text in (last, earlier[-1]))
    except ValueError:
        return _is_number(earlier[-1]) and not _is_number(last)
    if "e-" in earlier[-1].lower():  # 5e-05 cut to 5, or to 5e-0.
        return abs(value) >= 1 > abs(previous) * 100
    decimals = {len(text.replace(",", ".").partition(".")[2]) for text in earlier}
    own = len(last.replace(",", ".").partition(".")[2])
    return len(earlier) >= 10 and len(decimals) == 1 and own < decimals.pop() and last[-1].isdigit()


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


def warn_torn(number: int, line: str) -> None:
    warn(f"line {number} is torn or incomplete, and is dropped: {inert(line.strip())!r}")
