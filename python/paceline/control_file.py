"""Steer a live run by editing a small text file."""

import contextlib
import json
import logging
import math
import os
import re
import stat
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from paceline._core import Controller, ControllerHandle
from paceline._support.arguments import checked_in_range, checked_positive, checked_whole, require
from paceline._support.text import escape_for_terminal, list_names

__all__ = ["ControlFile"]

_MAX_BYTES = 65_536
_ORDERS = ("learning_rate", "anneal", "stop", "scale", "rewarm")
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SECONDS_TO_SETTLE = 3  # For a file that may have been caught half-written.
_MOST_OVER_PEAK = 10
_LEAST_PEAK_OF_A_SEARCH = 1e-4  # Its schedule shows only the rates that it has tried so far.

_Values = dict[str, float]


class Overrides(NamedTuple):
    """The values of `_ORDERS`, as the core takes them."""

    rate: float | None = None
    anneal: int | None = None
    stop: bool = False
    scale: float | None = None
    rewarm: int | None = None


class _Writing(NamedTuple):
    """The file as one write left it."""

    content: bytes | str  # Or why it cannot be read.
    mtime_ns: int | None = None


class ControlFile:
    """A file of `name: value` lines, which may change while a job runs.

    While their lines are there, `learning_rate: 1e-4` pins the rate, `scale: 0.5` multiplies it and
    `stop: 1` ends the run. `anneal: 2000` starts a cooldown and `rewarm: 200` a new warm-up, each
    once. A missing file means no orders. A bad file warns once and leaves the last good orders
    standing. An order that an earlier run obeyed counts only once it is written again.

    >>> plan = Controller(0.1)
    >>> ControlFile("no-such-file.txt").apply(plan)
    >>> plan.rate
    0.1
    """

    _controller: Controller | None  # The one that `apply` was last given.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._reset()

    def values(self) -> dict[str, float]:
        """Look at the file, and return its last good values under their lower-cased names."""
        self._look()
        return dict(self._values or {})

    def apply(self, controller: Controller) -> None:
        """Look at the file, and bring `controller` in line with its orders."""
        handle = ControllerHandle(controller)
        if controller is not self._controller:
            self._start_run()
            self._adopt(Overrides(*handle.overrides))
            self._warn_of_stale_orders()
            self._controller = controller
        if (overrides := self._overrides_for(handle)) is not None:
            handle.apply_overrides(*overrides)

    def __getstate__(self) -> dict[str, str]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, str]) -> None:
        self.path = state["path"]
        self._reset()

    def _reset(self) -> None:
        self._controller = None
        self._seen: _Writing | None = None
        self._seen_since = 0.0
        self._unsettled: _Values | None = None  # What `_seen` says, if that does not count yet.
        self._values: _Values | None = None  # None until a good file, or none, was seen.
        self._mtime_ns: int | None = None  # Of the write that gave those values.
        self._stale: _Values = {}  # The orders among them that are an earlier run's.
        self._stale_from: tuple[int | None, _Values] = None, {}  # The write that last held them.
        self._recorded: object = None
        self._warned: set[str] = set()

    @property
    def _record(self) -> Path:
        """Where a run notes the orders that it has obeyed, for later runs."""
        path = Path(self.path)
        return path.with_name(f".{path.name}.obeyed")

    def _start_run(self) -> None:
        self._reset()
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, OverflowError):
            mtime_ns, values = json.loads(self._record.read_bytes())
            self._stale = {
                name: float(values[name]) for name in _ORDERS if values.get(name) is not None
            }
            self._stale_from = mtime_ns, dict(self._stale)
        self._look()

    def _adopt(self, saved: Overrides) -> None:
        """An order that a resumed run had obeyed before its checkpoint is still its own."""
        own = dict(zip(_ORDERS, saved, strict=True))
        self._stale = {name: value for name, value in self._stale.items() if own[name] != value}

    def _warn_of_stale_orders(self) -> None:
        if names := [name for name in self._stale if name in (self._values or ())]:
            self._warn_once(
                f"ignoring {list_names(names)}, which an earlier run obeyed. To order this run too, "
                "save the file again"
            )

    def _overrides_for(self, handle: ControllerHandle) -> Overrides | None:
        """None while there has been no good file, so that a resumed run keeps the orders it had."""
        self._look()
        if self._values is None:
            return None
        if unknown := self._values.keys() - _ORDERS:
            self._warn_once(
                f"ignoring {list_names(sorted(unknown))}; the orders are {list_names(_ORDERS)}"
            )
        orders, standing = _orders_in(self._values), Overrides(*handle.overrides)
        self._note_as_obeyed(orders)
        rate, anneal, stop, scale, rewarm = (
            kept if name in self._stale else orders.get(name)
            for name, kept in zip(_ORDERS, standing, strict=True)
        )
        wanted = Overrides(
            rate, int(anneal or 0) or None, bool(stop), scale, int(rewarm or 0) or None
        )
        if (rate, scale) != (standing.rate, standing.scale) and self._is_too_high(wanted, handle):
            return wanted._replace(rate=standing.rate, scale=standing.scale)
        return wanted

    def _is_too_high(self, wanted: Overrides, handle: ControllerHandle) -> bool:
        peak = max(handle.peak, _LEAST_PEAK_OF_A_SEARCH * handle.is_searching)
        highest = (peak if wanted.rate is None else wanted.rate) * (wanted.scale or 1)
        if is_too_high := highest > _MOST_OVER_PEAK * peak * (1 + 1e-9) > 0:
            self._warn_once(
                f"a rate of {highest:g} is over {_MOST_OVER_PEAK} times the plan's peak of "
                f"{peak:g}, so that order is turned down"
            )
        return is_too_high

    def _note_as_obeyed(self, orders: _Values) -> None:
        if (record := [self._mtime_ns, orders]) == self._recorded:
            return
        self._recorded = record
        try:
            if orders:
                self._record.write_text(json.dumps(record))
            else:
                self._record.unlink(missing_ok=True)
        except (OSError, ValueError) as error:
            if orders:
                self._warn_once(
                    f"cannot note its orders as obeyed, so empty it afterwards: {error}"
                )

    def _look(self) -> None:
        # Contents are compared too, because two quick edits can share a size and a timestamp.
        if (writing := self._read()) != self._seen:
            is_first, self._seen, self._seen_since = self._seen is None, writing, time.monotonic()
            self._unsettled, self._warned = None, set()
            try:
                text = _text_in(writing.content)
                self._unsettled = _parse(text)
            except ValueError as error:
                self._warn(f"{escape_for_terminal(error, 200)}; the last good orders stand")
                return
            if text.rstrip(" \t").endswith(("\n", "\r")) or (is_first and not text):
                self._seen_since = -math.inf
        if self._unsettled is not None and self._age_of(writing) >= _SECONDS_TO_SETTLE:
            self._accept(self._unsettled, writing.mtime_ns)

    def _age_of(self, writing: _Writing) -> float:
        written = 0.0 if writing.mtime_ns is None else time.time() - writing.mtime_ns / 1e9
        return max(written, time.monotonic() - self._seen_since)

    def _accept(self, values: _Values, mtime_ns: int | None) -> None:
        """Saving the same orders again renews them. An edit renews only the changed lines."""
        before_ns, before = self._stale_from
        orders = _orders_in(values)
        if orders == before and mtime_ns != before_ns:
            self._stale = {}
        self._stale = {name: v for name, v in self._stale.items() if orders.get(name) == v}
        self._stale_from = mtime_ns, orders
        self._values, self._mtime_ns, self._unsettled = values, mtime_ns, None

    def _read(self) -> _Writing:
        try:
            if not stat.S_ISREG((status := os.stat(self.path)).st_mode):
                return _Writing("it is not a regular file")
            with open(self.path, "rb") as file:
                content = file.read(_MAX_BYTES + 1)
                return _Writing(
                    content, max(status.st_mtime_ns, os.fstat(file.fileno()).st_mtime_ns)
                )
        except FileNotFoundError:
            return _Writing(b"")
        except (OSError, ValueError) as error:
            return _Writing(str(error))

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(problem)

    def _warn(self, problem: str) -> None:
        message = f"control file {escape_for_terminal(self.path, 200)}: {problem}"
        try:
            warnings.warn(message, stacklevel=4)
        except UserWarning:  # Even where warnings are errors, a typo must not end the job.
            logging.getLogger("paceline").warning(message)


