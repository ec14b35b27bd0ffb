"""Working out, after each update, how much of a deadline's cooldown is left."""

from paceline._driver.agreement import first_ranks
from paceline._driver.host import Ranks
from paceline.deadline import Deadline

_SLOWDOWN = 16  # The steps may become this many times slower between two looks at rank 0's clock.
_SPARE_STEPS = 1.5  # Of the longest so far, with any evaluation or checkpoint in it.
_SPARE_TIME = 0.01  # Of the whole.


class Timekeeper:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._count = 0
        self._last, self._longest = deadline.elapsed(), 0.0
        # What the ranks last agreed on: the update, the time, the pace and the longest step.
        self._agreed = 0, self._last, 0.0, 0.0
        self._next_look = 1

    def share_left(self, ranks: Ranks | None) -> float | None:
        """From 1 to 0, where the run must stop. None until the cooldown begins."""
        now = self._deadline.elapsed()
        self._count += 1
        # The first update, which compiles and fills caches, is forgotten after the second.
        self._longest = max(now - self._last, self._longest if self._count > 2 else 0.0)
        self._last = now
        now, longest = (now, self._longest) if ranks is None else self._shared_time(ranks)
        seconds = self._deadline.seconds
        spare = _SPARE_STEPS * longest + _SPARE_TIME * seconds
        if (left := seconds - spare - now) <= 0:
            return 0.0
        cooldown = self._deadline.cooldown * seconds
        span = max(cooldown - spare, cooldown / 2)
        return left / span if left < span and self._count > 1 else None

    def _shared_time(self, ranks: Ranks) -> tuple[float, float]:
        """Asking rank 0 makes all wait, so that is done a few hundred times in a job at most."""
        count, time, pace, longest = self._agreed
        if self._count >= self._next_look:
            own_pace = (self._last - time) / (self._count - count)
            time, pace, longest = first_ranks(ranks, [self._last, own_pace, self._longest])
            count, left = self._count, self._deadline.seconds - time
            self._agreed = count, time, pace, longest
            safe = int(left / (_SLOWDOWN * pace)) if pace > 0 else count
            self._next_look = count + max(min(safe, count // 2), 1)
        return time + pace * (self._count - count), longest
