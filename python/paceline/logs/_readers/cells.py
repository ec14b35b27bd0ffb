"""Splitting a block of a table into cells, and reading their numbers, with Apache Arrow.

Nothing here hands Arrow a Python value or asks it for a NumPy array, since either makes it import
pandas where that is installed, which takes longer than reading most logs.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from paceline.logs._readers.blocks import block_end
from paceline.logs._readers.columns import Floats, Rows
from paceline.logs._readers.layout import SPACES, rows_of
from paceline.logs._readers.numbers import EITHER, MISSING

Mask = NDArray[np.bool_]
Row = tuple[int, list[str]]

_MAX_RESERVED = 2**28  # Arrow reserves the length of a whole block for each column of strings.
_PADDING = " \t"
_PLAIN = r"^[-+]?((\d+[{0}]?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_NUMBER_LIKE = r"^[-+]?\pN[\pN.,' ]*(e[-+]?\d+)?%?$|^(tensor|np\.float\d+)\("
_MISSING = f"^({'|'.join(sorted(MISSING))})$"
_NULLS = sorted({case(text) for text in MISSING for case in (str.lower, str.upper, str.title)})


class Cells:
    """One column of a block. Each cell is `plain`, `unusual`, a `word`, or else missing."""

    def __init__(self, texts: Any, *, decimal_commas: bool) -> None:
        self._texts = texts
        self._lengths = _viewed(pc.binary_length(texts), np.int32)
        self.plain: Mask = self._lengths > 0
        self.unusual = self.word = np.zeros(len(self.plain), np.bool_)
        filled = _filtered(texts, self.plain)
        # A failure costs far more for each cell than a success, so a few cells are tried first.
        is_likely = not decimal_commas and _parsed(filled.slice(0, 8)) is not None
        values = _parsed(filled) if is_likely else None
        is_text = not (is_likely or decimal_commas)
        self.values: Floats = self._sort_out(decimal_commas, is_text) if values is None else values

    def _sort_out(self, decimal_commas: bool, is_text: bool) -> Floats:
        """Gives the values of the plain cells. In a column of text, one pass settles most cells."""
        filled, plain = self.plain, _PLAIN.format(".," if decimal_commas else ".")
        unsure = self.matching(f"{plain}|{_NUMBER_LIKE}|{_MISSING}", filled) if is_text else filled
        self.plain = self.matching(plain, unsure)
        if decimal_commas:
            self.plain &= ~self.matching(f"^{EITHER.pattern}$", self.plain & (self._lengths <= 8))
        near = self.matching(f"{_NUMBER_LIKE}|{_MISSING}", unsure & ~self.plain)
        self.word = filled & ~self.plain & ~near
        self.unusual = self.matching(_NUMBER_LIKE, near)
        values = _parsed(pc.replace_substring(_filtered(self._texts, self.plain), ",", "."))
        assert values is not None
        return values

    def __getitem__(self, index: SupportsInt) -> str:
        return str(self._texts[int(index)].as_py())

    def texts(self, which: Mask) -> list[str]:
        return list(_filtered(self._texts, which).to_pylist())

    def distinct(self, which: Mask) -> tuple[list[str], NDArray[np.int32]]:
        """The texts, and each cell's place among them."""
        encoded = _filtered(self._texts, which).dictionary_encode()
        return encoded.dictionary.to_pylist(), _viewed(encoded.indices, np.int32)

    def matching(self, pattern: str, among: Mask) -> Mask:
        found = among.copy()
        if among.any():
            cells = _filtered(self._texts, among)
            matches = pc.match_substring_regex(cells, pattern, ignore_case=True)
            found[among] = _mask(matches)
        return found

    def marks_shown(self, which: Mask, besides: set[str]) -> set[str]:
        """The decimal marks that plain cells use beyond doubt."""
        marked = {mark: self.matching(rf"[{mark}]\d", which) for mark in {".", ","} - besides}
        return {
            mark
            for mark, found in marked.items()
            if (found & ~self.matching(f"^{EITHER.pattern}$", found)).any()
        }

    def longest(self, which: Mask) -> str:
        return self[int(np.argmax(self._lengths * which))] if which.any() else ""


