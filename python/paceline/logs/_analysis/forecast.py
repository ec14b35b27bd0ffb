"""Forecasts from a log, which gives the losses and the rates that were used."""

from typing import NamedTuple

import numpy as np

from paceline._core import Controller, Schedule
from paceline._forecast.arguments import checked_total, schedule_of
from paceline._forecast.bins import FEWEST, SKIPPED
from paceline._forecast.forecaster import Forecaster
from paceline._forecast.rates import Floats, RateAt
from paceline._forecast.refusals import NoForecastError
from paceline._support.arguments import checked_positive
from paceline._support.text import escape_for_terminal
from paceline.forecasting import Forecast
from paceline.logs._analysis import curves, endings, firings, validation
from paceline.logs._analysis.curves import Curve
from paceline.logs._analysis.lengths import length_of
from paceline.logs._analysis.recognition import continuation, recognise
from paceline.logs._log import Log
from paceline.logs._names import is_loss, rates_among
from paceline.parsing import parse

PlanLike = Schedule | Controller | str | float


class Question(NamedTuple):
    plan: str  # Its text, or a few words where it has none.
    rate_at: RateAt
    total: float


def forecast(
    log: Log,
    plan: PlanLike | None = None,
    *,
    total: float | None = None,
    cooldown: float | None = None,
    metric: str | None = None,
    rate: str | None = None,
    used: PlanLike | None = None,
) -> Forecast:
    """The loss at step `total` under `plan`, which is by default the logged schedule carried on.

    `total` defaults to the step at which the plan's decay ends, or else to the run's length if the
    log shows it. `cooldown` asks instead about that many steps down to 0 from the log's last step.
    `metric` defaults to the validation loss if that was logged often enough, or else to the
    training loss. `rate` names the logged rate, and `used` stands in for it.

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
    total = None if total is None else checked_total(total)
    given = None if used is None else schedule_of("used", used, total)
    run = LoggedRun(log, metric, curves.rate_curve(log, rate) if given is None else None, given)
    if cooldown is not None:
        question = run.cooldown(checked_positive("cooldown", cooldown))
    elif plan is None:
        question = run.carried_on(total or run.length)
    else:
        schedule = schedule_of("plan", plan, total or run.length, run.peak)
        question = run.under("", schedule, total)
    return run.forecaster.forecast(question.rate_at, question.total)


class LoggedRun:
    """A log's losses and rates, fitted once, and the questions that can be asked of them."""

    def __init__(
        self,
        log: Log,
        metric: str | None,
        rate: Curve | None,
        used: Schedule | None = None,
        text: str = "",
    ) -> None:
        """`text` spells `used`, or else the schedule of the logged `rate` if that is known."""
        self.curve = _on_steps_of(log, _chosen_curve(log, metric, rate), rate)
        self._text, self._schedule, self._rate = text, used, rate
        self.used: RateAt
        if used is not None:
            self.used = used
        elif rate is None:
            if len(rates_among(log.names)) > 1:
                curves.choose_rate(log, None)  # It refuses, and lists them.
            raise ValueError(
                "no series is named like the learning rate. Give the run's rate or schedule with "
                '--used or used=, such as 3e-4 or "cosine(3e-4, 0, 10000)"'
            )
        else:
            self._text = text or continuation(rate, *recognise(log, rate)) or ""
            self._schedule = parse(self._text) if self._text else None
            self.used = self._schedule or (lambda steps: np.interp(steps, rate.steps, rate.values))

        self.now = self.curve.step(-1)
        if log.training_loss is not None:
            loss = curves.curve_of(log, log.training_loss)
            if (ending := endings.ending_of(log, loss)) is not None:
                raise NoForecastError(f"the run is dead. {endings.described(loss, ending)}")
            self._follow_training(loss)
        if metric is None and (held_out := _validation_loss(log)) is not None:
            self._refuse_if_overfitting(held_out)
        self.forecaster = Forecaster(self.curve.steps, self.curve.values, self.used)
        self.peak = self.forecaster.peak
        self.rate_now = self.used(np.array([self.now], float)).item()
        length = known_length(log, self.curve, self._schedule)
        self.length = length if length is not None and length >= self.now - 1 else None

    def carried_on(self, total: float | None) -> Question:
        if total is None:
            raise _no_total()
        if self._schedule is not None:
            return Question(self._text, self._schedule, total)
        assert self._rate is not None
        if total <= self._rate.step(-1):
            return Question("the logged rates", self.used, total)
        if len(latest := self._rate.values[-2:]) < 2 or latest[0] != latest[1]:
            raise ValueError(
                "the logged rates follow no known schedule, so they cannot be carried on. Give "
                "the schedule with --used or used="
            )
        return Question(f"the logged rates, and then {latest[1]:.6g}", self.used, total)

    def under(self, text: str, plan: Schedule, total: float | None) -> Question:
        if (total := total or length_of(plan) or self.length) is None:
            raise _no_total()
        return Question(text, plan, total)

    def cooldown(self, steps: float) -> Question:
        def rate_at(at: Floats) -> Floats:
            left = np.clip(1 - (at - self.now) / steps, 0, 1)
            return np.asarray(self.used(np.minimum(at, self.now)) * left)

        return Question(f"Anneal({steps:.12g})", rate_at, self.now + steps)

    def is_at_constant_rate(self) -> bool:
        """Whether it is at its peak, with no decay under way or known to come."""
        ahead = self.used(self.now * np.array([1.0, 1.5, 10]))
        return bool(np.allclose(ahead, self.peak, rtol=0.02, atol=0))

    def _follow_training(self, loss: Curve) -> None:
        """A validation loss may be logged too rarely to show the last step, or a blow-up."""
        if loss.unit != self.curve.unit or np.isfinite(loss.values).sum() < FEWEST:
            return
        self.now = max(self.now, loss.step(-1))
        rates = self.used(loss.steps.astype(float))
        shares = rates / rates.max() if rates.max() > 0 else None
        for episode in firings.divergences_in(loss, shares):
            if not episode.recovered:
                raise NoForecastError(
                    f"the run has diverged. {escape_for_terminal(loss.name)!r} rose at {episode.onset:,}, and "
                    "has not come back"
                )

    def _refuse_if_overfitting(self, held_out: Curve) -> None:
        if held_out.unit != self.curve.unit or not validation.has_worsened(held_out):
            return
        best = held_out.step(int(held_out.values.argmin()))
        rate_then, rate_now = self.used(np.array([best, held_out.step(-1)], float))
        if rate_then >= 0.9 * rate_now:  # Otherwise a lower rate explains its best.
            raise NoForecastError(
                f"the run is overfitting. {escape_for_terminal(held_out.name)!r} was best at {best:,}"
            )


