"""Working out a table's delimiter, header and decimal marks from its first lines."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._log import PATTERN_HINT
from paceline.logs._names import counters_among
from paceline.logs._readers.cells import SPACES, Row, rows_of
from paceline.logs._readers.columns import warn
from paceline.logs._readers.numbers import looks_numeric, marks_of_table

BARE_NAME = "value"
ONE_CELL = "\x1f"  # A delimiter that never occurs.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+(,\d+)?([eE][-+]?\d+)?\s*")
_MILLISECONDS = re.compile(r"[12]\d{12}")  # Since 1970.


class Layout(NamedTuple):
    delimiter: str
    marks: set[str]
    names: list[str]
    header_line: int  # 0 if there is none.
    width: int  # The cells in most rows. Some programs end each row with a delimiter.


def has_numbers(cells: list[str]) -> bool:
    return any(map(looks_numeric, cells))


def is_comment(cells: list[str]) -> bool:
    """Or a rule, as PowerShell and Markdown draw under a header."""
    is_rule = re.fullmatch(r"[-=:+ ]{3,}", "".join(cells)) is not None
    return is_rule or (cells[0].startswith("#") and not _is_failed_value(cells[0]))


def _is_failed_value(cell: str) -> bool:
    return re.fullmatch(r"#[A-Z/0]+[!?]|#?N/?A", cell.strip(), re.IGNORECASE) is not None


def names_in(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    names[0] = names[0].lstrip("# ")
    while names and not names[-1]:
        names.pop()
    return names


def layout_of(sample: list[str]) -> Layout:
    if len(sample) > 1 and sample[0].strip() in ("0", ",0") and "." in sample[1]:
        warn("line 1 is taken for the header that pandas gives a Series, and not for a value of 0")
        sample = [sample[0].replace("0", BARE_NAME), *sample[1:]]
    delimiter = _delimiter_of(sample)
    rows = rows_of(sample, delimiter)
    data = [(line, cells) for line, cells in rows if has_numbers(cells)]
    if not data:
        raise ValueError("the log holds no numbers")
    width = Counter(len(cells) for _, cells in data).most_common(1)[0][0]
    usual = [cells for _, cells in data if len(cells) == width]
    filled = Counter(len(names_in(cells)) for cells in usual).most_common(1)[0][0]
    header = _header_of(rows, width, filled)
    if header is None and delimiter == "," and _has_decimal_commas(sample, data):
        delimiter, rows = ONE_CELL, rows_of(sample, ONE_CELL)
        data, width, filled = [row for row in rows if has_numbers(row[1])], 1, 1
        header = _header_of(rows, 1, 1)
    if header is None and filled == 3 and _MILLISECONDS.fullmatch(data[0][1][0]):
        header = data[0][0] - 1, ["timestamp", BARE_NAME, "step"]  # As MLflow stores a metric.
    if header is None and filled > 1 and len(first := data[0][1]) != width:
        header, width = _header_of(rows, len(first), len(names_in(first))), len(first)
    if header is None and filled > 1:
        line, cells = data[0]
        raise ValueError(
            f"line {line} has {len(cells)} columns ({list_names(cells, 8)}), but no header above "
            f"it names them all. Add one, such as 'step,loss'. {PATTERN_HINT}"
        )
    line, names = header or (0, [BARE_NAME])
    if delimiter == SPACES and len(names) > width:  # "Training Loss  Validation Loss"
        names = re.split(r"\s{2,}", sample[line - 1].strip()) if "  " in sample[line - 1] else names
    if earlier := _earlier_header(rows, line, names):
        line, names, width = earlier
    check_names(names, line)
    cells = [cell for number, row in data if number > line for cell in row]
    return Layout(delimiter, marks_of_table(cells, delimiter), names, line, max(width, len(names)))


def check_names(names: list[str], line: int) -> None:
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise ValueError(
                f"line {line}: the header names {escape_for_terminal(name)!r} {count} times"
            )


def _delimiter_of(sample: list[str]) -> str:
    unquoted = [re.sub(r'"[^"]*"', "0", line) for line in sample[-200:]]
    data = [line for line in unquoted if has_numbers(re.split(r"[\t;|,\s]+", line))]
    # A comma comes late because it may be the decimal mark.
    for delimiter in "\t", ";", "|", ",":
        if 2 * sum(delimiter in line.strip(" \n") for line in data) >= max(len(data), 1):
            return delimiter
    return SPACES if 2 * sum(len(line.split()) > 1 for line in data) > len(data) else ONE_CELL


def _header_of(rows: list[Row], width: int, filled: int) -> Row | None:
    """A row of words that is as wide as the data: one that names a step, or else the nearest."""
    found = None
    for (line, cells), (_, below) in itertools.pairwise(rows):
        if cells[0] == "#" and len(cells) == width + 1:  # As numpy.savetxt writes it.
            cells = cells[1:]
        names = names_in(cells)
        if _is_failed_value(cells[0]) or (len(cells) == width and all(map(looks_numeric, names))):
            break
        if has_numbers(cells) or len(names) < filled or 2 * sum(map(bool, names)) < filled:
            continue
        if width > 1 and len(names) <= width and counters_among(names):
            return line, names
        if has_numbers(below) or is_comment(below):
            found = found if found and is_comment(cells) else (line, names)
    return found


def _earlier_header(
    rows: list[Row], header_line: int, names: list[str]
) -> tuple[int, list[str], int] | None:
    """The file's first, with its rows' width, where most rows are under one that a resume wrote."""
    for (line, cells), (_, below) in itertools.pairwise(rows):
        if line >= header_line:
            break
        is_header = not has_numbers(cells) and is_like(names, names_in(cells))
        if is_header and has_numbers(below) and len(names_in(below)) <= len(cells) <= len(below):
            return line, names_in(cells), len(below)
    return None


def is_like(names: list[str], header: list[str]) -> bool:
    """Whether `names` are the same header, or one that shares at least half of its names."""
    given = {name.casefold() for name in names}
    shared = given & {name.casefold() for name in header}
    return 2 * len(shared) >= max(len(header), 1) and (len(given) > 1 or len(header) == 1)


def _has_decimal_commas(sample: list[str], data: list[Row]) -> bool:
    """Whether this is one named column of numbers such as 0,53. Without a name it may be two."""
    first = data[0][0]
    is_named = any(line.strip() for line in sample[: first - 1])
    return is_named and all(_DECIMAL_COMMA.fullmatch(sample[line - 1]) for line, _ in data)
