"""Cooling a run down, and stopping it, before its deadline.

Times here are the seconds since the deadline was made.
"""

import math
import time
from typing import NamedTuple

from paceline._driver.hook import Context, Hook
from paceline._driver.hooks.guard import Guard
from paceline._driver.hooks.last_look import UPDATES_IN_A_TRIAL
from paceline._driver.late_messages import LateMessages
from paceline._driver.stored import State
from paceline._support.ranks import Ranks, broadcast
from paceline.deadline import Deadline, has_system_clock

# The clock is read at least this often in a job, and at least once a second.
_FEWEST_LOOKS = 2000
# With ranks, the steps may become this many times slower between two looks at rank 0's clock.
_MOST_SLOWDOWN = 16
# The run stops early by this many of its longest recurring pauses, plus this share of its time.
_SPARE_PAUSES = 1.5
_SPARE_SHARE = 0.01


class _Agreement(NamedTuple):
    """What the first rank's clock showed when the ranks last asked."""

    ticks: int
    elapsed: float
    seconds_per_tick: float
    stop_time: float


class DeadlineHook(Hook):
    def __init__(self, context: Context, saved: State, guard: Guard) -> None:
        super().__init__(context, saved)
        self._guard = guard
        self._deadline = context.options.deadline
        self._messages = LateMessages(context.host)
        seconds = math.inf if self._deadline is None else self._deadline.seconds
        self._seconds_between_looks = min(seconds / _FEWEST_LOOKS, 1.0)
        self._stop_time = (1 - _SPARE_SHARE) * seconds

        # `restart_timing` sets these.
        self._first_tick = 0
        self._last_tick = 0  # Of the last look at the clock.
        self._last_time = 0.0
        self._agreement = _Agreement(0, 0.0, 0.0, self._stop_time)
        self._next_agreement_tick: float = 0
        self._tick_of_message: int | None = None  # When the one that is on its way was sent.
        self._first_look: tuple[int, float] | None = None  # Its tick, and its agreed time.

        # A pause is the time between two looks at the clock.
        self._last_pause = 0.0
        self._longest_pause = 0.0
        self._recurring_pause = 0.0  # The longest that may come again.
        self._evaluation_pause = 0.0  # The last that held an evaluation.
        self._has_evaluated = False  # Since the last look.

    def restart_timing(self) -> None:
        """Measure the pace from now, and take the time since the last update for no pause."""
        if self._deadline is None:
            return
        ticks = self._handle.ticks
        self._first_tick = ticks
        self._last_tick = ticks
        self._last_time = self._deadline.elapsed()
        self._agreement = _Agreement(ticks, self._last_time, 0.0, self._stop_time)
        self._tick_of_message = None
        self._first_look = None
        self._look_at_next_tick()

    def on_start(self) -> None:
        self.restart_timing()

    def on_replaced(self) -> None:
        self.restart_timing()

    def on_evaluation(self) -> None:
        if self._deadline is not None:
            self._has_evaluated = True
            self._look_at_next_tick()

    def on_wake(self) -> None:
        deadline = self._deadline
        if deadline is None:
            return
        ticks = self._handle.ticks
        if ticks == self._last_tick or (ticks < self.due_tick and time.monotonic() < self.due_time):
            return
        self._read_clock(deadline, ticks)
        ranks = self._host.ranks()
        if ranks is None:
            is_first_update = ticks == self._first_tick + 1
            needs_python = is_first_update or not has_system_clock(deadline)
            self.due_tick = ticks + 1 if needs_python else math.inf
            self.due_time = time.monotonic() + self._seconds_between_looks
            now = self._last_time
            stop_time = self._stop_time
        else:
            agreed_time = self._agreed_time(deadline, ranks, ticks)
            if agreed_time is None:
                return
            now = agreed_time
            stop_time = self._agreement.stop_time

        seconds_per_tick = self._mean_pace(ticks, now)
        # The stop may wait for the guard's trial, as long as a whole trial would still end in time.
        seconds_in_trial = UPDATES_IN_A_TRIAL * self._host.updates_at_a_time * seconds_per_tick
        may_wait = 0 < seconds_in_trial <= deadline.seconds - now
        if seconds_per_tick > 0 and (now < stop_time or may_wait):
            self._guard.note_deadline((stop_time - now) / seconds_per_tick)
        if now >= stop_time and may_wait and self._handle.is_on_trial:
            self.due_tick = ticks + 1
        else:
            self._cool_down(deadline, now, stop_time)

    def has_time_to_evaluate(self) -> bool:
        """It goes by the last evaluation's length. Every rank must call it."""
        if self._deadline is None:
            return True
        has_time = self._deadline.elapsed() + self._evaluation_pause <= self._deadline.seconds
        return bool(broadcast(self._host.ranks(), [float(has_time)])[0])

    def _look_at_next_tick(self) -> None:
        self.due_tick = self._handle.ticks + 1
        self._next_agreement_tick = self._handle.ticks + 1

    def _mean_pace(self, ticks: int, now: float) -> float:
        """The seconds for a tick, or 0 if unknown. The first update compiles, and is left out."""
        if self._first_look is None:
            self._first_look = (ticks, now)
        first_tick, first_time = self._first_look
        return (now - first_time) / max(ticks - first_tick, 1)

    def _cool_down(self, deadline: Deadline, now: float, stop_time: float) -> None:
        """The margin before the deadline comes out of the cooldown, but takes at most half."""
        cooldown_seconds = deadline.cooldown * deadline.seconds
        margin = deadline.seconds - stop_time
        span = max(cooldown_seconds - margin, cooldown_seconds / 2)
        seconds_left = stop_time - now
        if seconds_left <= 0:
            self._handle.cool_down(0.0)
        elif seconds_left < span and self._handle.ticks > self._first_tick + 1:
            self._handle.cool_down(seconds_left / span)

    def _read_clock(self, deadline: Deadline, ticks: int) -> None:
        """Also move the stop earlier, for a pause that has come twice or has held an evaluation."""
        now = deadline.elapsed()
        pause = now - self._last_time
        previous_pause = self._last_pause
        self._last_pause = pause
        self._last_time = now
        self._last_tick = ticks

        # The first update compiles and fills caches, so only the second shows a step's length.
        is_first_update = ticks <= self._first_tick + 1
        will_recur = self._has_evaluated or ticks == self._first_tick + 2
        recurring_pause = pause if will_recur else min(pause, self._longest_pause)
        if self._has_evaluated:
            self._evaluation_pause = pause
        if not is_first_update:
            self._longest_pause = max(pause, self._longest_pause)
            self._has_evaluated = False
        if recurring_pause <= self._recurring_pause:
            return
        self._recurring_pause = recurring_pause
        margin = _SPARE_PAUSES * recurring_pause + _SPARE_SHARE * deadline.seconds
        # After a long pause among short steps, half of what is left still goes to the cooldown.
        earliest = (now + self._stop_time) / 2 if pause > 2 * previous_pause else now
        self._stop_time = min(self._stop_time, max(deadline.seconds - margin, earliest))

    def _agreed_time(self, deadline: Deadline, ranks: Ranks, ticks: int) -> float | None:
        """The first rank sends its clock some hundreds of times, and all extrapolate from that.

        A message that travels on the device is read an update later, so that no rank waits for it.
        Until the first has been read, this gives None.
        """
        self._receive_agreement(deadline)
        if ticks >= self._next_agreement_tick:
            self._send_clock(ticks)
            if not ranks.talk_on_device:
                self._receive_agreement(deadline)
        agreement = self._agreement
        ticks_between_looks = 1
        if agreement.seconds_per_tick > 0 and self._tick_of_message is None:
            ticks_between_looks = int(self._seconds_between_looks / agreement.seconds_per_tick)
        self.due_tick = min(ticks + max(ticks_between_looks, 1), self._next_agreement_tick)
        self.due_time = math.inf
        if agreement.ticks == self._first_tick:
            return None
        return agreement.elapsed + agreement.seconds_per_tick * (ticks - agreement.ticks)

    def _send_clock(self, ticks: int) -> None:
        last = self._agreement
        seconds_per_tick = (self._last_time - last.elapsed) / (ticks - last.ticks)
        if ticks == self._first_tick + 1:  # The first update compiles, and shows no pace.
            seconds_per_tick = 0.0
        self._messages.send([self._last_time, seconds_per_tick, self._stop_time])
        self._tick_of_message = ticks
        self._next_agreement_tick = math.inf

    def _receive_agreement(self, deadline: Deadline) -> None:
        messages = self._messages.receive()
        ticks = self._tick_of_message
        self._tick_of_message = None
        if messages is None or ticks is None:
            return
        now, seconds_per_tick, stop_time = messages.by_rank[0]
        self._agreement = _Agreement(ticks, now, seconds_per_tick, stop_time)
        ticks_to_next = (ticks - self._first_tick) / 2
        if seconds_per_tick > 0:
            safe_ticks = (deadline.seconds - now) / (_MOST_SLOWDOWN * seconds_per_tick)
            ticks_to_next = min(ticks_to_next, safe_ticks)
        next_tick = ticks + max(int(ticks_to_next), 1)
        self._next_agreement_tick = min(self._next_agreement_tick, next_tick)
