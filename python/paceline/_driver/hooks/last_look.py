"""The guard's last chance to hold a trial, in a run whose end is known.

The end is `total`, any earlier one that the plan has set, such as that of an anneal, or a deadline.

A detector takes a while to confirm a rise. One that is only suspected at the very end may be rolled
back, which would undo a planned change of data. So the guard looks for one a few times before that.
Old weights that were to be tried again after the end are tried then too.

If the run ends during a trial, it keeps the weights that lead. If it ends before one can be held,
it goes back, unless it has had a shift, or its loss keeps collapsing, or is half way down again and
below its untrained level.
"""

import math
from typing import NamedTuple

from paceline._driver.hook import Context
from paceline._driver.hooks.losses import DeferredLosses

# How many updates are left at each look.
_UPDATES_LEFT = (24, 16, 8, 4)
UPDATES_IN_A_TRIAL = 8  # The core's `RollbackTrial::kOldLosses`.


class _Begun(NamedTuple):
    """A look whose losses are on their way from the device. The next update completes it."""

    ticks: int
    updates_left: float


class LastLook:
    def __init__(self, context: Context) -> None:
        self._planned_tick = math.inf  # Of the next look before the plan's end.
        self._begun: _Begun | None = None
        self._handle = context.handle
        self._controller = context.controller
        self._total = context.run.known_total
        self.end_step = self._total
        self._first_tick = self._handle.ticks
        self._first_step = self._controller.step
        self._updates_at_a_time = context.host.updates_at_a_time
        # A host that makes many updates at a time must look before the last such stretch.
        self._updates_left_at_looks = [max(left, self._updates_at_a_time) for left in _UPDATES_LEFT]
        self._looks_passed_near_deadline = 0
        self._last_tick = 0
        self._has_looked = False
        self._has_seen_rise = False  # At the latest look.

    @property
    def due_tick(self) -> float:
        return self._planned_tick if self._begun is None else self._begun.ticks + 1

    def follow_plan(self) -> None:
        """Look before the plan's own end, if it has set one. That wakes all ranks at one tick."""
        planned_end = self._handle.take_planned_end()
        end = self._total if planned_end is None else min(planned_end, self._total)
        if end == self.end_step:
            return
        self.end_step = end
        self._has_looked = False
        self._planned_tick = math.inf
        self.measure_pace()

    def measure_pace(self) -> None:
        """Work out when to look, since a step may count tokens. All ranks call it at one tick."""
        if self._has_looked or self.end_step == math.inf:
            return
        ticks = self._handle.ticks
        steps_done = self._controller.step - self._first_step
        updates_per_step = (ticks - self._first_tick) / steps_done if steps_done > 0 else 1
        updates_left = int((self.end_step - self._controller.step) * updates_per_step)
        if self._is_long_enough(updates_left) and updates_left > self._updates_left_at_looks[-1]:
            self._last_tick = ticks + updates_left
            self._plan_next_look(updates_left)

    def _is_long_enough(self, updates_left: float) -> bool:
        """A very short run gets no looks, or they would act before a rule like `NonFinite(2)`."""
        return self._handle.ticks + updates_left > self._updates_left_at_looks[0]

    def _plan_next_look(self, updates_left: int) -> None:
        later = [left for left in self._updates_left_at_looks if left < updates_left]
        self._planned_tick = self._last_tick - later[0] if later else math.inf

    def look(self, losses: DeferredLosses) -> None:
        """Call it at `due_tick`."""
        self._complete(losses)
        if self._handle.ticks >= self._planned_tick:
            self._has_looked = True
            updates_left = self._last_tick - self._handle.ticks
            self._plan_next_look(updates_left)
            self._begin(losses, updates_left)

    def look_if_near_deadline(self, losses: DeferredLosses, updates_left: float) -> None:
        """`updates_left` is an estimate, so it may grow again, or jump past several looks."""
        # A deadline's stop may wait for a trial, so there is a look at that stop too.
        passed = sum(updates_left <= left for left in [*self._updates_left_at_looks, 0])
        is_due = passed > self._looks_passed_near_deadline
        self._looks_passed_near_deadline = passed
        if is_due and self._is_long_enough(updates_left):
            self._begin(losses, updates_left)

    def _begin(self, losses: DeferredLosses, updates_left: float) -> None:
        self._complete(losses)
        if self._handle.has_deferred and updates_left > 1:
            losses.send_ahead()
            self._begun = _Begun(self._handle.ticks, updates_left)
        else:  # With losses on the device, this is the run's last update, which may wait for them.
            losses.share()
            self._judge(updates_left, 0)

    def _complete(self, losses: DeferredLosses) -> None:
        begun = self._begun
        if begun is None or begun.ticks == self._handle.ticks:
            return
        self._begun = None
        updates_left = begun.updates_left - (self._handle.ticks - begun.ticks)
        self._judge(updates_left, losses.receive_what_has_arrived())

    def _judge(self, updates_left: float, unshared: int) -> None:
        """The latest `unshared` losses are left out, since the ranks have not averaged them."""
        was_seen_before = self._has_seen_rise
        self._has_seen_rise = self._handle.trouble_since(unshared=unshared) is not None
        # A rise that is seen for the first time may pass, so it waits if a trial would still fit.
        has_time = updates_left - self._updates_at_a_time >= UPDATES_IN_A_TRIAL
        if self._has_seen_rise and (was_seen_before or not has_time):
            self._handle.try_suspicion(unshared)
        elif not self._has_seen_rise and not has_time:
            self._handle.open_last_retrial()
