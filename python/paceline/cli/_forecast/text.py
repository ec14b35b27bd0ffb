"""The results of `forecast`, as text."""

import math
from typing import NamedTuple

import numpy as np

from paceline._support.text import escape_for_terminal
from paceline.cli._wording import (
    format_forecast,
    format_number,
    format_step,
    paragraph,
    quote,
    table,
    unit_noun,
)
from paceline.forecasting import Forecast
from paceline.logs._analysis.forecast import LoggedRun, Question

# To settle a guess, the user is advised to scale the rate by this factor, for this share of the
# steps so far and for at least this many logged losses.
_DIP_SCALE = 0.3
_DIP_SHARE = 0.05
_DIP_LOSS_COUNT = 3


class Answer(NamedTuple):
    """A question, with its forecast."""

    question: Question
    forecast: Forecast


def describe_forecasts(log_name: str, run: LoggedRun, answers: list[Answer]) -> str:
    """Return the whole text: where the run is, a table of the answers, and what they show."""
    opening = (
        f"{escape_for_terminal(log_name, 200)}: {quote(run.curve.name)} up to "
        f"{format_step(run.last_step, run.curve.unit)}, where the rate is {run.last_rate:.3g}."
    )
    parts = [paragraph(opening), _answers_table(run, answers)]
    caveat = _caveat_on_first_plan(run, answers[0].question, is_alone=len(answers) == 1)
    if caveat is not None:
        parts.append(paragraph(caveat))
    forecasts = [answer.forecast for answer in answers]
    if len(forecasts) > 1:
        parts.append(paragraph(_compare_plans(forecasts)))
    if any(forecast.is_guess for forecast in forecasts):
        parts.append(_advise_a_dip(run))
    return "\n\n".join(parts)


def describe_plan(run: LoggedRun, question: Question) -> str:
    """Return the plan's text. That of a cooldown also says where it starts."""
    text = escape_for_terminal(question.plan, 1000)
    if question.is_cooldown:
        return f"{text} from {format_number(run.last_step)}"
    return text


def _answers_table(run: LoggedRun, answers: list[Answer]) -> str:
    rows = []
    for number, (question, forecast) in enumerate(answers, 1):
        loss, interval = format_forecast(forecast.loss, forecast.low, forecast.high)
        remark = "a guess" if forecast.is_guess else ""
        rows.append([str(number), format_number(question.total), loss, interval, remark])
    headings = ["", unit_noun(run.curve.unit), "loss", "90% interval", ""]
    lines = table(headings, rows).splitlines()

    # The plans follow the table, and are never wrapped, so that they can be copied.
    plans = ["plan", "----", *(describe_plan(run, answer.question) for answer in answers)]
    width = max(len(line) for line in lines)
    return "\n".join(
        f"{line.ljust(width)}  {plan}" for line, plan in zip(lines, plans, strict=True)
    )


def _caveat_on_first_plan(run: LoggedRun, first: Question, *, is_alone: bool) -> str | None:
    """Return a note if the run's own schedule has ended already, or reaches a rate of 0 early."""
    if first.rate_at is not run.used:
        return None
    end = format_step(first.total, run.curve.unit)
    if first.total <= run.last_step + 1:
        return f"The log already reaches {end}, so plan 1 is a fit to it, and not a forecast."
    closing_rates = run.used(np.array([0.95, 1]) * first.total)
    if not closing_rates.any():
        caveat = f"Under plan 1 the rate is 0 well before {end}, and the rest gains nothing."
        advice = " To ask about a longer decay, give it with --plan." if is_alone else ""
        return caveat + advice
    return None


def _compare_plans(forecasts: list[Forecast]) -> str:
    """A plan is called the lowest only if it is no guess, and its interval is below the others."""
    best = min(forecasts, key=lambda forecast: forecast.loss)
    best_number = forecasts.index(best) + 1
    beaten = [str(number) for number, other in enumerate(forecasts, 1) if other.low > best.high]
    if not beaten:
        return "The intervals overlap, so this does not show which plan ends lowest."
    if best.is_guess:
        return "The lowest is a guess, so this does not show which plan ends lowest."
    if len(beaten) == len(forecasts) - 1:
        return f"Plan {best_number} ends lowest: its interval is below every other."
    return (
        f"Plan {best_number} ends below {' and '.join(beaten)}. Its interval overlaps those of the "
        "rest, so it is not shown to be the lowest."
    )


def _advise_a_dip(run: LoggedRun) -> str:
    loss_steps = np.unique(run.curve.steps.astype(np.float64))
    steps_between_losses = float(np.median(np.diff(loss_steps)))
    length = math.ceil(max(_DIP_SHARE * run.last_step, _DIP_LOSS_COUNT * steps_between_losses))
    advice = (
        "A guess lowers the rate by far more than this run has, so it rests on other runs. A short "
        f"dip would settle it: train at {_DIP_SCALE} times the rate, ask again after {length:,} "
        f"{run.curve.unit}, and then restore it. If the run has a control file, the line is:"
    )
    return f"{paragraph(advice)}\n\n    scale: {_DIP_SCALE}"
