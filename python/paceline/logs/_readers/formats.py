"""Recognising a log's format by its content."""

import functools
import gzip
import os
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from paceline._support.arguments import checked_whole
from paceline._support.text import escape_for_terminal
from paceline.logs._log import PATTERN_HINT, Log
from paceline.logs._names import is_metric
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.folders import only_log_in
from paceline.logs._readers.json_logs import read_document, read_json_lines
from paceline.logs._readers.lines import Progress, line_end, lines_from, tidied, uncoloured
from paceline.logs._readers.numbers import looks_numeric
from paceline.logs._readers.pattern import compiled, read_matches
from paceline.logs._readers.stages import OnlyOneRunError
from paceline.logs._readers.steps import to_log

MAX_BYTES = 2_000_000_000

_Reader = Callable[[str, Progress], Columns]
_OTHER_FILES = {
    b"PK\x03\x04": "a zip or Excel file, or a checkpoint. Give a log as text, such as CSV",
    b"\x89HDF": "an HDF5 file, and not a log",
    b":W&B": "W&B's own file. Give the run's files/output.log, or export its history as CSV",
}
_CONTROL_CODES = re.compile("[\x01-\x06\x0e-\x1a]")  # They are 7% of random bytes.
_NAMED_NUMBER = re.compile(r"""[^\W\d][\w@]{0,3}["')]?(?: ?[:=]\s*["'\[]?| +\[?)[-+]?\.?\d""")
# A progress bar, or a line of a box of names and values.
_NO_TABLE = re.compile(r"\d(it/s|s/it)\b|^\| +[A-Za-z][\w/]* +\| +[-+.\de]* *\|$")
_QUOTED_CELL = re.compile(r'(?:^|(?<=[,;\t])) *"([^"]*)" *(?=[,;\t]|$)')


def read(
    path: str | os.PathLike[str],
    *,
    pattern: str | re.Pattern[str] | None = None,
    run: int | None = None,
    progress: Progress | None = None,
) -> Log:
    """Read a training log: what a run printed, a table, JSON, or TensorBoard's files or folder.

    The format is recognised by the content. Text may be UTF-8, Windows-1252, or UTF-16 or UTF-32
    with its byte order mark, and may be packed with gzip. A character that a crash cut in two
    garbles any accented names, but no number. Notebooks and `.wandb` files are refused.

    - **Tables** have commas, tabs, semicolons, bars or spaces between their cells, or are Parquet.
      Comments, a title and a repeated header are passed over, and a changed header must keep half
      of its names. Each column may have its own decimal mark. An empty or `NA` cell is no value,
      and `50%` is 50. A bare column is named `value`, as are the values of an MLflow metric file.
    - **JSON** is lines, a list of records, or lists of values. Nested keys are joined with `/`.
    - In both, a word such as `val` under `mode`, `split`, `phase`, `stage` or `set` becomes a
      prefix, as in `val/loss`. Words under `tag`, `key`, `metric`, `name` or `variable` divide the
      column `value` into series.
    - **TensorBoard's** tags begin with their run's folder, if there are several runs. Each tag
      stands alone in a resume, and what a `purge_step` discarded is left out.
    - **A run's folder** is read as the one log in it, down to two subfolders. Of transformers'
      `checkpoint-N` folders, only the latest counts.

    A torn last row is dropped, and so are up to 50 closing rows that do not fit the header. A last
    row with no newline is kept, unless its last number has visibly lost its end.

    Time and memory are linear in the file's size, and text is held in memory whole. The limits are
    2,000,000,000 bytes of text, 1,000,000 characters in a line, 131,072 in a quoted cell that spans
    lines, 500,000,000 in a JSON document, 32 levels of nesting, and 10,000 names.

    Args:
        path: The file, TensorBoard's folder, or a run's folder that holds one log.
        pattern: For lines that do not name their numbers, a regular expression whose named groups
            are the series, with `step` as the step: `(?P<step>[0-9]+): (?P<loss>[^ ,]+)`. The
            group `epoch` is the epoch. It is searched for once in each line, and may have 10,000
            characters. It is stopped if it takes over 2 seconds on a line.
        run: Which of several runs in one file to read, from 1. By default it is the longest.
        progress: It is called now and then with the number of bytes that have been read.

    Returns:
        The log's series. Anything that is dropped gives a warning.

    Raises:
        ValueError: If the file is damaged or ambiguous, or does not fit in memory. If only one
            series is ambiguous, the error is raised when that series is asked for.

    Example:
        >>> with open("train.log", "w") as file:
        ...     print("step 10: loss 2.5", "step 20: loss 2.1", sep="\\n", file=file)
        >>> steps, values = read("train.log").series("loss")
        >>> steps.tolist(), values.tolist()
        ([10, 20], [2.5, 2.1])
    """
    expression = None if pattern is None else compiled(pattern)
    run = None if run is None else checked_whole("run", run, 1)
    try:
        columns, hint = _columns_at(Path(path), expression, progress or (lambda done: None))
        log = to_log(columns, run)
    except ValueError as error:
        kind = OnlyOneRunError if isinstance(error, OnlyOneRunError) else ValueError
        raise kind(f"{escape_for_terminal(path, 200)}: {error}") from None
    except MemoryError:
        raise ValueError(
            f"{escape_for_terminal(path, 200)}: there is not enough memory to read this log. Give "
            "a part of it, such as only the lines that hold the loss"
        ) from None
    log._hint = hint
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
    if path.is_dir() and not files_at(path):
        path = only_log_in(path, functools.partial(_is_log, expression=expression))
    if not path.is_dir():
        with path.open("rb") as file:
            start = file.peek(13)
            if start.startswith(b"PAR1") and expression is None:
                from paceline.logs._readers.parquet import read_parquet  # It needs an extra.

                return read_parquet(file), ""
            if not _is_event_file(start):
                return _columns_in(file, expression, progress)
    if expression is not None:
        raise ValueError("a pattern reads a file of text, and not TensorBoard's files")
    from paceline.logs._readers.events import read_events  # It needs an extra.

    return read_events(path, files_at(path), progress), ""


