"""Numbers as tables spell them."""

import re
from collections.abc import Iterable

from paceline._text import inert

_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+)(?:,.*)?\)")
_WITH_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_WITH_POINT = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
# 1,234 or 1.234: a fraction, or thousands.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[. ']\d{3})+(?:,\d+)?"),
}


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING


def looks_numeric(cell: str) -> bool:
    """Under either decimal mark."""
    cell = cell.strip()
    return _plain(cell.replace(",", ".")) is not None or any(
        pattern.fullmatch(cell) for pattern in _GROUPED.values()
    )


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The one that these cells use; None if they do not show it."""
    clear = [cell for cell in map(str.strip, cells) if not _EITHER.fullmatch(cell)]
    commas = sum(_WITH_COMMA.fullmatch(cell) is not None for cell in clear)
    points = sum(_WITH_POINT.fullmatch(cell) is not None for cell in clear)
    if commas or points:
        return "," if commas > points else "."
    return "," if delimiter == ";" else None


def to_number(cell: str, mark: str | None, line: int) -> float | None:
    """None for text."""
    cell = cell.strip()
    if wrapped := _TENSOR.fullmatch(cell):
        return _plain(wrapped[1])
    if _EITHER.fullmatch(cell) and (mark, cell[-4]) in ((None, ","), (",", ".")):
        raise ValueError(
            f"line {line}: {inert(cell)!r} is ambiguous: it may be a fraction, or thousands. "
            "Save the file with decimal points and no thousands separators"
        )
    mark = mark or "."
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(r"[, ']" if mark == "." else r"[. ']", "", cell)
    return _plain(cell.replace(mark, "."))


def _plain(text: str) -> float | None:
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return None
