"""Cooling a run down, and stopping it, before its deadline."""

import math
import time
from typing import NamedTuple

from paceline._driver.hook import Context, Hook
from paceline._driver.ranks import Ranks, broadcast
from paceline._driver.state import State

_LOOKS = 2000  # The clock is read at least so often in a job, and at least once a second.
_SLOWDOWN = 16  # The steps may become this many times slower between two looks at rank 0's clock.
_SPARE_PAUSES = 1.5  # The margin, in the longest pauses between two updates that may come again,
_SPARE_SHARE = 0.01  # and as a share of the whole time.


class _Agreed(NamedTuple):
    """What the first rank's clock last showed."""

    ticks: int
    elapsed: float
    seconds_per_tick: float
    stop_time: float


class DeadlineHook(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        assert context.options.deadline is not None
        self._deadline = context.options.deadline
        self._interval = min(self._deadline.seconds / _LOOKS, 1.0)
        self._last_pause = self._longest_pause = self._recurring_pause = 0.0
        self._has_evaluated, self._evaluation_pause = False, 0.0
        self._stop_time = (1 - _SPARE_SHARE) * self._deadline.seconds

    @classmethod
    def applies_to(cls, context: Context) -> bool:
        return context.options.deadline is not None

    def start(self) -> None:
        self._first_tick = self._last_tick = self._handle.ticks
        self._last_time = self._deadline.elapsed()
        self._agreed = _Agreed(self._last_tick, self._last_time, 0.0, self._stop_time)
        self.due = self._next_agreement = self._last_tick + 1

    replaced = start

    def evaluated(self) -> None:
        self._has_evaluated = True
        self.due = self._next_agreement = self._handle.ticks + 1

    def has_time_to_evaluate(self) -> bool:
        """By the last evaluation's length. Every rank must call it."""
        has_time = float(
            self._deadline.elapsed() + self._evaluation_pause <= self._deadline.seconds
        )
        return bool(broadcast(ranks, [has_time])[0] if (ranks := self._host.ranks()) else has_time)

    def step(self) -> None:
        ticks = self._handle.ticks
        if ticks == self._last_tick or (ticks < self.due and time.monotonic() < self.due_time):
            return
        ranks = self._host.ranks()
        now = self._read_clock(ticks)
        if ranks is None:
            stop_time = self._stop_time
            # Only the system's clock can be read without Python.
            is_early = ticks == self._first_tick + 1 or not self._deadline._has_system_clock
            self.due = ticks + 1 if is_early else math.inf
            self.due_time = time.monotonic() + self._interval
        else:
            now, stop_time = self._agreed_times(ranks, ticks)
        cooldown = self._deadline.cooldown * self._deadline.seconds
        span = max(cooldown - (self._deadline.seconds - stop_time), cooldown / 2)
        if (left := stop_time - now) <= 0:
            self._handle.cool_down(0.0)
        elif left < span and ticks > self._first_tick + 1:
            self._handle.cool_down(left / span)

    def _read_clock(self, ticks: int) -> float:
        """Also moves the stop earlier, for a pause that has come twice or held an evaluation."""
        now, seconds = self._deadline.elapsed(), self._deadline.seconds
        previous, pause = self._last_pause, now - self._last_time
        self._last_pause, self._last_time, self._last_tick = pause, now, ticks
        # The first update compiles and fills caches, so only another shows a step's length.
        is_known = self._has_evaluated or ticks == self._first_tick + 2
        self._evaluation_pause = pause if self._has_evaluated else self._evaluation_pause
        recurring = pause if is_known else min(pause, self._longest_pause)
        if ticks > self._first_tick + 1:
            self._longest_pause, self._has_evaluated = max(pause, self._longest_pause), False
        if recurring > self._recurring_pause:
            self._recurring_pause = recurring
            margin = _SPARE_PAUSES * recurring + _SPARE_SHARE * seconds
            # After a long pause among short steps, half of what is left still goes to the cooldown.
            earliest = (now + self._stop_time) / 2 if pause > 2 * previous else now
            self._stop_time = min(self._stop_time, max(seconds - margin, earliest))
        return now

    def _agreed_times(self, ranks: Ranks, ticks: int) -> tuple[float, float]:
        """Asking rank 0 makes all wait, so between some hundreds of such looks they extrapolate."""
        if ticks >= self._next_agreement:
            pace = (self._last_time - self._agreed.elapsed) / (ticks - self._agreed.ticks)
            now, pace, stop_time = broadcast(ranks, [self._last_time, pace, self._stop_time])
            self._agreed = _Agreed(ticks, now, pace, stop_time)
            safe = (self._deadline.seconds - now) / (_SLOWDOWN * pace) if pace > 0 else math.inf
            self._next_agreement = ticks + max(int(min(safe, (ticks - self._first_tick) / 2)), 1)
        agreed = self._agreed
        ahead = int(self._interval / agreed.seconds_per_tick) if agreed.seconds_per_tick > 0 else 1
        self.due, self.due_time = min(ticks + max(ahead, 1), self._next_agreement), math.inf
        return agreed.elapsed + agreed.seconds_per_tick * (ticks - agreed.ticks), agreed.stop_time
