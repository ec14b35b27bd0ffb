"""Splitting a block of a table into cells, and reading their numbers, with Apache Arrow.

Nothing here hands Arrow a Python value or asks it for a NumPy array, since either makes it import
pandas where that is installed, which takes longer than reading most logs.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from paceline.logs._readers.columns import Floats
from paceline.logs._readers.layout import SPACES, rows_of
from paceline.logs._readers.numbers import EITHER, MISSING

Mask = NDArray[np.bool_]
Row = tuple[int, list[str]]

_PLAIN = r"(?i)^[-+]?((\d+[{0}]?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_NUMBER_LIKE = r"(?i)^[-+]?\d[\d.,' ]*(e[-+]?\d+)?$|^(tensor|np\.float\d+)\("
_MISSING = f"(?i)^({'|'.join(sorted(MISSING))})$"


class Cells:
    """One column of a block. Each cell is `plain`, `unusual`, a `word`, or else missing."""

    def __init__(self, texts: Any, *, decimal_commas: bool) -> None:
        self._texts = pc.ascii_trim(texts, ' \t"')
        self._lengths = _viewed(pc.binary_length(self._texts), np.int32)
        self.plain: Mask = self._lengths > 0
        self.unusual = self.word = np.zeros(len(self.plain), np.bool_)
        if decimal_commas or (values := self._parsed(self._texts)) is None:
            self.plain = self.matching(_PLAIN.format(".," if decimal_commas else "."))
            if decimal_commas:
                self.plain &= ~self.matching(f"^{EITHER.pattern}$")
            self.unusual = ~self.plain & self.matching(_NUMBER_LIKE)
            self.word = ~(self.plain | self.unusual | self.matching(_MISSING))
            values = self._parsed(pc.replace_substring(self._texts, ",", "."))
        assert values is not None
        self.values: Floats = values  # Of the plain cells.

    def __getitem__(self, index: int) -> str:
        return str(self._texts[int(index)].as_py())

    def texts(self, which: Mask) -> list[str]:
        return list(_filtered(self._texts, which).to_pylist())

    def matching(self, pattern: str) -> Mask:
        matches = pc.match_substring_regex(self._texts, pattern)
        return _viewed(pc.cast(matches, pa.uint8()), np.uint8).astype(np.bool_)

    def longest(self, which: Mask) -> str:
        return self[int(np.argmax(self._lengths * which))] if which.any() else ""

    def _parsed(self, texts: Any) -> Floats | None:
        try:
            return _viewed(pc.cast(_filtered(texts, self.plain), pa.float64()), np.float64)
        except pa.ArrowInvalid:
            return None


class Block(NamedTuple):
    lines: NDArray[np.int64]  # On which each row of the expected width ends.
    columns: list[Cells]
    misfits: list[Row]  # The rows of any other width.


def split(text: str, first_line: int, delimiter: str, width: int, *, decimal_commas: bool) -> Block:
    """`text` is whole rows, and ends in a newline."""
    if delimiter == SPACES:
        text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text))
    content, names = text.encode(), [str(i) for i in range(width)]
    misfits: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        misfits[row.number - 1] = row.text
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    columns = [pa.concat_arrays(column.chunks or [pa.nulls(0, pa.string())]) for column in table]
    fits = np.ones(table.num_rows + len(misfits), np.bool_)
    fits[list(misfits)] = False
    heights = np.ones(len(fits), np.int64)
    if '"' in text:  # A quoted cell may span lines.
        heights[fits] += sum(_viewed(pc.count_substring(each, "\n"), np.int32) for each in columns)
        heights[~fits] += np.array([row.count("\n") for row in misfits.values()], np.int64)
        if heights.sum() > text.count("\n") or not all(map(_is_closed, misfits.values())):
            line = first_line + int(np.argmax(heights > 1))
            raise ValueError(f"line {line}: a cell has no end. Is a quote left open?")
    lines = first_line - 1 + np.cumsum(heights)
    return Block(
        lines[fits],
        [Cells(each, decimal_commas=decimal_commas) for each in columns],
        [
            (int(lines[i]), cells)
            for i, row in misfits.items()
            for _, cells in rows_of([row], delimiter)
        ],
    )


def _is_closed(row: str) -> bool:
    return "\n" not in row or row.count('"') % 2 == 0


def _filtered(cells: Any, which: Mask) -> Any:
    if which.all():
        return cells
    bits = pa.py_buffer(np.packbits(which, bitorder="little"))
    return cells.filter(pa.Array.from_buffers(pa.bool_(), len(which), [None, bits]))


def _viewed(numbers: Any, kind: type[np.generic]) -> NDArray[Any]:
    if not len(numbers):
        return np.empty(0, kind)
    return np.frombuffer(numbers.buffers()[1], kind, numbers.offset + len(numbers))[
        numbers.offset :
    ]
