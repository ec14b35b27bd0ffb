"""Forecasts from a log, which gives the losses and the rates that were used."""

import functools
import warnings
from typing import NamedTuple

import numpy as np

from paceline._core import Controller, Schedule
from paceline._diagnosis.bins import EARLY_SHARE, FEWEST_BINS
from paceline._diagnosis.curve import Curve, Floats, shares_of_peak
from paceline._support.arguments import checked_positive
from paceline._support.text import escape_for_terminal
from paceline.forecasting import Forecast
from paceline.forecasting._arguments import (
    checked_total,
    schedule_that_was_used,
    steps_per_update,
    to_schedule,
)
from paceline.forecasting._forecaster import Forecaster
from paceline.forecasting._rates import RateFunction
from paceline.forecasting._refusals import NoForecastError
from paceline.logs._analysis.companions import find_companions
from paceline.logs._analysis.continuation import (
    Continuation,
    continue_given_schedule,
    continue_logged_rates,
    logged_rates,
    planned_length,
)
from paceline.logs._analysis.curves import (
    choose_metric,
    choose_rate,
    convert_steps,
    rates_along,
    read_curve,
    read_held_out_curve,
    read_optional_curve,
    read_rate_curve,
)
from paceline.logs._analysis.diagnosing import RatesAlong
from paceline.logs._analysis.left_out import without_misleading_values
from paceline.logs._analysis.lengths import length_of
from paceline.logs._analysis.progress import is_falling, is_still_warming_up
from paceline.logs._analysis.recognition import Recognition, recognise
from paceline.logs._analysis.refusals import require_healthy_run
from paceline.logs._analysis.tokens import with_tokens_as_steps
from paceline.logs._log import Log
from paceline.logs._names import is_loss, rates_among

PlanLike = Schedule | Controller | str | float

# A rate is constant if it is this near its peak at these multiples of the steps so far.
_CONSTANT_TOLERANCE = 0.02
_CONSTANT_AT = (1.0, 1.5, 10)
_NO_LENGTH = "the log does not show the run's length. Give it with --total or total="


def forecast(
    log: Log,
    plan: PlanLike | None = None,
    *,
    total: float | None = None,
    cooldown: float | None = None,
    metric: str | None = None,
    rate: str | None = None,
    used: PlanLike | None = None,
    by: float | None = None,
) -> Forecast:
    """Forecast the loss of a logged run at step `total`.

    Args:
        log: The log, as from `read`.
        plan: The schedule to ask about, from step 0: a schedule, a controller, their text or a
            number. By default it is the logged schedule, carried on. Its rules are ignored.
        total: The step whose loss is wanted. By default it is the step at which the plan's decay
            ends, or else the run's length if the log shows it.
        cooldown: Ask instead about a linear cooldown to 0 over this many steps, from the log's
            last step. It cannot be combined with `plan` or `total`.
        metric: The loss to forecast. By default it is the validation loss if that was logged often
            enough, or else the training loss.
        rate: The series of learning rates. By default it is the one that is named like a rate.
        used: The run's schedule, if the log lacks its rates or they do not show how it goes on. A
            cut or an anneal that the logged rates show still counts.
        by: The mean number of tokens or samples in one update, if the log's steps count those.

    Returns:
        The loss, with a 90% interval.

    Raises:
        ValueError: If the law does not cover the run, as when `report` says that it has diverged
            or overfitted, if the log does not show its schedule or its length, or if the interval
            would be too wide to act on. The message names the cause.
        TypeError: If `log` is not a `Log`.

    Example:
        >>> with open("train.log", "w") as file:
        ...     for t in range(100, 10_001, 100):
        ...         print(f"step {t}: loss {2.5 + 30 / t**0.5:.4f}, lr 0.0003", file=file)
        >>> round(forecast(read("train.log"), total=20_000).loss, 2)
        2.71
    """
    if not isinstance(log, Log):
        raise TypeError(f"forecast: expected a Log, as from read(path), got {type(log).__name__}")
    if cooldown is not None and (plan is not None or total is not None):
        raise ValueError("forecast: a cooldown has its own plan and total, so give it alone")
    if total is not None:
        total = checked_total(total)
    by = steps_per_update(by, used)
    log = with_tokens_as_steps(log, by)

    schedule = None if used is None else schedule_that_was_used(used, total)
    run = LoggedRun(log, metric, read_rate_curve(log, rate), schedule, total=total, by=by)

    if cooldown is not None:
        question = run.cool_down(checked_positive("cooldown", cooldown))
    elif plan is None:
        question = run.carry_on(total or run.length)
    else:
        schedule = to_schedule("plan", plan, total or run.length, run.peak)
        question = run.follow_plan("", schedule, total)
    return run.answer(question)