class Block(NamedTuple):
    last_line: int
    lines: Rows  # On which each row of the expected width ends.
    columns: list[Cells]
    misfits: list[Row]  # The rows of any other width.
    is_cut_short: bool  # Whether rows after `last_line` were left out.
    unclosed: int | None  # The line of a quote that is never closed.

    def starting_at(self, line: int) -> "Block":
        """With the file's line numbers, where `split` counts from 0."""
        if self.unclosed is not None:
            line += self.unclosed
            raise ValueError(f"line {line}: a cell has no end. Is a quote left open?")
        return self._replace(
            last_line=line + self.last_line,
            lines=line + self.lines,
            misfits=[(line + own, cells) for own, cells in self.misfits],
        )


class Numbers(NamedTuple):
    height: int
    columns: list[tuple[Mask | slice, Floats]]  # Which cells are filled, and their values.


def numbers_in(text: str, delimiter: str, width: int) -> Numbers | None:
    """None unless every cell is a plain number or missing.

    This is about twice as fast as `split`, which first makes a string of each cell.
    """
    try:
        table = _table(text, delimiter, width, pa.float64())
    except pa.ArrowInvalid:
        return None
    found = Numbers(table.num_rows, [])
    for cells in (_joined(column.chunks) for column in table):
        filled = _mask(cells.is_valid()) if cells.null_count else slice(None)
        found.columns.append((filled, _viewed(cells, np.float64)[filled]))
    return found


def split(rows: str, delimiter: str, width: int, *, decimal_commas: bool) -> Block:
    """`rows` are whole, and end in a newline."""
    text = rows[: block_end(rows, 0, _MAX_RESERVED // width)]
    misfits: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        misfits[row.number - 1] = row.text
        return "skip"

    table = _table(text, delimiter, width, pa.string(), set_aside)
    columns = [_joined(column.chunks) for column in table]
    fits = np.ones(table.num_rows + len(misfits), np.bool_)
    fits[list(misfits)] = False
    heights = np.ones(len(fits), np.intc)
    if '"' in text:  # A quoted cell may span lines.
        heights[fits] += sum(_viewed(pc.count_substring(each, "\n"), np.int32) for each in columns)
        heights[~fits] += np.array([row.count("\n") for row in misfits.values()], np.intc)
        if heights.sum() > text.count("\n") or not all(map(_is_closed, misfits.values())):
            return Block(0, heights[:0], [], [], False, int(np.argmax(heights > 1)))
    lines = np.cumsum(heights, dtype=np.intc) - 1
    if any(each in text and each != delimiter for each in _PADDING) or '"' in text:
        columns = [pc.ascii_trim(each, _PADDING + '"') for each in columns]
    return Block(
        int(lines[-1]),
        lines[fits],
        [Cells(each, decimal_commas=decimal_commas) for each in columns],
        [
            (int(lines[i]), cells)
            for i, row in misfits.items()
            for _, cells in rows_of([row], delimiter)
        ],
        len(text) < len(rows),
        None,
    )


def _table(
    text: str, delimiter: str, width: int, kind: Any, on_misfit: Callable[[Any], str] | None = None
) -> Any:
    if delimiter == SPACES:
        text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text))
    content, names = text.encode(), [str(i) for i in range(width)]
    # With threads of its own, Arrow can hang or abort at exit once a cell has failed to convert.
    return csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values='"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=on_misfit,
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, kind), null_values=_NULLS, check_utf8=False
        ),
        memory_pool=pa.system_memory_pool(),  # Arrow's own keeps what it frees from NumPy.
    )


def _joined(chunks: list[Any]) -> Any:
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays([pa.nulls(0, pa.string()), *chunks])


def _parsed(cells: Any) -> Floats | None:
    try:
        # Copied, so that Arrow's allocator holds only one block at a time.
        return _viewed(pc.cast(cells, pa.float64()), np.float64).copy()
    except pa.ArrowInvalid:
        return None


def _is_closed(row: str) -> bool:
    return "\n" not in row or row.count('"') % 2 == 0


def _filtered(cells: Any, which: Mask) -> Any:
    if which.all():
        return cells
    bits = pa.py_buffer(np.packbits(which, bitorder="little"))
    return cells.filter(pa.Array.from_buffers(pa.bool_(), len(which), [None, bits]))


def _mask(flags: Any) -> Mask:
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1], np.uint8), bitorder="little")
    return bits[flags.offset : flags.offset + len(flags)].view(np.bool_)


def _viewed(numbers: Any, kind: type[np.generic]) -> NDArray[Any]:
    if not len(numbers):
        return np.empty(0, kind)
    return np.frombuffer(numbers.buffers()[1], kind, numbers.offset + len(numbers))[
        numbers.offset :
    ]
