"""Parquet files, whose columns are read as those of a table."""

from typing import BinaryIO

import numpy as np

from paceline._support.extras import needs_extra
from paceline.logs._readers.cells import distinct, filled_in, viewed
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.labels import Labels

with needs_extra("logs"):
    import pyarrow as pa
    from pyarrow import parquet


def read_parquet(file: BinaryIO) -> Columns:
    try:
        table = parquet.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"this Parquet file is damaged: {error}") from None
    columns, labels, rows = Columns(), [], np.arange(1, table.num_rows + 1, dtype=np.intc)
    for name, chunks in zip(table.column_names, table, strict=True):
        filled, kind = filled_in(cells := chunks.combine_chunks()), cells.type
        if (pa.types.is_floating(kind) or pa.types.is_integer(kind)) and name[:8] != "__index_":
            values = viewed(cells.cast(pa.float64(), safe=False), np.float64)
            columns[name].extend(rows[filled], values[filled])
        elif Labels.may_be_in(name) and not pa.types.is_nested(kind):
            labels.append(Labels(name))
            labels[-1].extend(rows[filled], *distinct(cells.drop_null().cast(pa.string())))
    for each in sorted(labels, key=lambda each: each.is_phase):
        each.regroup(columns)
    return columns
