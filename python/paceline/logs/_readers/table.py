"""CSV, TSV and a bare column of numbers, with what a run leaves in them: resumes and torn rows."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.text import escape_for_terminal
from paceline.logs._readers import cells as arrow
from paceline.logs._readers.cells import Block, Mask, Row, rows_of
from paceline.logs._readers.columns import Columns, Floats, Rows, warn
from paceline.logs._readers.labels import Labels
from paceline.logs._readers.layout import (
    Layout,
    check_names,
    has_numbers,
    is_comment,
    is_like,
    layout_of,
    names_in,
)
from paceline.logs._readers.lines import BLOCK, Progress, line_end, lines_from, looks_cut, warn_torn
from paceline.logs._readers.numbers import (
    ambiguity_of,
    is_missing,
    looks_numeric,
    marks_shown,
    to_number,
)

_SAMPLE_LINES = 1000
_MAX_TITLE_LINES = 50
_MAX_CELL = 131_072
_MAX_RESERVED = 2**28  # Arrow reserves the length of a whole block for each column.
_MISSING, _NUMBER, _WORD, _AMBIGUOUS = range(4)


def read_table(text: str, progress: Progress) -> Columns:
    sample = lines_from(text, 0, _SAMPLE_LINES)
    layout = layout_of(sample)
    reader, line = _TableReader(layout), layout.header_line + 1
    start, size = sum(map(len, sample[: layout.header_line])), BLOCK
    stop = _end_of_whole_rows(text, start, layout.delimiter)
    while start < stop:
        size = min(2 * size, BLOCK, _MAX_RESERVED // reader.width)
        rows = text[start : min(_block_end(text, start + size, start), stop)]
        block = arrow.split(rows, layout.delimiter, reader.width, line)
        if header_line := reader.take(block):  # The rest is split again, in a block as small.
            rows = "".join(lines_from(rows, 0, header_line - line + 1))
        start, size, line = start + len(rows), len(rows), (header_line or block.last_line) + 1
        progress(start)
    reader.finish()
    if stop < len(text):
        warn_torn(line, text[stop:])
    return reader.columns


def _block_end(text: str, place: int, start: int) -> int:
    """At the end of a line, and not inside a quoted cell."""
    end = line_end(text, place)
    quotes = text.count('"', start, end) if text.find('"', start, end) >= 0 else 0
    while quotes % 2 and (quote := text.find('"', end, place + _MAX_CELL)) >= 0:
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
    rows = [row for _, row in rows_of([s for s in lines if s.count('"') % 2 == 0], delimiter)]
    ends = [row[-1] for row in rows[:-1] if len(row) == len(rows[-1]) and has_numbers(row)]
    return last if ends and has_numbers(rows[-1]) and looks_cut(rows[-1][-1], ends) else len(text)


class _Cells(NamedTuple):
    """One column of a block."""

    kinds: NDArray[Any]
    values: Floats  # Where the kind is _NUMBER.
    texts: list[str]  # The distinct cells, or at most a few where `places` is None.
    places: NDArray[np.int32] | None  # Of each cell among them.


class _TableReader:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._names, self.width = layout, layout.names, layout.width
        self._marks: dict[str, set[str]] = {}  # The decimal marks that each column has shown.
        self._labels: dict[str, Labels] = {}
        self.columns = Columns()
        for name in filter(None, self._names):
            self.columns[name]
        # Rows that are not data. Before a repeated header they are its title or a torn row.
        self._strays: list[Row] = []

    def take(self, block: Block) -> int | None:
        """Stops at a header that changes the columns, and gives its line."""
        names = self._names + [""] * (self.width - len(self._names))
        parsed = [self._parsed(*each) for each in zip(names, block.columns, strict=True)]
        is_data, others = self._sorted_out(block, parsed)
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
        for index, name in enumerate(self._names):
            if name:
                self._store(name, block.lines, parsed[index], is_data)
                if uneven:
                    lines, texts = zip(*((line, row[index]) for line, row in uneven), strict=True)
                    own = self._read(name, list(texts), np.arange(len(texts), dtype=np.int32))
                    self._store(name, np.array(lines), own, np.ones(len(lines), np.bool_))
        if header is None:
            return None
        check_names(names_in(header[1]), header[0])
        self._names, self.width = self._known(names_in(header[1])), len(header[1])
        return header[0]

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

    def _parsed(self, name: str, column: Any) -> _Cells:
        known = self.columns.get(name)
        is_text = known is not None and known.words > _SAMPLE_LINES and not len(known)
        if is_text and not (Labels.may_be_in(name) or arrow.has_comments(column)):  # Such as dates.
            return _Cells(arrow.filled_in(column) * _WORD, np.zeros(len(column)), [], None)
        if "," in self._layout.marks or (values := arrow.as_floats(column)) is None:
            return self._read(name, *arrow.distinct(column))
        texts = column.drop_null().slice(0, 50).to_pylist()
        return _Cells(arrow.filled_in(column).view(np.uint8), values, texts, None)

    def _read(self, name: str, texts: list[str], places: NDArray[np.int32]) -> _Cells:
        own = self._marks[name] = self._marks.get(name, set()) | marks_shown(texts)
        marks = own | self._layout.marks
        kinds, values = np.full(len(texts), _NUMBER), np.zeros(len(texts))
        for i, text in enumerate(texts):
            try:
                if (value := to_number(text, own, marks)) is None:
                    kinds[i] = _MISSING if is_missing(text) else _WORD
                else:
                    values[i] = value
            except ValueError:
                kinds[i] = _AMBIGUOUS
        return _Cells(kinds[places], values[places], texts, places)

    def _sorted_out(self, block: Block, parsed: list[_Cells]) -> tuple[Mask, list[Row]]:
        """Which of a block's rows are data, and those that are neither data nor blank."""
        kinds = np.array([each.kinds for each in parsed], np.uint8)
        is_data = ((kinds == _NUMBER) | (kinds == _AMBIGUOUS)).any(axis=0)
        is_data &= ~kinds[len(self._names) :].any(axis=0)
        if (first := parsed[0]).places is not None:
            is_remark = [text.startswith("#") and is_comment([text]) for text in first.texts]
            is_data &= ~np.array(is_remark, np.bool_)[first.places]
        if not (is_odd := ~is_data & kinds.any(axis=0)).any():
            return is_data, sorted(block.misfits)
        odd = zip(block.lines[is_odd].tolist(), arrow.cells_of(block.columns, is_odd), strict=True)
        return is_data, sorted([*odd, *block.misfits])

    def _store(self, name: str, lines: Rows, cells: _Cells, is_data: Mask) -> None:
        column, kinds = self.columns[name], cells.kinds * is_data
        if (numbers := kinds == _NUMBER).all():  # Then the columns share one array of lines.
            column.extend(lines, cells.values)
        else:
            column.extend(lines[numbers], cells.values[numbers])
        if cells.places is None:
            return column.note_spellings(cells.texts)
        column.note_spellings(cells.texts[i].replace(",", ".") for i in cells.places[numbers][:50])
        for i in np.flatnonzero(kinds == _AMBIGUOUS)[:1]:
            column.refuse(f"line {lines[i]}: {ambiguity_of(cells.texts[cells.places[i]])}")
        if len(words := np.flatnonzero(kinds == _WORD)):
            used, places = np.unique(cells.places[words], return_inverse=True)
            column.add_words(name, lines[words[0]], cells.texts[used[places[0]]], len(words))
            if Labels.may_be_in(name):
                labels = self._labels.setdefault(name, Labels(name))
                labels.extend(lines[words], [cells.texts[i] for i in used], places)
        return None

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
            raise ValueError(f"line {line} {problem}: {escape_for_terminal(','.join(cells))!r}")
