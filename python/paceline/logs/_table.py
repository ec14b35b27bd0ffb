"""CSV, TSV and a bare column of numbers."""

import itertools
from collections.abc import Iterator

from paceline._text import inert
from paceline.logs._columns import Columns
from paceline.logs._layout import (
    Layout,
    check_names,
    has_numbers,
    is_comment,
    layout_of,
    names_in,
    rows_of,
)
from paceline.logs._lines import looks_cut, warn_torn
from paceline.logs._numbers import is_missing, looks_numeric, marks_shown, to_number

_Row = tuple[int, list[str]]
_CELLS_PER_BATCH = 50_000
_MAX_TITLE_LINES = 50


def read_table(sample: list[str], rest: Iterator[str]) -> Columns:
    return _TableReader(layout_of(sample)).read(itertools.chain(sample, rest))


class _TableReader:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._names = layout, layout.names
        self._columns = Columns()
        self._marks: dict[str, set[str]] = {}  # The decimal marks that each column has shown.
        self._batch: list[_Row] = []
        # Rows that are not data. Before a repeated header they are its title or a torn row.
        self._strays: list[_Row] = []
        self._last_line = ""

    def read(self, lines: Iterator[str]) -> Columns:
        for name in filter(None, self._names):
            self._columns[name]
        for row in rows_of(self._noting_the_last(lines), self._layout.delimiter):
            if row[0] > self._layout.header_line:
                self._take(row)
        if not self._strays and self._ends_torn():
            self._strays.append(self._batch.pop())
        for line, cells in self._strays:
            warn_torn(line, ",".join(cells))
        self._convert_batch()
        return self._columns

    def _noting_the_last(self, lines: Iterator[str]) -> Iterator[str]:
        for self._last_line in lines:
            yield self._last_line

    def _take(self, row: _Row) -> None:
        line, cells = row
        width = len(self._names)
        fits = len(cells) == width or (len(cells) > width and len(names_in(cells)) <= width)
        is_data = cells[0].isdigit() or has_numbers(cells)
        if is_comment(cells) and not self._is_header(cells):
            return
        if fits and is_data:
            if self._strays:
                self._refuse_stray()
            if len(self._batch) * width >= _CELLS_PER_BATCH:
                self._convert_batch()
            self._batch.append(row)
        elif not is_data and self._is_header(cells):
            self._start_again(line, names_in(cells))
        elif not all(map(is_missing, cells)):
            self._strays.append(row)
            if len(self._strays) > _MAX_TITLE_LINES:
                self._refuse_stray()

    def _is_header(self, cells: list[str]) -> bool:
        """The same header, or one with other columns that shares at least half of the names."""
        given = {name.casefold() for name in names_in(cells)}
        shared = given & {name.casefold() for name in self._names}
        return 2 * len(shared) >= len(self._names) and (len(given) > 1 or len(self._names) == 1)

    def _start_again(self, line: int, names: list[str]) -> None:
        check_names(names, line)
        self._convert_batch()
        for number, cells in self._strays:
            if looks_numeric(cells[0]):
                warn_torn(number, ",".join(cells))
        self._strays = []
        known = {name.casefold(): name for name in self._columns}
        self._names = [
            name if name in self._columns else known.get(name.casefold(), name) for name in names
        ]
        self._columns.restarts.append(line)

    def _refuse_stray(self) -> None:
        line, cells = self._strays[0]
        problem = f"has {len(cells)} cells, not {len(self._names)}"
        if len(cells) == len(self._names):
            problem = "holds no number"
        raise ValueError(f"line {line} {problem}: {inert(','.join(cells))!r}")

    def _ends_torn(self) -> bool:
        if not self._batch or self._last_line.endswith("\n") or not self._last_line.strip():
            return False
        *earlier, last = (cells[-1].strip() for _, cells in self._batch[-21:])
        return looks_cut(last, earlier)

    def _convert_batch(self) -> None:
        batch, self._batch = self._batch, []
        lines = [line for line, _ in batch]
        by_column = zip(*(cells for _, cells in batch), strict=False)
        for name, cells in zip(self._names, by_column, strict=False):
            if name:
                self._convert(name, lines, cells)

    def _convert(self, name: str, lines: list[int], cells: tuple[str, ...]) -> None:
        column = self._columns[name]
        if "," not in self._layout.marks and "_" not in "".join(cells):
            try:
                values = list(map(float, filter(None, cells)))
            except ValueError:
                pass
            else:
                column.rows.extend(itertools.compress(lines, cells))
                column.values.extend(values)
                column.note_spellings(map(str.strip, cells))
                return
        own = self._marks[name] = self._marks.get(name, set()) | marks_shown(cells)
        marks = own | self._layout.marks
        spelled = []
        for line, cell in zip(lines, cells, strict=True):
            if is_missing(cell):
                continue
            if (value := to_number(cell, own, marks, line)) is None:
                column.add_word(line, cell.strip())
            else:
                column.add(line, value)
                spelled.append(cell.strip().replace(",", "."))
        column.note_spellings(spelled)
