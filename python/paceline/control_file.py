"""Steer a live run by editing a small text file."""

import logging
import math
import os
import re
import stat
import warnings
from typing import NamedTuple

from paceline._core import Controller, Reins
from paceline._support.arguments import positive, require, whole, within
from paceline._support.decoding import text_of
from paceline._support.text import inert, listing

__all__ = ["ControlFile"]

_MAX_BYTES = 65_536
_ORDERS = ("learning_rate", "anneal", "stop", "scale", "rewarm")
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Orders(NamedTuple):
    rate: float | None = None
    anneal: int | None = None
    stop: bool = False
    scale: float | None = None
    rewarm: int | None = None


class ControlFile:
    """A file of `name: value` lines, which may change while a job runs.

    While their lines are there, `learning_rate: 1e-4` pins the rate, `scale: 0.5` multiplies it and
    `stop: 1` ends the run. `anneal: 2000` starts a cooldown and `rewarm: 200` a new warm-up, each
    once. A missing file means no orders. A bad file warns once and leaves the last good orders
    standing.

    >>> plan = Controller(0.1)
    >>> ControlFile("no-such-file.txt").apply(plan)
    >>> plan.rate
    0.1
    """

    _was_applied = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._seen: bytes | str | None = None  # What the file last held, or why it was unreadable.
        self._values: dict[str, float] | None = None  # None until a good file, or none, was seen.
        self._unknown: set[str] = set()

    def values(self) -> dict[str, float]:
        """Look at the file, and return its last good values under their lower-cased names."""
        self._look()
        return dict(self._values or {})

    def apply(self, controller: Controller) -> None:
        """Look at the file, and bring `controller` in line with its orders."""
        orders, was_applied, self._was_applied = self._orders(), self._was_applied, True
        if orders is not None:
            if not was_applied and controller.step == controller.updates == 0:
                self._warn_if_left_over(orders)
            Reins(controller).obey(*orders)

    def _warn_if_left_over(self, orders: Orders) -> None:
        if given := [name for name, a, b in zip(_ORDERS, orders, Orders(), strict=True) if a != b]:
            self._warn(
                f"the run is at step 0, and it already orders {listing(given)}. They are obeyed: "
                "if an earlier run left them, empty the file"
            )

    def _orders(self) -> Orders | None:
        """None while there has been no good file, so that a resumed run keeps the orders it had."""
        self._look()
        if self._values is None:
            return None
        unknown = self._values.keys() - _ORDERS
        if unknown - self._unknown:
            self._warn(f"ignoring {listing(sorted(unknown))}; the orders are {listing(_ORDERS)}")
        self._unknown = unknown
        get = self._values.get
        anneal, rewarm = (int(get(name, 0)) or None for name in ("anneal", "rewarm"))
        return Orders(get("learning_rate"), anneal, bool(get("stop")), get("scale"), rewarm)

    def _look(self) -> None:
        # Contents are compared, because two quick edits can share a size and a timestamp.
        seen = self._read()
        if seen == self._seen:
            return
        self._seen = seen
        try:
            if isinstance(seen, str):
                raise ValueError(seen)
            self._values = _parse(seen)
        except ValueError as error:
            self._warn(f"{inert(error, 200)}; the last good orders stand")

    def _read(self) -> bytes | str:
        try:
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                return "it is not a regular file"
            with open(self.path, "rb") as file:
                return file.read(_MAX_BYTES + 1)
        except FileNotFoundError:
            return b""
        except (OSError, ValueError) as error:
            return str(error)

    def _warn(self, problem: str) -> None:
        message = f"control file {inert(self.path, 200)}: {problem}"
        try:
            warnings.warn(message, stacklevel=4)
        except UserWarning:  # Even where warnings are errors, a typo must not end the job.
            logging.getLogger("paceline").warning(message)


def _parse(content: bytes) -> dict[str, float]:
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is longer than {_MAX_BYTES:,} bytes")
    values = {}
    for number, line in enumerate(text_of(content).splitlines(), 1):
        if not (line := line.partition("#")[0].lower().strip()):
            continue
        name, *rest = (part.strip() for part in re.split("[:=]", line, maxsplit=1))
        try:
            (text,) = rest
            value = _WORDS[text] if name == "stop" and text in _WORDS else float(text)
        except ValueError:
            value = math.nan
        if not name or not math.isfinite(value):
            raise ValueError(f"line {number} must read like 'name: 0.001', got {inert(line)!r}")
        values[name] = value
    within("learning_rate", values.get("learning_rate", 0), 0)
    whole("anneal", values.get("anneal", 0), 0)
    whole("rewarm", values.get("rewarm", 0), 0)
    within("scale", positive("scale", values.get("scale", 1)), 0, 1e6)
    require(values.get("stop", 0) in (0, 1), "stop", "be 0 or 1", values.get("stop"))
    return values
