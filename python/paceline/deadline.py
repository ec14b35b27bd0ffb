"""A limit on a job's wall-clock time."""

import time
from collections.abc import Callable

from paceline._support.arguments import checked_finite, checked_in_range, checked_positive

__all__ = ["Deadline"]


class Deadline:
    """Cool down and stop within a time from now. Pass it to any `Scheduler` as `deadline=`.

    The cooldown follows the clock, so it keeps to time when the steps slow down or speed up. The
    run stops with 1% of the time to spare, plus one and a half times its longest evaluation, or its
    longest pause that has come twice. The stop waits for a trial of the guard's while eight more
    updates would fit. transformers leaves out its last evaluation if there is no time for it. No
    time is set aside for the last save.

    With several ranks, the first one's clock rules, and all stop at the same step. It is sent to
    the others rarely at first, and at every step near the end. The deadline holds even if the steps
    become 16 times slower between two such messages.

    Args:
        seconds: The time that the job has left.
        cooldown: The last share of that time, over which the rate falls in a line to 0. Where the
            plan's own rate is lower, the rate follows the plan.
        clock: A function that gives the time in seconds.

    >>> Deadline(4 * 3600, cooldown=0.1)
    Deadline(14400.0, cooldown=0.1)
    """

    def __init__(
        self, seconds: float, cooldown: float = 0.2, *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.seconds = checked_positive("Deadline: seconds", seconds)
        self.cooldown = checked_in_range("Deadline: cooldown", cooldown, 0, 1)
        self._clock = clock
        self._start = checked_finite("Deadline: what the clock gives", clock())

    def elapsed(self) -> float:
        """The seconds since this deadline was made."""
        return self._clock() - self._start

    def __repr__(self) -> str:
        return f"Deadline({self.seconds!r}, cooldown={self.cooldown!r})"


def has_system_clock(deadline: Deadline) -> bool:
    """Whether its clock is the one that the compiled step can read without calling Python."""
    return deadline._clock is time.monotonic
