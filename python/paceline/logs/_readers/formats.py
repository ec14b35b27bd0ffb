"""Recognising a log's format by its content."""

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from paceline._support.decoding import text_of
from paceline._support.text import inert
from paceline.logs._log import PATTERN_HINT, Log
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.console import read_console
from paceline.logs._readers.json_logs import read_document, read_json_lines
from paceline.logs._readers.lines import Progress, line_end, lines_from, tidied, uncoloured
from paceline.logs._readers.numbers import looks_numeric
from paceline.logs._readers.pattern import compiled, read_matches
from paceline.logs._readers.steps import to_log

MAX_BYTES = 2_000_000_000

_Reader = Callable[[str, Progress], Columns]
_ARCHIVES = {
    b"PK\x03\x04": "a zip or Excel",
    b"\x1f\x8b": "a gzip",
    b"\x89HDF": "an HDF5",
    b"PAR1\x15": "a Parquet",
}
_NAMED_NUMBER = re.compile(r"""[^\W\d][\w@]{0,3}["')]?(?: ?[:=]\s*["'\[]?| +\[?)[-+]?\.?\d""")
_QUOTED_CELL = re.compile(r'(?:^|(?<=[,;\t])) *"([^"]*)" *(?=[,;\t]|$)')


def read(
    path: str | os.PathLike[str],
    *,
    pattern: str | re.Pattern[str] | None = None,
    progress: Progress | None = None,
) -> Log:
    """Read a training log: what a run printed, a table, JSON, or TensorBoard's files or folder.

    `pattern` is for lines that do not name their numbers. It is a regular expression whose named
    groups are the series, with `step` as the step: `(?P<step>[0-9]+): (?P<loss>[^ ,]+)`.
    `progress` is told now and then how many bytes have been read.

    A damaged or ambiguous file raises ValueError, and what is dropped gives a warning. Where the
    trouble lies in one series, the error waits until that series is asked for.

    >>> with open("train.log", "w") as file:
    ...     print("step 10: loss 2.5", "step 20: loss 2.1", sep="\\n", file=file)
    >>> read("train.log").series("loss")
    (array([10, 20]), array([2.5, 2.1]))
    """
    expression = None if pattern is None else compiled(pattern)
    try:
        columns, hint = _columns_at(Path(path), expression, progress or (lambda done: None))
        log = to_log(columns)
    except ValueError as error:
        raise ValueError(f"{inert(path, 200)}: {error}") from None
    log._hint, log._length = hint, columns.length
    return log


def files_at(path: Path) -> list[Path]:
    """The file itself, or a folder's event files."""
    if not path.is_dir():
        return [path]
    files, seen = [], set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # A link may lead in a circle.
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort(key=lambda name: (Path(folder, name).is_symlink(), name))
        # macOS keeps a file's attributes in a "._" file beside it.
        files += [Path(folder, n) for n in names if "tfevents" in n and not n.startswith("._")]
    # The names hold the time, so that a resumed run's file comes later.
    return sorted(file for file in files if file.is_file())


def _columns_at(
    path: Path, expression: re.Pattern[str] | None, progress: Progress
) -> tuple[Columns, str]:
    """With what to try if a series is not among them."""
    if not path.is_dir():
        with path.open("rb") as file:
            if not _is_event_file(file.peek(13)):
                return _columns_in(file, expression, progress)
    if expression is not None:
        raise ValueError("a pattern reads a file of text, and not TensorBoard's files or a folder")
    from paceline.logs._readers.events import read_events  # It needs an extra.

    return read_events(path, files_at(path), progress), ""


def _is_event_file(start: bytes) -> bool:
    """It opens with a 64-bit length and a checksum, and then an event's time."""
    return start[3:8] == bytes(5) and start[:3] != bytes(3) and start[12:13] == b"\x09"


def _columns_in(
    file: BinaryIO, expression: re.Pattern[str] | None, progress: Progress
) -> tuple[Columns, str]:
    size = os.fstat(file.fileno()).st_size
    text = text_in(file)
    if not text or text.isspace():
        raise ValueError("the file is empty, and holds no numbers")
    if expression is None and (columns := read_document(text)) is not None:
        return columns, ""
    text = tidied(text)

    def in_bytes(characters: int) -> None:
        progress(characters * (size or len(text)) // len(text))

    if expression is not None:
        return read_matches(text, in_bytes, expression), ""
    reader = _reader_of(text)
    return reader(text, in_bytes), PATTERN_HINT if reader is read_console else ""


def text_in(file: BinaryIO) -> str:
    size = os.fstat(file.fileno()).st_size
    # A pipe has no size, so it is read in pieces until it ends or is too long.
    pieces: list[bytes] = []
    while size <= MAX_BYTES and (piece := file.read(2**20 if pieces else size + 1)):
        size += len(piece) if pieces else 0
        pieces.append(piece)
    if size > MAX_BYTES:
        raise ValueError(f"a log of text may have at most {MAX_BYTES:,} bytes")
    content = b"".join(pieces)
    for signature, archive in _ARCHIVES.items():
        if content.startswith(signature):
            raise ValueError(f"this is {archive} file, and not a log that can be read as it is")
    return text_of(content)


def _reader_of(text: str) -> _Reader:
    """By a vote of lines from all over the file, since a banner may run to thousands of them."""
    places = [*(len(text) * i // 8 for i in range(1, 8)), max(len(text) - 4000, 0)]
    starts = {0, *(line_end(text, place) for place in places)}
    lines = [line for start in starts for line in lines_from(text, start, 25)]
    votes = Counter(map(_vote_of, lines))
    readers: list[_Reader] = [read_table, read_json_lines, read_console]
    return max(readers, key=votes.__getitem__) if any(votes) else read_console


def _vote_of(line: str) -> _Reader | None:
    """A row of a table has more bare numbers than named ones."""
    line = uncoloured(line[:2000]).strip()
    if re.match(r'\{\s*"', line):
        return read_json_lines
    line = _QUOTED_CELL.sub(lambda cell: "0" if looks_numeric(cell[1]) else "", line)
    named = len(_NAMED_NUMBER.findall(line))
    if len(cells := re.split(r"[,;\t|]", line)) > 1:
        is_row = sum(map(looks_numeric, cells)) >= max(named, 1)
    else:
        numbers = [looks_numeric(cell) for cell in line.split()]
        is_row = sum(numbers) >= max(2 * numbers.count(False), 1) or (
            any(numbers[:1]) and not named
        )
    return read_table if is_row else read_console if named else None


def read_table(text: str, progress: Progress) -> Columns:
    from paceline.logs._readers import table  # Only a table pays for importing Arrow.

    return table.read_table(text, progress)
