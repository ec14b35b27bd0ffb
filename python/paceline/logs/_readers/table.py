"""CSV, TSV and a bare column of numbers, with what a run leaves in them: resumes and torn rows."""

import re
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, suppress

import numpy as np

from paceline._support.text import inert
from paceline.logs._readers.cells import Block, Cells, Mask, Numbers, Row, numbers_in, split
from paceline.logs._readers.columns import Columns, Rows
from paceline.logs._readers.layout import (
    Layout,
    check_names,
    has_numbers,
    is_comment,
    is_like,
    layout_of,
    names_in,
    rows_of,
)
from paceline.logs._readers.lines import (
    BLOCK,
    Progress,
    line_end,
    lines_from,
    looks_cut,
    warn_torn,
)
from paceline.logs._readers.numbers import is_missing, looks_numeric, marks_shown, to_number

_SAMPLE_LINES = 1000
_MAX_TITLE_LINES = 50
_THREADS = 2  # Each holds a few blocks' worth of memory.
_MAX_CELL = 131_072
_MAX_RESERVED = 2**28  # Arrow reserves the length of a whole block for each column of strings.


def read_table(text: str, progress: Progress) -> Columns:
    sample = lines_from(text, 0, _SAMPLE_LINES)
    layout = layout_of(sample)
    reader, line = _TableReader(layout), layout.header_line + 1
    start, size = sum(map(len, sample[: layout.header_line])), BLOCK // 4 + 1
    stop = _end_of_whole_rows(text, start, layout.delimiter)
    while start < stop:
        rows = text[start : min(_block_end(text, start, size), stop)]
        last_line, is_cut_short = reader.take(rows if rows.endswith("\n") else rows + "\n", line)
        if is_cut_short:  # The rest is split again. Blocks no longer than this keep that cheap.
            rows = "".join(lines_from(rows, 0, last_line - line + 1))
            size = len(rows)
        size = min(2 * size, BLOCK)
        start, line = start + len(rows), last_line + 1
        progress(start)
        if reader.is_regular:
            for end, numbers in _plain_blocks(text, start, stop, size, reader.numbers_in):
                reader.take_numbers(numbers, line)
                start, line = end, line + numbers.height
                progress(start)
    for number, cells in reader.strays:
        warn_torn(number, ",".join(cells))
    if stop < len(text):
        warn_torn(line, text[stop:])
    return reader.columns


def _plain_blocks(
    text: str, start: int, stop: int, size: int, parse: Callable[[str], Numbers | None]
) -> Iterator[tuple[int, Numbers]]:
    """Each block's end and numbers, up to the first block that holds anything else.

    They are parsed side by side. How far ahead starts at `size` and doubles, so little is wasted.
    """
    # Where no thread can start, as in an atexit handler, there are no such blocks.
    with suppress(RuntimeError), ExitStack() as stack:
        pool = futures.ThreadPoolExecutor(_THREADS)
        stack.callback(pool.shutdown, cancel_futures=True)
        while start < stop:
            ends = [start]
            while ends[-1] < min(start + size, stop):
                ends.append(min(_block_end(text, ends[-1], min(size, BLOCK)), stop))
            parsed = pool.map(lambda first, end: parse(text[first:end]), ends, ends[1:])
            for end, numbers in zip(ends[1:], parsed, strict=True):
                if numbers is None:
                    return
                yield end, numbers
            start, size = ends[-1], 2 * size


def _block_end(text: str, start: int, size: int) -> int:
    """At the end of a line, and not inside a quoted cell."""
    end = line_end(text, start + size)
    if text.find('"', start, end) < 0:
        return end
    quotes, limit = text.count('"', start, end), end + _MAX_CELL
    while quotes % 2 and (quote := text.find('"', end, limit)) >= 0:
        end = line_end(text, quote)
        quotes += text.count('"', quote, end)
    return end


def _end_of_whole_rows(text: str, start: int, delimiter: str) -> int:
    """Before the last line, if it has no newline and its last cell is visibly cut short."""
    if text.endswith("\n") or not text[(last := text.rfind("\n") + 1) :].strip():
        return len(text)
    if re.search(f'(^|{re.escape(delimiter)})"[^"]+$', text[last:]) and text.count('"', last) % 2:
        return last
    lines = text[max(start, last - _MAX_CELL) :].split("\n")[-21:]
    rows = [cells for line in lines for _, cells in rows_of([line], delimiter)]
    ends = [row[-1].strip() for row in rows[:-1] if len(row) == len(rows[-1]) and has_numbers(row)]
    is_torn = ends and has_numbers(rows[-1]) and looks_cut(rows[-1][-1].strip(), ends)
    return last if is_torn else len(text)


