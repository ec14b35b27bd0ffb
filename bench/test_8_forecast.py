"""The time of one forecast, which must not grow with the length of the run."""

import statistics
import timeit

import numpy as np
import pytest
from measuring import duration

import paceline as pace

LIMIT_SECONDS = 0.05
STEPS_SO_FAR = 10**7
TOTAL = 2 * STEPS_SO_FAR
STEPS_IN_AN_UPDATE = 10  # A forecast refuses 10^7 updates, so these steps count samples.


def true_loss(step):
    return 2.5 + 1000 / np.sqrt(step)


# 99,999 is the most losses that are all used. A longer run is sampled.
@pytest.mark.parametrize("count", [100, 10**4, 99_999, 10**7])
def test_a_forecast_takes_a_bounded_time(note, count):
    steps = np.linspace(0, STEPS_SO_FAR, count + 1)[1:]
    losses = true_loss(steps) + np.random.default_rng(0).normal(0, 0.002, count)
    used = pace.cosine(1e-3, 9e-4, TOTAL, warmup=1000)

    def forecast():
        return pace.forecast(steps, losses, used, total=TOTAL, by=STEPS_IN_AN_UPDATE)

    assert forecast().loss == pytest.approx(true_loss(TOTAL), abs=0.03)
    seconds = statistics.median(timeit.repeat(forecast, number=1, repeat=21))
    note(
        f"A forecast from {count:,} losses",
        "its limit",
        duration(seconds),
        duration(LIMIT_SECONDS),
        seconds / LIMIT_SECONDS,
        at_most=1,
    )
