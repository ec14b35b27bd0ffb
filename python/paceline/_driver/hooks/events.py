"""Telling the user of a controller's events and warnings."""

import logging
import math

from paceline._core import Event
from paceline._driver.diagnostics import logger, warn
from paceline._driver.hook import Hook
from paceline._driver.host import Decision
from paceline._driver.ranks import is_first
from paceline._support.text import escape_for_terminal

_REMARKS = ("plateau", "nonfinite")  # The events that change nothing.
_RESTORING = ("rollback", "stop")
_MOST_MISSING_LOSSES = 100


class Events(Hook):
    def step(self) -> None:
        if self._handle.has_news and not self._host.is_mid_update:
            for event in self._handle.take_events():
                self._report(event)
            for notice in self._handle.take_notices():
                warn(notice)
        missing = self._handle.missing_losses
        self.due = self._handle.ticks + 1 if missing else math.inf
        if missing >= _MOST_MISSING_LOSSES:
            raise ValueError(
                f"rules watch the loss, but {missing} steps gave none. Call step(loss), return the "
                "loss from the training step, or give those rules the metric= to watch"
            )

    def _report(self, event: Event) -> None:
        level = logging.WARNING if event.kind in ("nonfinite", "rollback") else logging.INFO
        restored = self._context.restoration
        is_its_own = restored is not None and restored.ticks == self._handle.ticks
        back_to = restored.back_to if restored and is_its_own and event.kind in _RESTORING else None
        line = _describe(event, back_to)
        logger.log(level, "%s", line, extra={"paceline_event": event})
        if event.kind not in _REMARKS:
            unseen = None if logger.isEnabledFor(level) else f"paceline: {line}"
            self._host.announce(Decision(event, unseen, back_to))
        if (on_event := self._context.options.on_event) and is_first(self._host.ranks()):
            on_event(event)


def _describe(event: Event, back_to: int | None) -> str:
    text = f"step {event.step}: {event.kind}"
    if event.metric is not None and event.value is not None:
        text += f" ({escape_for_terminal(event.metric)} = {event.value:.6g})"
    elif event.kind == "peak" and event.value is not None:
        text += f" (found {event.value:.3g})"
    if back_to is not None:
        text += f", back to the weights after {back_to} updates"
    if event.new_rate != event.old_rate:
        text += f", rate {event.old_rate:.6g} -> {event.new_rate:.6g}"
    return text
