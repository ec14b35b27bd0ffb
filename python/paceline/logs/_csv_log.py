"""A CSV log that a run appends to."""

import codecs
import csv
import io
import numbers
import os
import re
from collections.abc import Iterable
from types import TracebackType
from typing import BinaryIO

from paceline._support.arguments import is_number
from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._readers.columns import warn
from paceline.logs._readers.lines import MAX_LINE

# This matches where a spreadsheet would see a formula start. Some of them split cells on
# semicolons, whatever the quotes say.
_FORMULA_START = re.compile(r"(^|;)(?=[\s\"]*[=+\-@])")
# An existing file's header is looked for within this many more bytes than our own opening has,
# and within this many lines.
_HEADER_SEARCH_BYTES = 65_536
_HEADER_SEARCH_LINES = 50


class CsvLog:
    """Append rows to a CSV file, under an optional title line and a header. Each row is flushed.

    If an existing file's last row is torn, which is to say that it does not end in a newline, that
    row is removed, and a warning quotes it. It cannot be trusted, since `5e-05` that is torn to `5`
    still parses. Text that a spreadsheet would take for a formula gets a leading `'`, and control
    characters are escaped.

    Args:
        path: The file. It is made if it does not exist.
        columns: The names of the columns.
        title: A line to write above the header of a new file.

    Raises:
        ValueError: If the names are not distinct, or an existing file has another header or is
            not UTF-8.

    Example:
        >>> with CsvLog("log.csv", ["epoch", "lr"]) as log:
        ...     log.write(epoch=1, lr=0.1)
        >>> last_logged("log.csv")
        (1, 0.1)
    """

    __module__ = "paceline.logs"

    def __init__(
        self, path: str | os.PathLike[str], columns: Iterable[str], *, title: str | None = None
    ) -> None:
        self._columns = _checked_columns(columns)
        opening = _format_row(self._columns)
        if title is not None:
            opening = _format_row([title]) + opening
        self._file = open(path, "a+b")  # noqa: SIM115  It stays open until `close`.
        try:
            self._prepare_to_append(opening, escape_for_terminal(path, 200))
        except BaseException:
            self._file.close()
            raise

    def write(self, /, **row: object) -> None:
        """Append one row, and flush it.

        Args:
            **row: A number, a tensor of one element or a text for each column. A column that is
                not given is left empty.

        Raises:
            ValueError: If a keyword is not the name of a column.

        Example:
            >>> with CsvLog("log.csv", ["epoch", "loss", "lr"]) as log:
            ...     log.write(epoch=1, lr=0.1)
            >>> with open("log.csv") as file:
            ...     file.read().splitlines()
            ['epoch,loss,lr', '1,,0.1']
        """
        unknown = [name for name in row if name not in self._columns]
        if unknown:
            raise ValueError(
                f"no column is named {list_names(unknown)}; there are {list_names(self._columns)}"
            )
        self._append(_format_row(row.get(name) for name in self._columns))

    def close(self) -> None:
        """Close the file. Leaving a `with` block does this too.

        Example:
            >>> log = CsvLog("log.csv", ["epoch", "lr"])
            >>> log.write(epoch=1, lr=0.1)
            >>> log.close()
        """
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

    def _append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()

    def _prepare_to_append(self, opening: bytes, file_name: str) -> None:
        """Write the title and the header, or check the file's header and mend its last row."""
        self._file.seek(0)
        start = self._file.read(len(opening) + _HEADER_SEARCH_BYTES)
        if opening.startswith(start):  # The file is new, or was cut off within its opening.
            self._append(opening[len(start) :])
            return
        if not _is_utf8(start):  # Rows are written as UTF-8, and would spoil any other file.
            raise ValueError(
                f"{file_name} is in another encoding. Save it as UTF-8 to append to it"
            )
        lines = [line for line in start.decode("utf-8-sig", "replace").splitlines() if line.strip()]
        header_index = self._find_header(lines, file_name)

        whole_size, tail = _split_off_tail(self._file)
        if not tail:
            return
        is_whole_file_read = len(start) == whole_size + len(tail)
        if is_whole_file_read and header_index == len(lines) - 1:
            self._append(b"\n")  # The tail is the header, which lacks only its newline.
        else:
            shown_tail = escape_for_terminal(tail.decode(errors="replace"), 300)
            warn(f"{file_name}: the last row is torn, and is removed: {shown_tail!r}")
            self._file.truncate(whole_size)

    def _find_header(self, lines: list[str], file_name: str) -> int:
        """Return the index of the line that has our columns, in any letter case."""
        header = split_cells(_format_row(self._columns).decode().casefold())
        for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
            if split_cells(line.casefold()) == header:
                return index
        shown_header = escape_for_terminal(",".join(self._columns), 300)
        raise ValueError(
            f"{file_name} does not have the header {shown_header!r}. "
            f"It starts: {list_names(lines[:2])}"
        )


def split_cells(line: str, delimiter: str = ",") -> list[str]:
    """Return the cells of one line of a table, without their padding."""
    line = line.replace("\0", "")
    try:
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise ValueError(f"{escape_for_terminal(line)!r} is not a row: {error}") from None
    return [cell.strip() for cell in cells]


def _checked_columns(columns: Iterable[str]) -> list[str]:
    names = columns.split(",") if isinstance(columns, str) else list(columns)
    are_all_named = all(isinstance(name, str) and name.strip() for name in names)
    if not names or not are_all_named or len(set(names)) < len(names):
        raise ValueError(f"columns must be distinct names, got {list_names(names)}")
    return names


def _is_utf8(start: bytes) -> bool:
    """Whether a file that starts with these bytes is UTF-8. They may end within a character."""
    try:
        codecs.utf_8_decode(start)
    except UnicodeDecodeError:
        return False
    return b"\0" not in start[:2]  # UTF-16 with no byte order mark also decodes as UTF-8.


def _split_off_tail(file: BinaryIO) -> tuple[int, bytes]:
    """Return how many bytes of the file are in whole lines, and the bytes that follow those."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - MAX_LINE, 0))
    _, newline, tail = file.read().rpartition(b"\n")
    if not newline and (size > MAX_LINE or b"\r" in tail[:-1]):
        raise ValueError("the log's lines do not end in newlines, so it cannot be appended to")
    return size - len(tail), tail


def _format_row(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(_format_cell(value) for value in values)
    return line.getvalue().encode()


def _format_cell(value: object) -> str:
    if not isinstance(value, str) and hasattr(value, "item"):  # A tensor or a NumPy number.
        value = value.item()
    if value is None:
        return ""
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if is_number(value):
        return repr(float(value))
    # Newlines are escaped, so that a row is always one line and a torn row can be recognised.
    text = escape_for_terminal(value, MAX_LINE)
    return _FORMULA_START.sub(r"\1'", text)