def _orders_in(values: _Values) -> _Values:
    """An anneal, a rewarm or a stop of 0 is no order."""
    return {n: v for n, v in values.items() if n in _ORDERS and (v or n == "learning_rate")}


def _text_in(content: bytes | str) -> str:
    if isinstance(content, str):
        raise ValueError(content)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is longer than {_MAX_BYTES:,} bytes")
    if not content:  # The usual case, which needs no import.
        return ""
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _parse(text: str) -> _Values:
    values = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].lower().strip()):
            continue
        name, *rest = (part.strip() for part in re.split("[:=]", line, maxsplit=1))
        try:
            (word,) = rest
            value = _WORDS[word] if name == "stop" and word in _WORDS else float(word)
        except ValueError:
            value = math.nan
        if not name or not math.isfinite(value):
            raise ValueError(
                f"line {number} must read like 'name: 0.001', got {escape_for_terminal(line)!r}"
            )
        if name in ("anneal", "rewarm") and re.fullmatch(r"[1-9]\d{0,2}\.000", word):
            raise ValueError(f"line {number}: {word} may mean {value:.0f} or {1000 * value:.0f}")
        values[name] = value
    checked_in_range("learning_rate", values.get("learning_rate", 0), 0)
    checked_whole("anneal", values.get("anneal", 0), 0)
    checked_whole("rewarm", values.get("rewarm", 0), 0)
    checked_in_range("scale", checked_positive("scale", values.get("scale", 1)), 0, 1e6)
    require(values.get("stop", 0) in (0, 1), "stop", "be 0 or 1", values.get("stop"))
    return values
