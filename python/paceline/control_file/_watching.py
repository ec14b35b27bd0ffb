"""Watching a control file, which may be missing, bad, or caught half-written."""

import math
import os
import stat
import time
import warnings
from typing import NamedTuple

from paceline._support.reporting import logger
from paceline._support.text import escape_for_terminal
from paceline.control_file._text import MAX_BYTES, decode, parse_values

# A file whose last line has no newline may be half-written, so it counts only after this time.
_SECONDS_TO_SETTLE = 3


class Version(NamedTuple):
    """What one write of the file said."""

    values: dict[str, float]
    mtime_ns: int | None  # None for a missing file.


class _Content(NamedTuple):
    """What one look at the file found."""

    data: bytes = b""
    mtime_ns: int | None = None
    error: str | None = None  # Why it cannot be read.


class FileWatcher:
    def __init__(self, path: str) -> None:
        self._path = path
        self._seen: _Content | None = None
        self._seen_since = 0.0  # By `time.monotonic()`.
        self._unsettled: Version | None = None  # What `_seen` says, while that does not count yet.
        self._warned_of: set[str] = set()  # Since the file last changed.

    def new_version(self) -> Version | None:
        """Look at the file. Return each good and settled write once, and otherwise None."""
        content = self._read()
        # The bytes are compared too, because two quick edits can share a size and a timestamp.
        if content != self._seen:
            self._take_change(content)
        if self._unsettled is None or self._seconds_since_write(content) < _SECONDS_TO_SETTLE:
            return None
        version = self._unsettled
        self._unsettled = None
        return version

    def warn_once(self, problem: str) -> None:
        """Once for each write of the file."""
        if problem in self._warned_of:
            return
        self._warned_of.add(problem)
        message = f"control file {escape_for_terminal(self._path, 200)}: {problem}"
        try:
            warnings.warn(message, stacklevel=4)
        except UserWarning:  # Even where warnings are errors, a typo must not end the job.
            logger.warning(message)

    def _take_change(self, content: _Content) -> None:
        is_first_look = self._seen is None
        self._seen = content
        self._seen_since = time.monotonic()
        self._unsettled = None
        self._warned_of = set()
        try:
            if content.error is not None:
                raise ValueError(content.error)
            text = decode(content.data)
            self._unsettled = Version(parse_values(text), content.mtime_ns)
        except ValueError as error:
            self.warn_once(f"{escape_for_terminal(error, 200)}; the last good orders stand")
            return
        ends_its_line = text.rstrip(" \t").endswith(("\n", "\r"))
        if ends_its_line or (is_first_look and not text):
            self._seen_since = -math.inf  # It counts at once.

    def _seconds_since_write(self, content: _Content) -> float:
        seconds = time.monotonic() - self._seen_since
        if content.mtime_ns is None:
            return seconds
        return max(seconds, time.time() - content.mtime_ns / 1e9)

    def _read(self) -> _Content:
        try:
            status = os.stat(self._path)
            if not stat.S_ISREG(status.st_mode):
                return _Content(error="it is not a regular file")
            with open(self._path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
                mtime_after_reading = os.fstat(file.fileno()).st_mtime_ns
            return _Content(data, max(status.st_mtime_ns, mtime_after_reading))
        except FileNotFoundError:
            return _Content()
        except (OSError, ValueError) as error:
            return _Content(error=str(error))
