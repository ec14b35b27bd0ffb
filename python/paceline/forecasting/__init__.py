"""Say where a run's loss will end, from its losses so far and its schedule.

`_law` describes the law that is fitted. Every module of this package but `_result` imports NumPy,
so they are loaded on first use.
"""

from typing import TYPE_CHECKING

from paceline._core import Controller, Schedule
from paceline.forecasting._result import Forecast

if TYPE_CHECKING:
    from paceline.forecasting._arguments import Numbers

__all__ = ["Forecast", "forecast"]


def forecast(
    steps: "Numbers",
    losses: "Numbers",
    used: Schedule | Controller | str | float,
    plan: Schedule | Controller | str | float | None = None,
    *,
    total: float,
    by: float | None = None,
) -> Forecast:
    """Forecast the loss at step `total`, from the losses that a run has had so far.

    Args:
        steps: The steps at which the losses were measured, in order, as a list or an array.
        losses: The loss at each of those steps.
        used: The schedule that gave those losses: a schedule, a controller, their text or a
            number. A text may name `total`. A controller is refused once a cut or another event has
            taken its rate off its schedule.
        plan: The schedule to ask about, in the same forms. It counts from step 0, and is `used` by
            default. Its text may also name `lr`, which is the peak of `used`. Its rules are
            ignored.
        total: The step whose loss is wanted.
        by: The mean number of tokens or samples in one update, if the steps and the schedules
            count those. By default a step is an update, unless `used` is a controller that shows
            otherwise, which is then refused.

    Returns:
        The loss, with a 90% interval. Of over 100,000 losses, an even sample is used.

    Raises:
        ValueError: With the cause, if there can be no forecast:

            - Under 8 losses follow the warm-up and the first fifth of the steps.
            - `total` is over ten times the steps so far, or under a tenth of them.
            - The loss has diverged, or is clearly over 1% above its best at a rate as high. This
              function sees one curve alone, so that includes a validation loss that overfits.
            - No fall stands out from the noise, or the loss is 0 or less, or 1e100 or more.
            - The plan's peak is over 5% from the run's.
            - The run has 10,000,000 updates or more, and so must be counting tokens.
            - The interval's ends would be over a factor of 3 apart.
        TypeError: If the steps or the losses are not numbers, or a schedule is of another type.

    Example:
        >>> steps = range(100, 10_001, 100)
        >>> losses = [2.5 + 30 / step**0.5 for step in steps]
        >>> longer = forecast(steps, losses, 3e-4, total=20_000)
        >>> round(longer.loss, 2), round(2.5 + 30 / 20_000**0.5, 2), longer.is_guess
        (2.71, 2.71, False)
        >>> cooldown = "wsd(lr, total, warmup=0, decay=2000)"
        >>> forecast(steps, losses, 3e-4, cooldown, total=12_000).is_guess
        True
    """
    # These are imported here, since importing paceline must not load NumPy.
    from paceline.forecasting._arguments import (
        checked_total,
        schedule_that_was_used,
        steps_per_update,
        to_schedule,
    )
    from paceline.forecasting._forecaster import Forecaster

    total = checked_total(total)
    schedule = schedule_that_was_used(used, total)
    forecaster = Forecaster(steps, losses, schedule, by=steps_per_update(by, used))
    if plan is None:
        return forecaster.forecast(schedule, total)
    return forecaster.forecast(to_schedule("plan", plan, total, forecaster.peak), total)
