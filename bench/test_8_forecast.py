import statistics
import timeit

import numpy as np
import pytest
from measuring import duration

import paceline as pace

LIMIT = 0.05  # Seconds, for a log of any length.


@pytest.mark.parametrize("count", [100, 10**4, 99_999, 10**7])
def test_a_forecast_takes_a_bounded_time(note, count):
    steps = np.linspace(0, 10**7, count + 1)[1:]
    losses = 2.5 + 1000 / np.sqrt(steps) + np.random.default_rng(0).normal(0, 0.002, count)
    used = pace.cosine(1e-3, 9e-4, 2 * 10**7, warmup=1000)

    def forecast():
        return pace.forecast(steps, losses, used, total=2 * 10**7)

    assert forecast().loss == pytest.approx(2.5 + 1000 / np.sqrt(2e7), abs=0.03)
    took = statistics.median(timeit.repeat(forecast, number=1, repeat=21))
    cells = duration(took), duration(LIMIT), took / LIMIT
    note(f"A forecast from {count:,} losses", "its limit", *cells, at_most=1)
