"""Forecasting an unfinished run of a sweep, under the schedule that the sweep's runs share."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve, Floats
from paceline.cli._compare.runs import Run
from paceline.forecasting import Forecast
from paceline.forecasting._rates import RateFunction
from paceline.logs._analysis.continuation import logged_rates
from paceline.logs._analysis.forecast import LoggedRun, Question, UnknownFutureError
from paceline.parsing import parse

_SAME_SHAPE = 0.02  # Two runs share a schedule if their rates agree within this share of the peak.


class Outlook(NamedTuple):
    """Where an unfinished run will end, and whether that is at a rate which never decays."""

    forecast: Forecast
    is_at_constant_rate: bool


def forecast_run(run: Run, curve: Curve, length: float, sweep: Sequence[Run]) -> Outlook:
    """Forecast the curve at step `length`.

    A run's own rates do not show a cooldown that is still to come. A run of the sweep that is
    further on does, so the furthest one with the same shape so far gives the schedule.

    Raises:
        ValueError: If there can be no forecast. It says why.
    """
    rate = run.report._rate
    if curve.mode == "max":
        raise ValueError("only a loss can be forecast")
    if rate is None:
        raise ValueError("a forecast needs its logged rate")
    with warnings.catch_warnings():  # Its report has given these warnings already.
        warnings.simplefilter("ignore", UserWarning)
        logged_run = LoggedRun(run.log, curve.name, rate, total=length)

    further_runs = [other for other in sweep if other.step > run.step]
    for other in sorted(further_runs, key=lambda other: other.step, reverse=True):
        rate_at = _borrowed_schedule(rate, other, length)
        if rate_at is not None:
            question = Question(other.label, rate_at, length)
            break
    else:
        try:
            question = logged_run.carry_on(length)
        except UnknownFutureError:  # Its advice is for the options of another command.
            raise ValueError("its logged rates do not show how they go on") from None

    is_shown_by_no_run = all(not other.has_reached(length) for other in further_runs)
    last_rate = question.rate_at(np.array([length - 1.0]))[0]
    is_constant = bool(last_rate >= (1 - _SAME_SHAPE) * logged_run.peak)
    return Outlook(logged_run.answer(question), is_constant and is_shown_by_no_run)


def _borrowed_schedule(rate: Curve, other: Run, length: float) -> RateFunction | None:
    """Return the other run's schedule at this run's height, if it fits this run's rates."""
    other_rate = other.report._rate
    if other_rate is None or other_rate.unit != rate.unit:
        return None
    if other.recipe is None and not other.has_reached(length):
        return None
    schedule = None if other.recipe is None else parse(other.recipe)

    def other_rate_at(steps: Floats) -> Floats:
        if schedule is None:
            return logged_rates(other_rate, steps)
        return np.asarray(schedule(steps))

    peak = rate.values.max()
    shape_so_far = other_rate_at(rate.steps.astype(float))
    if not shape_so_far.max() > 0:
        return None
    factor = peak / shape_so_far.max()
    if not np.allclose(factor * shape_so_far, rate.values, rtol=0, atol=_SAME_SHAPE * peak):
        return None
    return lambda steps: factor * other_rate_at(steps)
