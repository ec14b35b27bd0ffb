"""A schedule as a table, for compiled graphs to index."""

import numpy as np
from numpy.typing import NDArray

from paceline._core import Schedule
from paceline._driver.plans import RunInfo, ScheduleLike, to_schedule
from paceline._support.arguments import checked_whole

_MAX_STEPS = 2**24  # Keras counts in float32, which cannot hold the next whole number.


def schedule_for_table(schedule: ScheduleLike, steps: int) -> Schedule:
    """In its text, `total` is the table's length."""
    advice = "A table knows only its own length, as `total`: write the number"
    run = RunInfo(total=lambda: checked_whole("steps", steps, 0), epoch=advice, lr=advice)
    return to_schedule(schedule, run)


def table_of(schedule: Schedule, steps: int, for_longer_runs: str) -> NDArray[np.float64]:
    """The values at 0..steps. `for_longer_runs` names what to use in place of too long a table."""
    steps = checked_whole("steps", steps, 0)
    if steps > _MAX_STEPS:
        raise ValueError(
            f"steps must be at most 2^24, got {steps}. For a longer run, use {for_longer_runs}"
        )
    table = schedule(np.arange(steps + 1))
    largest = np.abs(table).max()
    if largest > np.finfo(np.float32).max:
        raise ValueError(f"the schedule's values must fit in float32, got {largest:g}")
    return table
