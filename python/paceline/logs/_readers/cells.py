"""Splitting a table's text into cells, with Apache Arrow.

Nothing here hands Arrow a Python value or asks it for a NumPy array, since either makes it import
pandas where that is installed, which takes longer than reading most logs.
"""

import contextlib
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.extras import needs_extra
from paceline.logs._readers.columns import Floats, Rows
from paceline.logs._readers.numbers import MISSING

with needs_extra("logs"):
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

SPACES = " "  # As a delimiter, any run of them.

Mask = NDArray[np.bool_]
Row = tuple[int, list[str]]  # With the number of its last line.

_NULLS = sorted({case(text) for text in MISSING for case in (str.lower, str.upper, str.title)})


class Block(NamedTuple):
    lines: Rows  # Of the rows that have the expected width.
    columns: list[Any]  # Their cells, as Arrow's strings. A missing one is null.
    misfits: list[Row]
    last_line: int


def split(text: str, delimiter: str, width: int, first_line: int) -> Block:
    """`text` holds whole rows."""
    if delimiter == SPACES:
        text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text))
    text = text if text.endswith("\n") else text + "\n"
    columns, misfits = _columns_of(text, delimiter, width)
    fits = np.ones(len(columns[0]) + len(misfits), np.bool_)
    fits[list(misfits)] = False
    heights = np.ones(len(fits), np.intc)
    if '"' in text:  # A quoted cell may span lines.
        for each in columns:
            breaks = viewed(pc.count_substring(each, "\n"), np.int32)
            heights[fits] += breaks * filled_in(each)
        heights[~fits] += np.array([row.count("\n") for _, row in misfits.values()], np.intc)
        is_open = any("\n" in row and row.count('"') % 2 for _, row in misfits.values())
        if is_open or heights.sum() > text.count("\n"):
            line = first_line + int(np.argmax(heights > 1))
            raise ValueError(f"line {line}: a cell has no end. Is a quote left open?")
    lines = np.cumsum(heights, dtype=np.intc) + (first_line - 1)
    by_width: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for index, (own_width, row) in misfits.items():
        by_width[own_width][int(lines[index])] = row + "\n"
    others: list[Row] = []
    for own_width, rows in by_width.items():
        own, _ = _columns_of("".join(rows.values()), delimiter, own_width)
        others += zip(rows, cells_of(own), strict=False)
    return Block(lines[fits], columns, others, int(lines[-1]))


def rows_of(lines: list[str], delimiter: str) -> list[Row]:
    """Those that are not blank, of any width. The last may be cut short inside a quoted cell."""
    text = "".join(line.removesuffix("\n") + "\n" for line in lines)
    before, _, after = text.rpartition('"')
    if text.count('"') % 2 and before.endswith((delimiter, "\n")):
        text = before + after
    block = split(text, delimiter, 1, 1)
    rows = [*zip(block.lines.tolist(), cells_of(block.columns), strict=True), *block.misfits]
    return sorted(row for row in rows if any(row[1]))


def cells_of(columns: list[Any], which: Mask | None = None) -> list[list[str]]:
    """Row by row."""
    if which is not None:
        bits = pa.py_buffer(np.packbits(which, bitorder="little"))
        chosen = pa.Array.from_buffers(pa.bool_(), len(which), [None, bits])
        columns = [each.filter(chosen) for each in columns]
    rows = zip(*(each.to_pylist() for each in columns), strict=True)
    return [[cell or "" for cell in row] for row in rows]


def as_floats(column: Any) -> Floats | None:
    """None unless every cell that is filled holds a number as programs write one."""
    with contextlib.suppress(pa.ArrowInvalid):
        # A failure costs far more for each cell than a success, so a few cells are tried first.
        column.slice(0, 8).cast(pa.float64())
        return viewed(column.cast(pa.float64()), np.float64).copy()
    return None


def distinct(column: Any) -> tuple[list[str], NDArray[np.int32]]:
    """The texts, and each cell's place among them."""
    encoded = column.dictionary_encode(null_encoding="encode")
    texts = [text or "" for text in encoded.dictionary.to_pylist()]
    return texts, viewed(encoded.indices, np.int32)


def has_comments(column: Any) -> bool:
    return bool(pc.any(pc.starts_with(column, "#")).as_py())


def filled_in(column: Any) -> Mask:
    return viewed(column.is_valid().cast(pa.uint8()), np.bool_)


def viewed(numbers: Any, kind: type[np.generic]) -> NDArray[Any]:
    """What stands in the place of a null is arbitrary."""
    end = numbers.offset + len(numbers)
    return np.frombuffer(numbers.buffers()[1] if end else b"", kind, end)[numbers.offset :]


def _columns_of(
    text: str, delimiter: str, width: int
) -> tuple[list[Any], dict[int, tuple[int, str]]]:
    """Also gives the width and the text of each row of another width, by its index."""
    content, names, misfits = text.encode(), [str(i) for i in range(width)], {}

    def set_aside(row: Any) -> str:
        misfits[row.number - 1] = row.actual_columns, row.text
        return "skip"

    # With threads of its own, Arrow can hang or abort at exit.
    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values='"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=_NULLS,
            strings_can_be_null=True,
            check_utf8=False,
        ),
        memory_pool=pa.system_memory_pool(),  # Arrow's own keeps what it frees from NumPy.
    )
    columns = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table]
    if any(each in text and each != delimiter for each in ' \t"'):
        columns = [pc.ascii_trim(each, ' \t"') for each in columns]
    return columns, misfits
