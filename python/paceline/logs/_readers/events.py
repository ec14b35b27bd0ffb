"""TensorBoard event files, through the tensorboard package and without TensorFlow."""

import functools
import itertools
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal
from paceline.logs._names import decision_key, is_held_out, is_loss
from paceline.logs._readers.columns import Column, Columns, warn
from paceline.logs._readers.lines import Progress

with needs_extra("cli"):
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    from tensorboard.util.tensor_util import make_ndarray

# Larger records hold images, graphs or histograms. Their checksums would take most of the time.
_MAX_CHECKED = 1024
_MAX_RECORD = 2**28
_BFLOAT16 = 14
_NUMBER_TYPES = {1, 2, 3, 9, 19, _BFLOAT16}  # float, double, int32, int64 and half.

_length_checksum = functools.lru_cache(1024)(masked_crc32c)


def read_events(path: Path, files: list[Path], progress: Progress) -> Columns:
    """The `files` at `path`. With several runs, each name starts with its run's folder."""
    several = len({file.parent for file in files}) > 1
    runs: defaultdict[str, _Run] = defaultdict(_Run)
    columns, rows, done = Columns(), itertools.count(1), 0
    columns.is_one_run = False  # Each tag has steps of its own.
    for file in files:
        folder = file.parent.relative_to(path).as_posix() if several else "."
        run = runs["" if folder == "." else f"{folder}/"]
        columns.restarts.append(next(rows))
        for count, (place, event) in enumerate(_events_in(file)):
            run.take(next(rows), event)
            if count % 5000 == 0:
                progress(done + place)
        done += file.stat().st_size
    for prefix, run in runs.items():
        for tag in run.values:
            run.fill(columns[prefix + tag], tag)
    return columns


class _Run:
    """Each value comes with its step, so a tag such as `epoch` is a series like any other."""

    def __init__(self) -> None:
        self.values, self._steps = Columns(), Columns()
        self._purges: list[tuple[int, int]] = []
        self._rewinds: list[tuple[int, int]] = []  # Where a training loss's step went back.
        self._last_steps: dict[str, int] = {}

    def take(self, row: int, event: Event) -> None:
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            self._purges.append((row, event.step))  # What a writer's `purge_step` leaves.
        for tag, value in _scalars_in(event):
            self.values[tag].add(row, value)
            self._steps[tag].add(row, event.step)
            if event.step < self._last_steps.get(tag, 0) and _is_loss_by_step(tag):
                self._rewinds.append((row, event.step))
            self._last_steps[tag] = event.step

    def fill(self, column: Column, tag: str) -> None:
        (rows, values), (_, steps) = self.values[tag].arrays(), self._steps[tag].arrays()
        # A decision is too rare to show by its own steps that a resume has replaced it.
        purges = sorted(self._purges + self._rewinds) if decision_key(tag) else self._purges
        purge_rows, purge_steps = np.reshape(purges, (-1, 2)).T
        limits = np.minimum.accumulate(np.append(purge_steps, np.inf)[::-1])[::-1]
        kept = steps < limits[np.searchsorted(purge_rows, rows)]
        if len(column):
            raise ValueError(
                f"two runs give the tag {escape_for_terminal(tag)!r} one name. Read one of them"
            )
        column.extend(rows[kept], values[kept])
        column.steps, column.unit = steps[kept], "epochs" if _is_by_epoch(tag) else "steps"


def _is_by_epoch(tag: str) -> bool:
    """Keras names the tags that it logs against the epoch so."""
    return tag.startswith("epoch_")


def _is_loss_by_step(tag: str) -> bool:
    return is_loss(tag) and not (is_held_out(tag) or decision_key(tag) or _is_by_epoch(tag))


def _events_in(path: Path) -> Iterator[tuple[int, Event]]:
    """Each record is its length, that length's checksum, its data and their checksum."""
    with path.open("rb") as file:
        size, place = os.fstat(file.fileno()).st_size, 0
        while place + 12 <= size:
            head = file.read(12)
            length, checksum = struct.unpack("<QI", head)
            damaged = f"{escape_for_terminal(path.name)} is damaged at byte {place}"
            if checksum != _length_checksum(head[:8]) or length > _MAX_RECORD:
                if _ends_in_zeros(file, place + 11):
                    break
                raise ValueError(damaged)
            if place + length + 16 > size:
                break
            data, (checksum,) = file.read(length), struct.unpack("<I", file.read(4))
            if length <= _MAX_CHECKED and checksum != masked_crc32c(data):
                if _ends_in_zeros(file, place + length + 15):
                    break
                raise ValueError(damaged)
            try:
                yield place, Event.FromString(data)
            except DecodeError:
                if _ends_in_zeros(file, place + length + 15):
                    break
                raise ValueError(damaged) from None
            place += length + 16
        if place < size:
            warn(f"the last record of {escape_for_terminal(path.name)} is torn, and is dropped")


def _ends_in_zeros(file: BinaryIO, place: int) -> bool:
    """A crash can leave a file at its full length, with its last blocks never written."""
    file.seek(place)
    return not any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b""))


def _scalars_in(event: Event) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if (kind := value.WhichOneof("value")) == "simple_value":
            yield value.tag, value.simple_value
        elif kind == "tensor" and value.tensor.dtype in _NUMBER_TYPES:
            is_scalar = not value.tensor.tensor_shape.dim
            if is_scalar and value.metadata.plugin_data.plugin_name in ("", "scalars"):
                yield value.tag, _number_in(value.tensor)


def _number_in(tensor: Any) -> float:
    if tensor.dtype != _BFLOAT16:
        return float(make_ndarray(tensor))
    # tensorboard cannot convert it. It is the upper half of a float32.
    bits = (
        tensor.half_val[0] if tensor.half_val else int.from_bytes(tensor.tensor_content, "little")
    )
    return float(np.uint32((bits & 0xFFFF) << 16).view(np.float32))