class UnknownFutureError(ValueError):
    """The log does not show which rates are to come."""


class Question(NamedTuple):
    """A schedule and a step, whose loss is to be forecast."""

    plan: str  # The schedule's text, or a few words where it has none.
    rate_at: RateFunction
    total: float
    is_cooldown: bool = False  # Whether it starts at the run's last step, and not at step 0.


class LoggedRun:
    """A log's losses and rates, fitted once, and the questions that can be asked of them.

    Args:
        log: The log.
        metric: The name of the loss, or None for the default.
        rate: The logged learning rate, if there is one.
        schedule: The schedule that the run used, if the user gave it.
        text: The text of `schedule`.
        recognition: What the logged rates follow, if the caller has found that already.
        total: The run's length, if the user gave it. It helps to recognise the logged rates.
        by: The mean number of the log's steps in one update.

    Attributes:
        curve: The loss that is forecast, on the steps of the rate.
        used: The run's learning rate at any step.
        last_step: The step that the run has reached.
        last_rate: The rate at that step.
        peak: The highest rate so far.
        length: The step at which the run is meant to end, if that is known and not yet past.
        forecaster: The law, fitted to the run.
    """

    def __init__(
        self,
        log: Log,
        metric: str | None,
        rate: Curve | None,
        schedule: Schedule | None = None,
        text: str = "",
        *,
        recognition: Recognition | None = None,
        total: float | None = None,
        by: float = 1,
    ) -> None:
        log = without_misleading_values(log)
        loss = _choose_loss(log, metric, rate if schedule is None else None)
        self._rate = rate
        self._has_given_schedule = schedule is not None

        self._continuation: Continuation | None
        if schedule is not None:
            self.curve = loss
            comparable_rate = rate if rate is not None and rate.unit == loss.unit else None
            self._continuation = continue_given_schedule(log, comparable_rate, schedule, text)
        elif rate is not None:
            self.curve = _place_on_rate_steps(log, loss, rate)
            recognition = recognition or recognise(log, rate, total)
            self._continuation = continue_logged_rates(log, rate, recognition)
        else:
            raise _no_rate_error(log)

        self.used: RateFunction
        if self._continuation is not None:
            self.used = self._continuation.rate_at
        else:
            assert rate is not None
            self.used = functools.partial(logged_rates, rate)
        rates: RatesAlong = functools.partial(rates_along, log, rate)
        if schedule is not None:
            rates = functools.partial(_scheduled_rates, self.used, loss)

        training_loss = None if log.training_loss is None else read_curve(log, log.training_loss)
        diagnosis = require_healthy_run(log, loss, training_loss, rates, is_default=metric is None)
        if schedule is None and rate is not None and is_still_warming_up(rate.values):
            raise NoForecastError(
                "the rate is still warming up, so the log does not yet show what its peak gives"
            )
        self.forecaster = Forecaster(
            self.curve.steps,
            self.curve.values,
            self.used,
            by=by,
            diagnosis=diagnosis,
            is_known_to_fall=_is_shown_to_fall(log, loss),
        )
        self.peak = self.forecaster.peak
        self.last_step = _last_step(log, self.curve, training_loss)
        self.last_rate: float = self.used(np.array([self.last_step], float)).item()
        length = planned_length(log, self.curve, self._continuation)
        self.length = length if length is not None and length >= self.last_step - 1 else None

    def answer(self, question: Question) -> Forecast:
        """Return the forecast for a question, or raise ValueError if the law does not cover it."""
        return self.forecaster.forecast(question.rate_at, question.total)

    def carry_on(self, total: float | None) -> Question:
        """Ask about the run's own schedule, carried on to step `total`."""
        if self._continuation is not None:
            if total is None:
                raise ValueError(_NO_LENGTH)
            return Question(self._continuation.text, self.used, total)
        assert self._rate is not None
        if total is not None and total <= self._rate.step(-1):
            return Question("the logged rates", self.used, total)
        advice = "" if self._has_given_schedule else " give the run's schedule with --used,"
        raise UnknownFutureError(
            "the logged rates cannot be carried on, since they follow no known schedule or have "
            f"only just left it. Ask again later,{advice} or ask about a --plan or a --cooldown"
        )

    def follow_plan(self, text: str, plan: Schedule, total: float | None) -> Question:
        """Ask about another schedule, by default at the end of its decay or else of the run."""
        total = total or length_of(plan) or self.length
        if total is None:
            raise ValueError(_NO_LENGTH)
        return Question(text, plan, total)

    def cool_down(self, length: float) -> Question:
        """Ask about a linear cooldown to 0 over `length` steps, from the last step."""

        def rate_at(steps: Floats) -> Floats:
            share_left = np.clip(1 - (steps - self.last_step) / length, 0, 1)
            return np.asarray(self.used(np.minimum(steps, self.last_step)) * share_left)

        return Question(
            f"Anneal({length:.12g})", rate_at, self.last_step + length, is_cooldown=True
        )

    def is_at_constant_rate(self) -> bool:
        """Whether the rate is at its peak, with no decay under way or known to come."""
        coming_rates = self.used(self.last_step * np.array(_CONSTANT_AT))
        return bool(np.allclose(coming_rates, self.peak, rtol=_CONSTANT_TOLERANCE, atol=0))


