"""CSV, TSV and a bare column of numbers, with what a run leaves in them: resumes and torn rows."""

import re
from collections.abc import Callable

import numpy as np

from paceline._support.text import inert
from paceline.logs._readers.blocks import MAX_CELL, Blocks
from paceline.logs._readers.cells import Block, Cells, Mask, Numbers, Row, numbers_in, split
from paceline.logs._readers.columns import Columns, Rows, warn
from paceline.logs._readers.labels import Labels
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
from paceline.logs._readers.lines import Progress, lines_from, looks_cut, warn_torn
from paceline.logs._readers.numbers import is_missing, looks_numeric, marks_shown, to_number

_SAMPLE_LINES = 1000
_MAX_TITLE_LINES = 50
_FIRST_SIZE = 2**17  # The characters that are parsed first. Each round then doubles them.


def read_table(text: str, progress: Progress) -> Columns:
    sample = lines_from(text, 0, _SAMPLE_LINES)
    layout = layout_of(sample)
    reader, line = _TableReader(layout), layout.header_line + 1
    start, size = sum(map(len, sample[: layout.header_line])), _FIRST_SIZE
    stop = _end_of_whole_rows(text, start, layout.delimiter)
    with Blocks(text, stop) as blocks:
        while start < stop:
            for end, parsed in blocks.parsed(start, size, reader.parser()):
                last_line, is_cut_short = reader.take(parsed, line)
                if is_cut_short:  # The rest is parsed again, which a small size keeps cheap.
                    size = sum(map(len, lines_from(text, start, last_line - line + 1)))
                    end = start + size
                start, line = end, last_line + 1
                progress(start)
                if is_cut_short:
                    break
            size *= 2
    reader.finish()
    if stop < len(text):
        warn_torn(line, text[stop:])
    return reader.columns


def _end_of_whole_rows(text: str, start: int, delimiter: str) -> int:
    """Before the last line, if it has no newline and its last cell is visibly cut short."""
    if text.endswith("\n") or not text[(last := text.rfind("\n") + 1) :].strip():
        return len(text)
    if re.search(f'(^|{re.escape(delimiter)})"[^"]+$', text[last:]) and text.count('"', last) % 2:
        return last
    lines = text[max(start, last - MAX_CELL) :].split("\n")[-21:]
    rows = [cells for line in lines for _, cells in rows_of([line], delimiter)]
    ends = [row[-1].strip() for row in rows[:-1] if len(row) == len(rows[-1]) and has_numbers(row)]
    is_torn = ends and has_numbers(rows[-1]) and looks_cut(rows[-1][-1].strip(), ends)
    return last if is_torn else len(text)


class _TableReader:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._names, self._width = layout, layout.names, layout.width
        self._marks: dict[str, set[str]] = {}  # The decimal marks that each column has shown.
        self._labels: dict[str, Labels] = {}
        self.columns = Columns()
        for name in filter(None, self._names):
            self.columns[name]
        # Rows that are not data. Before a repeated header they are its title or a torn row.
        self._strays: list[Row] = []
        self._is_regular = False  # Whether the next blocks are likely to hold nothing but numbers.

    def parser(self) -> Callable[[str], Numbers | Block]:
        """For the blocks ahead, up to a new header. Any thread may call it."""
        delimiter, commas = self._layout.delimiter, "," in self._layout.marks
        width, is_regular = self._width, self._is_regular

        def parse(rows: str) -> Numbers | Block:
            numbers = numbers_in(rows, delimiter, width) if is_regular else None
            return numbers or split(rows, delimiter, width, decimal_commas=commas)

        return parse

    def take(self, parsed: Numbers | Block, first_line: int) -> tuple[int, bool]:
        """Gives the last line taken, and whether the blocks after it must be parsed again."""
        if isinstance(parsed, Numbers):
            lines = np.arange(first_line, first_line + parsed.height, dtype=np.intc)
            for name, (filled, values) in zip(self._names, parsed.columns, strict=True):
                if len(values):
                    self._refuse_strays()
                if name:
                    self.columns[name].extend(lines[filled], values)
            return int(lines[-1]), False
        block = parsed.starting_at(first_line)
        header_line = self._take_block(block)
        has_text = any(2 * cells.word.sum() > len(cells.word) for cells in block.columns)
        self._is_regular = self._width == len(self._names) and not (
            header_line or has_text or "," in self._layout.marks
        )
        return header_line or block.last_line, header_line is not None or block.is_cut_short

    def finish(self) -> None:
        rows = [(line, cells) for line, cells in self._strays if has_numbers(cells)]
        if len(rows) > 1:  # A crash tears only one.
            line, cells = rows[0]
            warn(
                f"the last {len(self._strays)} rows do not fit the header, and are dropped: line "
                f"{line} has {len(cells)} cells, not {len(self._names)}. Put a header above them"
            )
        else:
            for line, cells in self._strays:
                warn_torn(line, ",".join(cells))
        for labels in sorted(self._labels.values(), key=lambda each: each.is_phase):
            labels.regroup(self.columns)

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
                self._strays.append((line, cells))
                if len(self._strays) > _MAX_TITLE_LINES:
                    self._refuse_strays()
        if self._strays and np.any(data_lines > self._strays[0][0]):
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
        if self._strays and np.any((data_lines > self._strays[0][0]) & (data_lines < line)):
            self._refuse_strays()
        for number, cells in self._strays:
            if looks_numeric(cells[0]):
                warn_torn(number, ",".join(cells))
        self._strays = []
        self.columns.restarts.append(line)

    def _refuse_strays(self) -> None:
        for line, cells in self._strays:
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
                    self._strays = [(block.lines[i], [column[i] for column in block.columns])]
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
            if Labels.may_be_in(name):
                labels, which = self._labels.setdefault(name, Labels(name)), cells.word & is_data
                labels.extend(lines[which], *cells.distinct(which))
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