class _TableReader:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._names, self._width = layout, layout.names, layout.width
        self._marks: dict[str, set[str]] = {}  # The decimal marks that each column has shown.
        self.columns = Columns()
        for name in filter(None, self._names):
            self.columns[name]
        # Rows that are not data. Before a repeated header they are its title or a torn row.
        self.strays: list[Row] = []
        self.is_regular = False  # Whether the next block is likely to hold nothing but numbers.

    def numbers_in(self, rows: str) -> Numbers | None:
        return numbers_in(rows, self._layout.delimiter, self._width)

    def take_numbers(self, numbers: Numbers, first_line: int) -> None:
        lines = np.arange(first_line, first_line + numbers.height, dtype=np.intc)
        for name, (filled, values) in zip(self._names, numbers.columns, strict=True):
            if name:
                self.columns[name].extend(lines[filled], values)

    def take(self, rows: str, first_line: int) -> tuple[int, bool]:
        """Gives the last line taken, and whether that was before the end of `rows`."""
        delimiter, decimal_commas = self._layout.delimiter, "," in self._layout.marks
        taken = rows[: _block_end(rows, 0, _MAX_RESERVED // self._width)]
        block = split(taken, first_line, delimiter, self._width, decimal_commas=decimal_commas)
        header_line = self._take_block(block)
        self.is_regular = self._width == len(self._names) and not (
            decimal_commas or header_line or self.strays or any(c.word.any() for c in block.columns)
        )
        return header_line or block.last_line, header_line is not None or len(taken) < len(rows)

    def _take_block(self, block: Block) -> int | None:
        is_data, others = _sorted_out(block)
        data_lines, header = block.lines[is_data], None
        uneven: list[Row] = []
        for line, cells in others:
            if not has_numbers(cells) and is_like(names_in(cells), self._names):
                self._note_resume(line, data_lines)
                if self._known(names_in(cells)) != self._names:
                    header, is_data = (line, cells), is_data & (block.lines < line)
                    break
            elif is_comment(cells) or all(map(is_missing, cells)):
                continue
            elif has_numbers(cells) and len(names_in(cells)) <= len(self._names) <= len(cells):
                self._refuse_strays()
                uneven.append((line, cells))
            else:
                self.strays.append((line, cells))
                if len(self.strays) > _MAX_TITLE_LINES:
                    self._refuse_strays()
        if self.strays and np.any(data_lines > self.strays[0][0]):
            self._refuse_strays()
        self._store(block, is_data, uneven)
        if header is None:
            return None
        check_names(names_in(header[1]), header[0])
        self._names, self._width = self._known(names_in(header[1])), len(header[1])
        return header[0]

    def _known(self, names: list[str]) -> list[str]:
        """In the letter case that they had at first."""
        known = {name.casefold(): name for name in self.columns}
        return [n if n in self.columns else known.get(n.casefold(), n) for n in names]

    def _note_resume(self, line: int, data_lines: Rows) -> None:
        if self.strays and np.any((data_lines > self.strays[0][0]) & (data_lines < line)):
            self._refuse_strays()
        for number, cells in self.strays:
            if looks_numeric(cells[0]):
                warn_torn(number, ",".join(cells))
        self.strays = []
        self.columns.restarts.append(line)

    def _refuse_strays(self) -> None:
        for line, cells in self.strays:
            problem = f"has {len(cells)} cells, not {len(self._names)}"
            if len(cells) == len(self._names):
                problem = "holds no number"
            raise ValueError(f"line {line} {problem}: {inert(','.join(cells))!r}")

    def _store(self, block: Block, is_data: Mask, uneven: list[Row]) -> None:
        for index, cells in enumerate(block.columns):
            if name := "".join(self._names[index : index + 1]):
                extra = [(line, row[index]) for line, row in uneven]
                self._store_column(name, block.lines, cells, is_data, extra)
            elif index >= len(self._names):
                for i in np.flatnonzero(is_data & (cells.plain | cells.unusual | cells.word))[:1]:
                    self.strays = [(block.lines[i], [column[i] for column in block.columns])]
                    self._refuse_strays()

    def _store_column(
        self,
        name: str,
        lines: Rows,
        cells: Cells,
        is_data: Mask,
        extra: list[tuple[int, str]],
    ) -> None:
        column, plain = self.columns[name], cells.plain & is_data
        if plain.all():  # Then the columns share one array of lines.
            column.extend(lines, cells.values)
        else:
            column.extend(lines[plain], cells.values[is_data[cells.plain]])
        spellings = [cells.longest(plain)]
        if len(words := np.flatnonzero(cells.word & is_data)):
            column.add_words(name, lines[words[0]], cells[words[0]], len(words))
        if (unusual := cells.unusual & is_data).any():
            extra = sorted(
                [*extra, *zip(lines[unusual].tolist(), cells.texts(unusual), strict=True)]
            )
        own = self._marks.setdefault(name, set())
        if extra or "," in self._layout.marks:
            own |= cells.marks_shown(plain, besides=own) | marks_shown([cell for _, cell in extra])
        marks = own | self._layout.marks
        for line, cell in extra:
            try:
                value = to_number(cell, own, marks, line)
            except ValueError as error:
                column.refuse(str(error))
                continue
            if value is not None:
                column.add(line, value)
                spellings.append(cell.strip())
            elif not is_missing(cell):
                column.add_words(name, line, cell.strip())
        column.note_spellings(text.replace(",", ".") for text in spellings)


def _sorted_out(block: Block) -> tuple[Mask, list[Row]]:
    """Which of a block's rows are data, and those that are neither data nor blank."""
    is_data = np.logical_or.reduce([cells.plain | cells.unusual for cells in block.columns])
    has_words = np.logical_or.reduce([cells.word for cells in block.columns])
    if (first := block.columns[0]).word.any():
        for i in np.flatnonzero(first.matching("^#", first.word)):
            is_data[i] &= not is_comment([first[i]])
    worded = [
        (int(block.lines[i]), [cells[i] for cells in block.columns])
        for i in np.flatnonzero(has_words & ~is_data)
    ]
    return is_data, sorted([*worded, *block.misfits])
