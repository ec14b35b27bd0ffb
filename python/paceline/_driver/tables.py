"""A schedule as a table, for compiled graphs to index."""

import numpy as np
from numpy.typing import NDArray

from paceline._core import Schedule
from paceline._driver.plans import RunInfo
from paceline._support.arguments import checked_whole

MAX_STEPS = 2**24


def table_run(steps: int) -> RunInfo:
    advice = "A table knows only its own length, as `total`: write the number"
    return RunInfo(total=lambda: checked_whole("steps", steps, 0), epoch=advice, lr=advice)


def table_of(schedule: Schedule, steps: int, instead: str) -> NDArray[np.float64]:
    """The values at 0..steps. `instead` says what to use for a longer run."""
    if (count := checked_whole("steps", steps, 0)) > MAX_STEPS:
        raise ValueError(
            f"steps must be at most 2^24, got {count}. For a longer run, use {instead}"
        )
    table = schedule(np.arange(count + 1))
    if (largest := np.abs(table).max()) > np.finfo(np.float32).max:
        raise ValueError(f"the schedule's values must fit in float32, got {largest:g}")
    return table
