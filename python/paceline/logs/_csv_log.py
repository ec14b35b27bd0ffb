"""A CSV log that a run appends to."""

import codecs
import csv
import io
import numbers
import os
import re
from collections.abc import Iterable
from types import TracebackType
from typing import Any, BinaryIO

from paceline._support.arguments import is_number
from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._readers.columns import warn
from paceline.logs._readers.lines import MAX_LINE

# Where a spreadsheet would see a cell start: some split on semicolons, whatever the quotes say.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@])")


class CsvLog:
    """Append rows to a CSV file, under an optional title line and a header. Each row is flushed.

    An existing file must have the same header. If its last row is torn, which is to say that it
    does not end in a newline, that row is removed with a warning.

    >>> with CsvLog("log.csv", ["epoch", "lr"]) as log:
    ...     log.write(epoch=1, lr=0.1)
    >>> last_logged("log.csv")
    (1, 0.1)
    """

    __module__ = "paceline.logs"

    def __init__(
        self, path: str | os.PathLike[str], columns: Iterable[str], *, title: str | None = None
    ) -> None:
        self._columns = columns.split(",") if isinstance(columns, str) else list(columns)
        is_named = all(isinstance(name, str) and name.strip() for name in self._columns)
        if not self._columns or not is_named or len({*self._columns}) < len(self._columns):
            raise ValueError(f"columns must be distinct names, got {list_names(self._columns)}")
        opening = (b"" if title is None else _line([title])) + _line(self._columns)
        self._file = open(path, "a+b")  # noqa: SIM115
        try:
            self._prepare(opening, escape_for_terminal(path, 200))
        except BaseException:
            self._file.close()
            raise

    def write(self, /, **row: Any) -> None:
        """Append a row of numbers, tensors or text. A column that is not given is left empty."""
        if unknown := [name for name in row if name not in self._columns]:
            raise ValueError(
                f"no column is named {list_names(unknown)}; there are {list_names(self._columns)}"
            )
        self._append(_line(row.get(name) for name in self._columns))

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "CsvLog":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def _prepare(self, opening: bytes, name: str) -> None:
        self._file.seek(0)
        start = self._file.read(len(opening) + 65_536)
        if opening.startswith(start):  # New, or killed before its header was whole.
            return self._append(opening[len(start) :])
        if not _is_utf8(start):
            raise ValueError(f"{name} is in another encoding. Save it as UTF-8 to append to it")
        lines = [line for line in start.decode("utf-8-sig", "replace").splitlines() if line.strip()]
        header = cells_in(_line(self._columns).decode().casefold())
        rows = (cells_in(line.casefold()) for line in lines[:50])
        found = next((i for i, cells in enumerate(rows) if cells == header), None)
        if found is None:
            raise ValueError(
                f"{name} does not have the header {escape_for_terminal(','.join(self._columns), 300)!r}. "
                f"It starts: {list_names(lines[:2])}"
            )
        whole, tail = _split_off_tail(self._file)
        if tail and found == len(lines) - 1 and len(start) == whole + len(tail):
            self._append(b"\n")  # The header itself lacks only its newline.
        elif tail:
            text = escape_for_terminal(tail.decode(errors="replace"), 300)
            warn(f"{name}: the last row is torn, and is removed: {text!r}")
            self._file.truncate(whole)
        return None


def _is_utf8(start: bytes) -> bool:
    """Rows are written as UTF-8, and would spoil any other file. `start` may end mid-character."""
    try:
        codecs.utf_8_decode(start)
    except UnicodeDecodeError:
        return False
    return b"\0" not in start[:2]


def _split_off_tail(file: BinaryIO) -> tuple[int, bytes]:
    """How many bytes are in whole lines, and what follows them."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - MAX_LINE, 0))
    _, newline, tail = file.read().rpartition(b"\n")
    if not newline and (size > MAX_LINE or b"\r" in tail[:-1]):
        raise ValueError("the log's lines do not end in newlines, so it cannot be appended to")
    return size - len(tail), tail


def cells_in(line: str, delimiter: str = ",") -> list[str]:
    line = line.replace("\0", "")
    try:
        return [*map(str.strip, *csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(f"{escape_for_terminal(line)!r} is not a row: {error}") from None


def _line(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: Any) -> str:
    if not isinstance(value, str) and hasattr(value, "item"):
        value = value.item()
    if value is None:
        return ""
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if is_number(value):
        return repr(float(value))
    # With its newlines escaped, a row is a line, and a torn one can be told.
    return _FORMULA.sub(r"\1'", escape_for_terminal(value, MAX_LINE))
