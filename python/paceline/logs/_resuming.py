"""Finding where a run stopped, from its CSV log. This must work without the `logs` extra."""

import os

from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._csv_log import cells_in
from paceline.logs._names import epochs_among, rates_among
from paceline.logs._readers.formats import text_in
from paceline.logs._readers.lines import tidied, warn_torn
from paceline.logs._readers.numbers import is_missing, looks_numeric, marks_of_table, to_number


def last_logged(path: str | os.PathLike[str]) -> tuple[int, float]:
    """The epoch and the rate in a CSV log's last whole row, which is one that ends in a newline.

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
        line, row, marks = _last_row(lines)
        filled = [name for name, cell in row.items() if not is_missing(cell)]
        found = []
        for what, names in ("epoch", epochs_among(row)), ("rate", rates_among(row)):
            if len(names) != 1 or names[0] not in filled:
                raise ValueError(
                    f"line {line}, its last whole row, does not have exactly one {what}. "
                    f"It has: {list_names(filled)}"
                )
            value = to_number(cell := row[names[0]], set(), marks)
            if value is None or (what == "epoch" and not value.is_integer()):
                raise ValueError(
                    f"line {line} has {escape_for_terminal(cell)!r}, which cannot be the {what}"
                )
            found.append(value)
    except ValueError as error:
        raise ValueError(f"{escape_for_terminal(path, 200)}: {error}") from None
    return int(found[0]), found[1]


def _last_row(lines: list[str]) -> tuple[int, dict[str, str], set[str]]:
    """Its line, its cells by the names in the nearest header above it, and its decimal marks."""
    for delimiter in ",;\t| ":  # A spreadsheet may have saved it again.
        last: tuple[int, list[str]] | None = None
        for number in range(len(lines), 0, -1):
            if delimiter not in lines[number - 1]:
                continue
            cells = cells_in(lines[number - 1], delimiter)
            if any(map(looks_numeric, cells)):
                last = last or (None if cells[0].startswith("#") else (number, cells))
            elif last is not None and epochs_among(cells):
                if len(last[1]) < len(cells) or any(last[1][len(cells) :]):
                    raise ValueError(f"line {last[0]} has {len(last[1])} cells, not {len(cells)}")
                row = dict(zip(cells, last[1], strict=False))
                return last[0], row, marks_of_table(last[1], delimiter)
    raise ValueError("it has no whole row to resume from, under a header that names the epoch")