def _choose_loss(log: Log, metric: str | None, rate: Curve | None) -> Curve:
    name = choose_metric(log, metric)
    if metric is None and name == log.training_loss:
        name = _usable_validation_loss(log, name, rate) or name
    curve = read_curve(log, name)
    shown_name = escape_for_terminal(name)
    if curve.mode == "max":
        raise NoForecastError(f"the law is for a loss, and higher is better for {shown_name!r}")
    if len(curve.steps) == 0:
        raise NoForecastError(f"the run is too short. {shown_name!r} has no values")
    return curve


def _usable_validation_loss(log: Log, training_name: str, rate: Curve | None) -> str | None:
    """Return the validation loss's name, if it was logged often enough and its rates are known."""
    names = [name for name in log.validation_metrics if is_loss(name)]
    held_out = read_optional_curve(log, names[0] if names else None)
    if held_out is None:
        return None
    if rate is None:  # A schedule that the user gave counts what the training loss does.
        has_rates = log.unit(training_name) == held_out.unit
    else:
        has_rates = convert_steps(log, held_out, rate) is not None
    count = np.count_nonzero(held_out.steps >= EARLY_SHARE * held_out.step(-1))
    return held_out.name if has_rates and count >= FEWEST_BINS else None


def _place_on_rate_steps(log: Log, curve: Curve, rate: Curve) -> Curve:
    steps = convert_steps(log, curve, rate)
    if steps is None:
        raise ValueError(
            f"nothing places the {curve.unit} of {escape_for_terminal(curve.name)!r} among the "
            f"{rate.unit} of {escape_for_terminal(rate.name)!r}. Give the schedule in "
            f"{curve.unit}, with --used or used="
        )
    return curve._replace(steps=steps, unit=rate.unit)


def _is_shown_to_fall(log: Log, loss: Curve) -> bool:
    """Whether the report would call this loss falling, if need be by a smoother series."""
    if not np.isfinite(loss.values).any():
        return False
    with warnings.catch_warnings():  # Checking the run's health has given these warnings already.
        warnings.simplefilter("ignore", UserWarning)
        return is_falling(loss, find_companions(log, loss, read_held_out_curve(log, loss)))


def _scheduled_rates(schedule: RateFunction, loss: Curve, curve: Curve) -> Floats | None:
    """Return the rates along a curve, as shares of their peak. The schedule has `loss`'s unit."""
    if curve.unit != loss.unit:
        return None
    return shares_of_peak(schedule(curve.steps.astype(float)))


def _no_rate_error(log: Log) -> ValueError:
    if len(rates_among(log.names)) > 1:
        choose_rate(log, None)  # This raises an error that lists them.
    return ValueError(
        "no series is named like the learning rate. Give the run's rate or schedule with "
        '--used or used=, such as 3e-4 or "cosine(3e-4, 0, 10000)"'
    )


def _last_step(log: Log, curve: Curve, training_loss: Curve | None) -> float:
    """A validation loss may be logged too rarely to show the step that the run has reached."""
    if training_loss is None or training_loss.unit != curve.unit:
        return curve.step(-1)
    if np.isfinite(training_loss.values).sum() < FEWEST_BINS:
        return curve.step(-1)
    return max(curve.step(-1), training_loss.step(-1), log._left_out_to)
