"""The answer that a forecast gives. This module must not import NumPy."""

from typing import NamedTuple


class Forecast(NamedTuple):
    """The loss at a run's end, with a 90% interval.

    Attributes:
        loss: The median of the losses that the run may end at.
        low: The lower end of the interval, which is for the mean of the losses over the run's last
            twentieth.
        high: The upper end of that interval.
        is_guess: Whether the plan lowers the learning rate by far more than the run has so far.
            The answer then rests on other runs.

    Example:
        >>> result = Forecast(3.0, 2.75, 3.25, is_guess=False)
        >>> result.high - result.low
        0.5
    """

    loss: float
    low: float
    high: float
    is_guess: bool


Forecast.__module__ = "paceline.forecasting"  # Pickles name the class by its public module.
