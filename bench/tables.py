"""The tables that the benchmarks make: rows of cells, as CSV files and as Markdown."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

Row = Sequence[object]
Table = Iterable[Row]  # Its first row has the titles of the columns.


def write_csv(path: Path, table: Table) -> None:
    rows = list(table)  # A table that fails half way must leave no file.
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def read_csv(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def markdown(table: Table) -> str:
    titles, *rows = table
    lines = [_markdown_line(titles), "|---" * len(titles) + "|"]
    lines += [_markdown_line(cells) for cells in rows]
    return "\n".join(lines)


def _markdown_line(cells: Row) -> str:
    return f"| {' | '.join(map(str, cells))} |"
