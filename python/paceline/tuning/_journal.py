"""The journal: a file with each finished trial, from which an interrupted search goes on.

It is JSON Lines. The first line has the search's settings, and each later one a trial:

    {"paceline": "tune", "version": 4, "settings": {"total": 800, "start": 0.001, ...}}
    {"rates": [0.001], "steps": 25, "score": 3.1, "spent": 25, "first_loss": 4.5, ...}

The search depends only on its settings and on the scores, so it asks for the same trials again.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from paceline._driver import stored
from paceline._support.arguments import checked_finite, checked_whole
from paceline._support.text import escape_for_terminal
from paceline.tuning._ranks import current_ranks
from paceline.tuning._search import Rates
from paceline.tuning._trials import Outcome

JournalPath = str | os.PathLike[str] | None

_OPENING = b'{"paceline": "tune"'
_MOST_BYTES = 10_000_000  # A trial takes about 200, and more only with thousands of groups.


class Journal:
    """The outcomes of the finished trials. With no path, they are kept only in memory.

    Under several ranks, every rank must make it. Only the first reads and writes the file.

    Raises:
        ValueError: If the file is no journal, is damaged, or is of a search with other settings.
            It is then left as it was.
    """

    def __init__(self, path: JournalPath, settings: Mapping[str, object]) -> None:
        self.outcomes: dict[tuple[Rates, int], Outcome] = {}  # By the trial's rates and length.
        self._path: Path | None = None  # None if this process writes nothing.
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"tune: journal must be a path, got {type(path).__name__}")

        file_path = Path(path).absolute()  # `train` may change the working folder.
        ranks = current_ranks()
        is_writer = ranks is None or ranks.is_first
        content = _content_of(file_path) if is_writer else b""
        if ranks is not None:
            content = ranks.broadcast(content)
        try:
            whole_lines = _without_torn_line(content)
            self._read(whole_lines, settings)
        except ValueError as error:
            raise ValueError(f"tune: {escape_for_terminal(path, 200)}: {error}") from None
        if is_writer:
            self._path = file_path
            self._prepare_file(whole_lines, settings)

    def add(self, rates: Rates, steps: int, outcome: Outcome) -> None:
        """Keep a trial's outcome. It is on the disk when this returns."""
        record = {"rates": rates, "steps": steps, **outcome._asdict()}
        if not math.isfinite(outcome.score):
            record["score"] = None
        self._append(_line(record))
        self.outcomes[rates, steps] = outcome

    def _read(self, content: bytes, settings: Mapping[str, object]) -> None:
        has_settings = False
        for number, line in enumerate(content.splitlines(), start=1):
            if not line.strip():
                continue
            if has_settings:
                rates, steps, outcome = _read_trial(line, number)
                self.outcomes.setdefault((rates, steps), outcome)
            else:
                _check_settings(line, settings)
                has_settings = True

    def _prepare_file(self, whole_lines: bytes, settings: Mapping[str, object]) -> None:
        """Leave it with the settings, and with a newline at its end."""
        assert self._path is not None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.truncate(len(whole_lines))
        if not whole_lines.strip():
            self._append(
                _line({"paceline": "tune", "version": stored.VERSION, "settings": settings})
            )
        elif not whole_lines.endswith(b"\n"):
            self._append(b"\n")

    def _append(self, content: bytes) -> None:
        if self._path is None:
            return
        with self._path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def _content_of(path: Path) -> bytes:
    if not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_BYTES + 1)


def _line(record: Mapping[str, object]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def _parsed(line: bytes) -> stored.State | None:
    """None unless the line is a JSON object."""
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _without_torn_line(content: bytes) -> bytes:
    """A kill may leave a part of the last line, and a power cut may leave zeros in its place."""
    if len(content) > _MOST_BYTES:
        raise ValueError(f"this is no journal, since it has over {_MOST_BYTES:,} bytes")
    end_of_lines = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    last_line = content[end_of_lines:]
    if _parsed(last_line) is not None:  # Only its newline is missing.
        return content
    is_only_line = not content[:end_of_lines].strip()
    if is_only_line and not _OPENING.startswith(last_line.rstrip(b"\0")[: len(_OPENING)]):
        return content  # It is some other file, which must be refused and not emptied.
    return content[:end_of_lines]


def _check_settings(line: bytes, settings: Mapping[str, object]) -> None:
    header = _parsed(line) or {}
    saved = header.get("settings")
    if header.get("paceline") != "tune" or not isinstance(saved, dict):
        raise ValueError("this file is no journal of `tune`, in UTF-8. Name another, or a new one")
    if stored.field(header, "version", int) > stored.VERSION:
        raise ValueError("this journal is from a later release of paceline. Upgrade it")
    for name in [*settings, *saved]:
        # As text, since the order of named rates matters too.
        was = json.dumps(saved.get(name))
        now = json.dumps(settings.get(name))
        if was != now:
            raise ValueError(
                f"this journal is of a search whose {escape_for_terminal(name)} was {was[:500]}, "
                f"and now it is {now[:500]}. Give the same settings, or name a new journal"
            )


def _read_trial(line: bytes, number: int) -> tuple[Rates, int, Outcome]:
    record = _parsed(line) or {}
    try:
        rates = _numbers_in(record, "rates")
        steps = stored.field(record, "steps", int)
        score = stored.field(record, "score", *stored.OPTIONAL_NUMBER)
        first_loss = stored.field(record, "first_loss", *stored.OPTIONAL_NUMBER)
        outcome = Outcome(
            score=math.nan if score is None else float(score),
            spent=checked_whole("spent", stored.field(record, "spent", int), 0),
            first_loss=None if first_loss is None else float(first_loss),
            is_held_out=stored.field(record, "is_held_out", bool),
            metric=stored.field(record, "metric", str, type(None)),
            group_rates=_numbers_in(record, "group_rates"),
        )
    except (ValueError, TypeError, OverflowError):
        raise ValueError(
            f"line {number} is damaged. Delete that line, and its trial will run again"
        ) from None
    return rates, steps, outcome


def _numbers_in(record: stored.State, name: str) -> tuple[float, ...]:
    return tuple(checked_finite(name, value) for value in stored.field(record, name, list))