def _is_log(path: Path, expression: re.Pattern[str] | None) -> bool:
    """Whether a metric recurs beside a counter. Settings and results name it only once."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            log = read(path, pattern=expression)
    except (ValueError, OSError):
        return False
    metrics = [log._series[name] for name in log.names if is_metric(name)]
    return any(len(series.values) > 1 and series.unit != "positions" for series in metrics)


def _is_event_file(start: bytes) -> bool:
    """It opens with a 64-bit length and a checksum, and then an event's time."""
    return start[3:8] == bytes(5) and start[:3] != bytes(3) and start[12:13] == b"\x09"


def _columns_in(
    file: BufferedReader, expression: re.Pattern[str] | None, progress: Progress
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
        columns = read_matches(text, in_bytes, expression)
        columns.printed_text = text
        return columns, ""
    reader = _reader_of(text)
    return reader(text, in_bytes), PATTERN_HINT if reader is read_printed else ""


def text_in(file: BufferedReader) -> str:
    """Without the zeros that a crash can leave, or the byte order marks that resumes can add."""
    from bs4 import UnicodeDammit  # It is slow to import, and CsvLog does not need it.

    for signature, kind in _OTHER_FILES.items():
        if file.peek(4).startswith(signature):
            raise ValueError(f"this is {kind}")
    content = _content_of(file)
    if not content:  # The decoder would log a warning.
        return ""
    # Latin-1 takes any bytes, so a damaged file still gives its numbers.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"])
    text = decoded.unicode_markup or ""
    sample = text[:: len(text) // 4096 | 1]
    if len(_CONTROL_CODES.findall(sample)) > 3 + len(sample) / 100:
        raise ValueError("this file is not text, and not TensorBoard's or Parquet either")
    # A decimal point between digits is no part of UTF-16, and zeros between letters are.
    if decoded.original_encoding in ("utf-16le", "utf-16be") and re.search(rb"\d\.\d", content):
        raise ValueError("UTF-8 was appended to UTF-16 here. Save both parts as UTF-8")
    if "\0" in text:
        if re.search("\0[^\0]\0[^\0]\0[^\0]\0", text):
            raise ValueError("this is UTF-16 that does not open with its mark. Save it as UTF-8")
        text = text.replace("\0", "")
    return text.replace("\ufeff", "")


def _content_of(file: BufferedReader) -> bytes:
    size = os.fstat(file.fileno()).st_size
    source: BufferedIOBase = (
        gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    )
    # A pipe or gzip has no known size, so it is read in pieces until it ends or is too long.
    pieces: list[bytes] = []
    try:
        while size <= MAX_BYTES and (piece := source.read(2**20 if pieces else size + 1)):
            size += len(piece) if pieces else 0
            pieces.append(piece)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"this gzip file is damaged: {error}") from None
    if size > MAX_BYTES:
        raise ValueError(f"a log of text may have at most {MAX_BYTES:,} bytes")
    content = b"".join(pieces)
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    return content + bytes(-len(content) % 4) if is_wide else content  # It may end mid-character.


def _reader_of(text: str) -> _Reader:
    """By a vote of lines from all over the file, since a banner may run to thousands of them."""
    places = [*(len(text) * i // 8 for i in range(1, 8)), max(len(text) - 4000, 0)]
    starts = {0, *(line_end(text, place) for place in places)}
    lines = [line for start in starts for line in lines_from(text, start, 25)]
    votes = Counter(map(_vote_of, lines))
    if any(map(_NO_TABLE.search, lines)):
        votes[read_printed] += votes.pop(read_table, 0)
    readers: list[_Reader] = [read_table, read_json_lines, read_printed]
    return max(readers, key=votes.__getitem__) if any(votes) else read_printed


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
        is_row = is_row and not re.search(r"[A-Za-z][:=]", line)  # As in "100 loss: 2.5".
    return read_table if is_row else read_printed if named else None


def read_table(text: str, progress: Progress) -> Columns:
    from paceline.logs._readers import table  # Only a table pays for importing Arrow.

    return table.read_table(text, progress)


def read_printed(text: str, progress: Progress) -> Columns:
    from paceline.logs._readers import printed  # Only a printed log pays for its patterns.

    return printed.read_printed(text, progress)
