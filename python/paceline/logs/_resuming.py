"""Finding where a run stopped, from its CSV log. This must work without the `logs` extra."""

import os
from typing import NamedTuple

from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._csv_log import split_cells
from paceline.logs._names import epochs_among, rates_among
from paceline.logs._readers.formats import text_in
from paceline.logs._readers.lines import tidied, warn_torn
from paceline.logs._readers.numbers import is_missing, looks_numeric, marks_of_table, to_number

# `CsvLog` writes commas, but a spreadsheet may have saved the file again with another delimiter.
_DELIMITERS = ",;\t| "


class _Row(NamedTuple):
    line_number: int  # From 1.
    cells: dict[str, str]  # By the names in the nearest header above the row.
    decimal_marks: set[str]


def last_logged(path: str | os.PathLike[str]) -> tuple[int, float]:
    """Return the epoch and the learning rate in the last whole row of a CSV log.

    A row is whole if it ends in a newline. A torn last row is passed over, with a warning.

    Args:
        path: The log, such as one that `CsvLog` wrote.

    Returns:
        The epoch and the rate.

    Raises:
        ValueError: If there is no whole row, or it does not have exactly one epoch and one rate.

    Example:
        >>> with CsvLog("log.csv", ["epoch", "lr"]) as log:
        ...     log.write(epoch=1, lr=0.1)
        >>> last_logged("log.csv")
        (1, 0.1)
    """
    try:
        with open(path, "rb") as file:
            *lines, tail = tidied(text_in(file)).split("\n")
        if tail.strip():
            warn_torn(len(lines) + 1, tail)
        row = _find_last_row(lines)
        epoch = _read_number(row, "epoch", epochs_among(row.cells))
        rate = _read_number(row, "rate", rates_among(row.cells))
    except ValueError as error:
        raise ValueError(f"{escape_for_terminal(path, 200)}: {error}") from None
    return int(epoch), rate


def _read_number(row: _Row, role: str, names: list[str]) -> float:
    """Return the row's "epoch" or "rate", given the names of the columns that may hold it."""
    filled_names = [name for name, cell in row.cells.items() if not is_missing(cell)]
    if len(names) != 1 or names[0] not in filled_names:
        raise ValueError(
            f"line {row.line_number}, its last whole row, does not have exactly one {role}. "
            f"It has: {list_names(filled_names)}"
        )
    cell = row.cells[names[0]]
    value = to_number(cell, set(), row.decimal_marks)
    if value is None or (role == "epoch" and not value.is_integer()):
        raise ValueError(
            f"line {row.line_number} has {escape_for_terminal(cell)!r}, which cannot be the {role}"
        )
    return value


def _find_last_row(lines: list[str]) -> _Row:
    for delimiter in _DELIMITERS:
        row = _find_last_row_with(lines, delimiter)
        if row is not None:
            return row
    raise ValueError("it has no whole row to resume from, under a header that names the epoch")


def _find_last_row_with(lines: list[str], delimiter: str) -> _Row | None:
    """Read upwards to the last row of numbers, and then on to a header that names the epoch."""
    row_number = 0
    row_cells = None
    for number in range(len(lines), 0, -1):
        line = lines[number - 1]
        if delimiter not in line:
            continue
        cells = split_cells(line, delimiter)
        if any(looks_numeric(cell) for cell in cells):
            if row_cells is None and not cells[0].startswith("#"):
                row_number = number
                row_cells = cells
        elif row_cells is not None and epochs_among(cells):
            header = cells
            if len(row_cells) < len(header) or any(row_cells[len(header) :]):
                raise ValueError(f"line {row_number} has {len(row_cells)} cells, not {len(header)}")
            cells_by_name = dict(zip(header, row_cells, strict=False))
            return _Row(row_number, cells_by_name, marks_of_table(row_cells, delimiter))
    return None
