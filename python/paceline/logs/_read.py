"""Recognising a log's format by its content."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from paceline._text import encoding_of, inert
from paceline.logs._json import MAX_DOCUMENT, read_document, read_json_lines, starts_a_document
from paceline.logs._layout import has_numbers
from paceline.logs._lines import Progress, decoded, lines_of
from paceline.logs._log import Log
from paceline.logs._pairs import pairs_in, read_pairs
from paceline.logs._table import read_table

_SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 2_000_000
_START_BYTES = 65_536
_ARCHIVES = {b"PK\x03\x04": "a zip or Excel", b"\x1f\x8b": "a gzip", b"\x89HDF": "an HDF5"}


def read(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Log:
    """Read a training log: a table, JSON, `key:value` text, or TensorBoard's files or folder.

    What is damaged or ambiguous raises ValueError, and what is dropped gives a warning.
    `progress` is told now and then how many bytes have been read.
    """
    try:
        return _read(Path(path), progress)
    except ValueError as error:
        raise ValueError(f"{inert(path, 200)}: {error}") from None


def _read(path: Path, progress: Progress | None) -> Log:
    if not path.is_dir():
        with io.BufferedReader(io.FileIO(path), _START_BYTES) as file:
            start = file.peek(_START_BYTES)
            if not _is_event_file(start):
                with decoded(file, start) as text:
                    return _read_text(text, start, progress)
    from paceline.logs._events import read_events  # It needs an extra.

    return read_events(path, files_at(path), progress).to_log()


def files_at(path: Path) -> list[Path]:
    """The file itself, or a folder's event files."""
    if not path.is_dir():
        return [path]
    # The names hold the time, so that a resumed run's file comes later.
    return sorted(file for file in path.rglob("*tfevents*") if file.is_file())


def _is_event_file(start: bytes) -> bool:
    """It opens with a 64-bit length and a checksum, and then an event's time."""
    return start[3:8] == bytes(5) and start[:3] != bytes(3) and start[12:13] == b"\x09"


def _read_text(text: TextIO, start: bytes, progress: Progress | None) -> Log:
    for signature, archive in _ARCHIVES.items():
        if start.startswith(signature):
            raise ValueError(f"this is {archive} file, and not a log that can be read as it is")
    if starts_a_document(start.decode(encoding_of(start), "replace")):
        return read_document(text.read(MAX_DOCUMENT + 1)).to_log()
    lines = lines_of(text, progress)
    sample = sample_of(lines)
    votes = dict.fromkeys(["table", "json", "pairs"], 0)
    for line in sample:
        if (kind := _kind_of(line)) is not None:
            votes[kind] += 1
    match max(votes, key=votes.__getitem__):
        case "json":
            return read_json_lines(itertools.chain(sample, lines)).to_log()
        case "pairs":
            return read_pairs(itertools.chain(sample, lines)).to_log(strict=False)
    return read_table(sample, lines).to_log()


def sample_of(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    return sample


def _kind_of(line: str) -> str | None:
    line = line.strip()[:5000]
    if re.match(r'\{\s*"', line):
        return "json"
    pairs = pairs_in(line)
    cells = re.split(r"[,;\t|]", line.replace('"', ""))
    if len(pairs) < len(cells) / 2 and (has_numbers(cells) or has_numbers(line.split()[:1])):
        return "table"
    return "pairs" if has_numbers([value for _, value in pairs]) else None
