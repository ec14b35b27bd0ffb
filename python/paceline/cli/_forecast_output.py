"""The results of `forecast`, as text and as JSON."""

import math

import numpy as np

from paceline._support.text import escape_for_terminal
from paceline.cli._wording import noun, number, paragraph, place, strict_json, table
from paceline.forecasting import Forecast
from paceline.logs._analysis.forecast import LoggedRun, Question

Answer = tuple[Question, Forecast]

_DIP_SCALE = 0.3
_DIP_SHARE = 0.05  # Of the steps so far.
_DIP_LOSSES = 3


def as_json(run: LoggedRun, answers: list[Answer]) -> str:
    forecasts = [
        {"plan": plan, "total": int(total) if total % 1 == 0 else total, **found._asdict()}
        for (plan, _, total), found in answers
    ]
    return strict_json({"metric": run.curve.name, "forecasts": forecasts})


def as_text(log: str, run: LoggedRun, answers: list[Answer]) -> str:
    unit = run.curve.unit
    opening = (
        f"{escape_for_terminal(log, 200)}: {escape_for_terminal(run.curve.name)!r} up to {place(run.now, unit)}, where the "
        f"rate is {run.rate_now:.3g}."
    )
    rows = [
        [
            str(i),
            number(question.total),
            *spelled(found.loss, found.low, found.high),
            "a guess" * found.is_guess,
        ]
        for i, (question, found) in enumerate(answers, 1)
    ]
    lines = table(["", noun(unit), "loss", "90% interval", ""], rows).splitlines()
    # A plan is never cut short or wrapped, so that it can be copied.
    plans = ["plan", "----", *(described(run, question) for question, _ in answers)]
    width = max(map(len, lines))
    lines = [f"{line.ljust(width)}  {plan}" for line, plan in zip(lines, plans, strict=True)]
    parts = [paragraph(opening), "\n".join(lines)]
    if remark := _remark(run, answers[0][0]):
        parts.append(paragraph(remark))
    if len(answers) > 1:
        parts.append(paragraph(_comparison([found for _, found in answers])))
    if any(found.is_guess for _, found in answers):
        parts.append(_dip(run))
    return "\n\n".join(parts)


def spelled(loss: float, low: float, high: float) -> tuple[str, str]:
    """The loss and its interval, with the decimals that show the interval's width to two digits."""
    decimals = max(1 - math.floor(math.log10(high - low)), 0) if high > low else 0
    style = f".{decimals}f" if decimals < 9 and high < 1e9 else ".3e"
    return f"{loss:{style}}", f"{low:{style}} to {high:{style}}"


def described(run: LoggedRun, question: Question) -> str:
    text = escape_for_terminal(question.plan, 1000)
    return f"{text} from {number(run.now)}" if text.startswith("Anneal(") else text


def _remark(run: LoggedRun, first: Question) -> str:
    """Where the run's own schedule, carried on, does not answer what it may seem to."""
    if first.rate_at is not run.used:
        return ""
    end = place(first.total, run.curve.unit)
    if first.total <= run.now + 1:
        return f"The log already reaches {end}, so plan 1 is a fit to it, and not a forecast."
    if not run.used(np.array([0.95, 1]) * first.total).any():
        return (
            f"Under plan 1 the rate is 0 well before {end}, and the rest gains nothing. To ask "
            "about a longer decay, give it with --plan."
        )
    return ""


def _comparison(found: list[Forecast]) -> str:
    best = min(range(len(found)), key=lambda i: found[i].loss)
    beaten = [str(i) for i, each in enumerate(found, 1) if each.low > found[best].high]
    if not beaten or found[best].is_guess:
        why = "The lowest is a guess" if beaten else "The intervals overlap"
        return f"{why}, so this does not show which plan ends lowest."
    if len(beaten) == len(found) - 1:
        return f"Plan {best + 1} ends lowest: its interval is below every other."
    return (
        f"Plan {best + 1} ends below {' and '.join(beaten)}. Its interval overlaps those of the "
        "rest, so it is not shown to be the lowest."
    )


def _dip(run: LoggedRun) -> str:
    gap = float(np.median(np.diff(np.unique(run.curve.steps))))
    length = math.ceil(max(_DIP_SHARE * run.now, _DIP_LOSSES * gap))
    advice = (
        "A guess lowers the rate by far more than this run has, so it rests on other runs. A short "
        f"dip would settle it: train at {_DIP_SCALE} times the rate, ask again after {length:,} "
        f"{run.curve.unit}, and then restore it. If the run has a control file, the line is:"
    )
    return f"{paragraph(advice)}\n\n    scale: {_DIP_SCALE}"
