"""Numbers as tables and programs spell them."""

import re
from collections.abc import Sequence

from paceline._support.text import escape_for_terminal

MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_POWERS = {"k": "e3", "K": "e3", "M": "e6"}
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+)(?:,.*)?\)")
_FRACTION = {
    ".": re.compile(r"[-+]?(?:\d[\d, ']*)?\.\d+(?:[eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?\d[\d. ']*,\d+(?:[eE][-+]?\d+)?"),
}
# 1,234 or 1.234: a fraction, or thousands.
EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([, '])\d{3}(?:\1\d{3})*(?:\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([. '])\d{3}(?:\1\d{3})*(?:,\d+)?"),
}


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING


def looks_numeric(cell: str) -> bool:
    """Under either decimal mark."""
    cell = cell.strip()
    return plain_number(cell.replace(",", ".")) is not None or any(
        pattern.fullmatch(cell) for pattern in GROUPED.values()
    )


def marks_shown(cells: Sequence[str]) -> set[str]:
    """The decimal marks that these cells use beyond doubt."""
    return {
        mark
        for mark, pattern in _FRACTION.items()
        if any(
            mark in cell and pattern.fullmatch(cell) and not EITHER.fullmatch(cell)
            for cell in map(str.strip, cells)
        )
    }


def marks_of_table(cells: Sequence[str], delimiter: str) -> set[str]:
    """There may be two: a spreadsheet rewrites only the cells that it took for numbers."""
    marks = marks_shown(cells)
    if delimiter == ";" and (not marks or any(_FRACTION[","].fullmatch(c.strip()) for c in cells)):
        marks.add(",")
    return marks


def to_number(cell: str, own: set[str], marks: set[str]) -> float | None:
    """None for text. Of the table's decimal `marks`, the cell's column has shown `own`."""
    cell = cell.strip().removesuffix("%").rstrip()
    if wrapped := _TENSOR.fullmatch(cell):
        return plain_number(wrapped[1])
    if EITHER.fullmatch(cell):
        if own == {cell[-4]}:
            return plain_number(cell.replace(",", "."))
        if len(marks) != 1 if cell[-4] == "," else "," in marks:
            raise ValueError(ambiguity_of(cell))
    for mark in marks or ".":
        if grouped := GROUPED[mark].fullmatch(cell):
            return plain_number(cell.replace(grouped[1], "").replace(mark, "."))
    return plain_number(cell.replace(",", ".") if "," in marks else cell)


def ambiguity_of(cell: str) -> str:
    return (
        f"{escape_for_terminal(cell)!r} is ambiguous: it may be a fraction, or thousands. Save the "
        "file with decimal points and no thousands separators"
    )


def plain_number(text: str) -> float | None:
    """None for text, which includes a name such as 1_000 that `float` would take."""
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return None


def printed_number(text: str, *, is_count: bool = False, beside_points: bool = False) -> float:
    """A number as a program prints it for people, such as 2K or 4,200. Otherwise ValueError.

    A single comma marks thousands only in a count, or on a line that also has decimal points.
    """
    if (number := plain_number(text)) is not None:
        return number
    if text[-1:] in _POWERS and (number := plain_number(text[:-1] + _POWERS[text[-1]])) is not None:
        return number
    if GROUPED["."].fullmatch(text) and (is_count or beside_points or not EITHER.fullmatch(text)):
        return float(re.sub("[, ']", "", text))
    if re.fullmatch(r"[-+]?\d+(,\d+)+(\.\d*)?([eE][-+]?\d+)?", text):
        raise ValueError(
            f"{escape_for_terminal(text)!r} is ambiguous: it may be decimals, thousands or a list"
        )
    raise ValueError(f"{escape_for_terminal(text)!r} is not a number")