def known_length(log: Log, curve: Curve, schedule: Schedule | None) -> float | None:
    """What the trainer recorded, or else where the schedule's decay ends."""
    if (stated := log._lengths.get(curve.unit)) and stated >= curve.step(-1) - 1:
        return stated
    return None if schedule is None else length_of(schedule)


def _no_total() -> ValueError:
    return ValueError("the log does not show the run's length. Give it with --total or total=")


def _validation_loss(log: Log) -> Curve | None:
    return curves.side_curve(log, next(filter(is_loss, log.validation_metrics), None))


def _chosen_curve(log: Log, metric: str | None, rate: Curve | None) -> Curve:
    likely = curves.choose_metric(log, metric)
    if (
        metric is None
        and likely == log.training_loss
        and (held_out := _validation_loss(log)) is not None
    ):
        if rate is None:  # The schedule that was given counts what the training loss does.
            is_placed = log.unit(likely) == held_out.unit
        else:
            is_placed = curves.steps_beside(log, held_out, rate) is not None
        count = np.count_nonzero(held_out.steps >= SKIPPED * held_out.step(-1))
        likely = held_out.name if is_placed and count >= FEWEST else likely
    curve = curves.curve_of(log, likely)
    if curve.mode == "max":
        raise NoForecastError(
            f"the law is for a loss, and higher is better for {escape_for_terminal(curve.name)!r}"
        )
    if not len(curve.steps):
        raise NoForecastError(
            f"the run is too short. {escape_for_terminal(curve.name)!r} has no values"
        )
    return curve


def _on_steps_of(log: Log, curve: Curve, rate: Curve | None) -> Curve:
    if rate is None:
        return curve
    if (steps := curves.steps_beside(log, curve, rate)) is None:
        raise ValueError(
            f"nothing places the {curve.unit} of {escape_for_terminal(curve.name)!r} among the {rate.unit} of "
            f"{escape_for_terminal(rate.name)!r}. Give the schedule in {curve.unit}, with --used or used="
        )
    return curve._replace(steps=steps, unit=rate.unit)
