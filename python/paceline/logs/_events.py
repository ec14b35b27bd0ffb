"""TensorBoard event files, through the tensorboard package and without TensorFlow."""

import functools
import itertools
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from paceline._extras import needs_extra
from paceline._text import inert
from paceline.logs._columns import Columns, warn
from paceline.logs._lines import Progress

with needs_extra("cli"):
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    from tensorboard.util.tensor_util import make_ndarray

# Larger records hold images, graphs or histograms. Their checksums would take most of the time.
_MAX_CHECKED = 1024
_MAX_RECORD = 2**28
_NUMBER_TYPES = {1, 2, 3, 9, 14, 19}  # float, double, int32, int64, bfloat16 and half.

_length_checksum = functools.lru_cache(1024)(masked_crc32c)


def read_events(path: Path, files: list[Path], progress: Progress | None) -> Columns:
    """The `files` at `path`. With several runs, each name starts with its run's folder."""
    if not files:
        raise ValueError("the folder holds no TensorBoard event files")
    several = len({file.parent for file in files}) > 1
    columns, rows, done = Columns(), itertools.count(1), 0
    for file in files:
        folder = file.parent.relative_to(path).as_posix() if several else "."
        prefix = "" if folder == "." else f"{folder}/"
        columns.restarts.append(next(rows))
        for count, (place, event) in enumerate(_events_in(file)):
            for tag, value in _scalars_in(event):
                row = next(rows)
                columns["global_step"].add(row, event.step)
                if tag != "global_step":
                    columns[prefix + tag].add(row, value)
            if progress is not None and count % 5000 == 0:
                progress(done + place)
        done += file.stat().st_size
    return columns


def _events_in(path: Path) -> Iterator[tuple[int, Event]]:
    """Each record is its length, that length's checksum, its data and their checksum."""
    with path.open("rb") as file:
        size, place = os.fstat(file.fileno()).st_size, 0
        while place + 12 <= size:
            head = file.read(12)
            length, checksum = struct.unpack("<QI", head)
            damaged = f"{inert(path.name)} is damaged at byte {place}"
            if checksum != _length_checksum(head[:8]) or length > _MAX_RECORD:
                raise ValueError(damaged)
            if place + length + 16 > size:
                break
            data, (checksum,) = file.read(length), struct.unpack("<I", file.read(4))
            if length <= _MAX_CHECKED and checksum != masked_crc32c(data):
                raise ValueError(damaged)
            try:
                yield place, Event.FromString(data)
            except DecodeError:
                raise ValueError(damaged) from None
            place += length + 16
        if place < size:
            warn(f"the last record of {inert(path.name)} is torn, and is dropped")


def _scalars_in(event: Event) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if (kind := value.WhichOneof("value")) == "simple_value":
            yield value.tag, value.simple_value
        elif kind == "tensor" and value.tensor.dtype in _NUMBER_TYPES:
            is_scalar = not value.tensor.tensor_shape.dim
            if is_scalar and value.metadata.plugin_data.plugin_name in ("", "scalars"):
                yield value.tag, float(make_ndarray(value.tensor))
