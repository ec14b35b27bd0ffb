"""Telling the user of a controller's events and warnings."""

import logging
import math

from paceline._core import Event
from paceline._driver.hook import Context, Hook, Origin
from paceline._driver.host import Decision
from paceline._driver.stored import State
from paceline._driver.tuned import is_trial
from paceline._support.ranks import is_first
from paceline._support.reporting import logger, warn
from paceline._support.text import escape_for_terminal

_KINDS_THAT_CHANGE_NOTHING = ("plateau", "nonfinite")
_KINDS_THAT_WARN = ("nonfinite", "rollback")
_MOST_MISSING_LOSSES = 100


class Events(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self._rollback_tick: int | None = None  # Of the latest `rollback` event.
        # Where the run began, from which the plan's steps in one update are worked out.
        self._first_step = 0
        self._first_updates = 0

    def on_begin(self) -> None:
        self._first_step = self._controller.step
        self._first_updates = self._controller.updates

    def on_replaced(self) -> None:
        self.on_begin()

    def on_wake(self) -> None:
        if self._handle.has_news and not self._host.is_mid_update:
            events = self._handle.take_events()
            if any(event.kind == "rollback" for event in events):
                self._rollback_tick = self._handle.ticks
            is_branch = self._context.origin is Origin.BRANCH
            if not (is_branch or is_trial(self._context.controller)):
                for event in events:
                    self._report(event)
            for notice in self._handle.take_notices():
                warn(notice)
        missing = self._handle.missing_losses
        self.due_tick = self._handle.ticks + 1 if missing else math.inf
        if missing >= _MOST_MISSING_LOSSES:
            raise ValueError(
                f"rules watch the loss, but {missing} steps gave none. Call step(loss), return the "
                "loss from the training step, or give those rules the metric= to watch"
            )

    def _report(self, event: Event) -> None:
        back_to = self._back_to(event)
        undone = None if back_to is None else self._steps_undone(event, back_to)
        line = _describe(event, back_to, undone)
        is_trouble = event.kind in _KINDS_THAT_WARN or back_to is not None
        level = logging.WARNING if is_trouble else logging.INFO
        logger.log(level, "%s", line, extra={"paceline_event": event})
        if event.kind not in _KINDS_THAT_CHANGE_NOTHING:
            line_to_print = None if logger.isEnabledFor(level) else f"paceline: {line}"
            self._host.announce(Decision(event, line_to_print, back_to, undone))
        on_event = self._context.options.on_event
        if on_event is not None and is_first(self._host.ranks()):
            on_event(event)

    def _back_to(self, event: Event) -> int | None:
        """The updates that the restored weights had made, if this event restored them."""
        restoration = self._context.restoration_at_this_tick()
        # A stop may restore too, as past a `Rollback`'s limit, and then there is no rollback event.
        restoring_kind = "rollback" if self._rollback_tick == self._handle.ticks else "stop"
        if restoration is None or event.kind != restoring_kind:
            return None
        return restoration.back_to

    def _steps_undone(self, event: Event, back_to: int) -> int | None:
        """None if the plan's step counts the updates. It may count tokens, or have joined a run."""
        updates = self._controller.updates
        if updates == event.step:
            return None
        steps_per_update = (event.step - self._first_step) / max(updates - self._first_updates, 1)
        return max(math.ceil((updates - back_to) * steps_per_update), 0)


def _describe(event: Event, back_to: int | None, undone: int | None) -> str:
    """`logs/_readers/printed/own_messages.py` reads this wording back."""
    text = f"step {event.step}: {event.kind}"
    if event.metric is not None and event.value is not None:
        text += f" ({escape_for_terminal(event.metric)} = {event.value:.6g})"
    elif event.kind == "peak" and event.value is not None:
        text += f" (found {event.value:.3g})"
    if event.kind == "shift":
        text += ", going back to older weights does not help now"
    if back_to is not None:
        text += f", back to the weights after {back_to} updates"
    if undone is not None:
        text += f", which undoes {undone} steps"
    if event.new_rate != event.old_rate:
        text += f", rate {event.old_rate:.6g} -> {event.new_rate:.6g}"
    return text
