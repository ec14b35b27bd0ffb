"""Say where a run's loss will end, from its losses so far and its schedule."""

from typing import TYPE_CHECKING, Any, NamedTuple

from paceline._core import Controller, Schedule
from paceline._support.arguments import checked_positive

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

__all__ = ["Forecast", "forecast"]


class Forecast(NamedTuple):
    """The loss at a run's end, with a 90% interval.

    `is_guess` says that the plan lowers the rate by far more than the run has shown the effect of.

    >>> found = Forecast(3.0, 2.75, 3.25, is_guess=False)
    >>> found.high - found.low
    0.5
    """

    loss: float
    low: float
    high: float
    is_guess: bool


def forecast(
    steps: "Sequence[float] | NDArray[Any]",
    losses: "Sequence[float] | NDArray[Any]",
    used: Schedule | Controller | str | float,
    plan: Schedule | Controller | str | float | None = None,
    *,
    total: float,
    by: float = 1,
) -> Forecast:
    """The loss at step `total` under `plan`, given the `losses` that `used` gave at those `steps`.

    `plan` counts from step 0, and is `used` by default. A text may name `total`, and a plan's text
    also `lr`, the peak of `used`. ValueError names the cause if the run is too short, has diverged,
    is overfitting or does not fall, or if the plan has another peak.

    If the steps and the plans count tokens or samples, `by` is the mean number in one update.

    >>> steps = range(100, 10_001, 100)
    >>> losses = [2.5 + 30 / step**0.5 for step in steps]
    >>> found = forecast(steps, losses, 3e-4, total=20_000)
    >>> round(found.loss, 2), round(2.5 + 30 / 20_000**0.5, 2), found.is_guess
    (2.71, 2.71, False)
    >>> forecast(steps, losses, 3e-4, "wsd(lr, total, warmup=0, decay=2000)", total=12_000).is_guess
    True
    """
    # Imported here, since importing paceline must not load NumPy.
    from paceline._forecast.arguments import checked_total, schedule_of
    from paceline._forecast.forecaster import Forecaster

    total = checked_total(total)
    used = schedule_of("used", used, total)
    forecaster = Forecaster(steps, losses, used, checked_positive("forecast: by", by))
    asked = used if plan is None else schedule_of("plan", plan, total, forecaster.peak)
    return forecaster.forecast(asked, total)
