"""What every adapter does around its controller, whatever the framework."""

import logging
import math
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from paceline._core import Controller, Event, Schedule, constant
from paceline._text import inert, listing
from paceline.control_file import ControlFile
from paceline.parsing import parse

ScheduleLike: TypeAlias = Schedule | str | float
Plan: TypeAlias = ScheduleLike | Controller
ControlPath: TypeAlias = ControlFile | str | os.PathLike[str] | None

LOSS = "loss"
_SECONDS_BETWEEN_LOOKS = 1.0

logger = logging.getLogger("paceline")


def to_schedule(schedule: ScheduleLike) -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    if isinstance(schedule, str):
        return parse(schedule)
    try:
        return constant(schedule)
    except TypeError:
        kind = type(schedule).__name__
        raise TypeError(f"expected a schedule, its text or a number, got {kind}") from None


class Driver:
    """A plan's controller, with its control file, its logging and its named metrics."""

    def __init__(self, plan: Plan, control_file: ControlPath = None) -> None:
        self.controller = plan if isinstance(plan, Controller) else Controller(to_schedule(plan))
        if control_file is not None and not isinstance(control_file, ControlFile):
            control_file = ControlFile(control_file)
        self.control_file = control_file
        self.watches_loss = LOSS in self.controller.metrics
        self.other_metrics = [name for name in self.controller.metrics if name != LOSS]
        self.reported = self.controller._events_recorded
        self._next_look = -math.inf
        self._missed: set[str] = set()

    def look_is_due(self) -> bool:
        if self.control_file is None or (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        return True

    def settle(self) -> float:
        """Obey the control file if a look is due, log what is new, and return the rate."""
        if self.control_file is not None and self.look_is_due():
            self.control_file.apply(self.controller)
        if self.reported != self.controller._events_recorded:
            self.report()
        return self.controller.rate

    def report(self) -> None:
        recorded = self.controller._events_recorded
        for event in self.controller._latest_events(max(recorded - self.reported, 0)):
            level = logging.WARNING if event.kind == "nonfinite" else logging.INFO
            logger.log(level, "%s", _describe(event), extra={"paceline_event": event})
        self.reported = recorded

    def load(self, state: Mapping[str, Any]) -> None:
        self.controller.load_state_dict(state)
        self._next_look = -math.inf

    def watched(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Those of an evaluation's metrics that rules watch. Warns, once, of each that it lacks."""
        for name in self.other_metrics:
            if name not in metrics and name not in self._missed:
                self._missed.add(name)
                seen = listing(sorted(metrics))
                message = f"A rule watches {name!r}, which this evaluation lacks. It has: {seen}"
                warnings.warn(message, stacklevel=3)
        return {name: metrics[name] for name in self.other_metrics if name in metrics}


def _describe(event: Event) -> str:
    text = f"step {event.step}: {event.kind}"
    if event.metric is not None:
        text += f" ({inert(event.metric)} = {event.value:.6g})"
    if event.new_rate != event.old_rate:
        text += f", rate {event.old_rate:.6g} -> {event.new_rate:.6g}"
    return text
