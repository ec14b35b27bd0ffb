"""The report on one log, as text: an opening line, and then a labelled paragraph for each topic."""

import math

from paceline._diagnosis.trend import lost_level
from paceline._support.text import escape_for_terminal, list_names
from paceline.cli._report.verdict import describe_verdict
from paceline.cli._wording import (
    format_forecast,
    format_number,
    format_percent,
    format_step,
    format_steps,
    paragraph,
    quote,
)
from paceline.logs import Report
from paceline.logs._analysis.decisions import Decision
from paceline.logs._analysis.recognition import ROUGH_TOLERANCE

_LABEL_WIDTH = 12
_MOST_DECISIONS = 10


def describe_report(log_name: str, report: Report) -> str:
    """Return the whole text of the report on one log."""
    opening = (
        f"{escape_for_terminal(log_name, 200)}: {report.count:,} values of {quote(report.metric)}, "
        f"up to {format_step(report.last_step, report.unit)}."
    )
    if report.mode == "max":
        opening += " Higher is better."

    lines = [paragraph(opening), "", _labelled("Verdict", describe_verdict(report))]
    if report.failure:
        failure = escape_for_terminal(report.failure, 200)
        lines.append(_labelled("Failure", f"The log ends in a traceback: {failure}"))
    lines.append(_labelled("Spikes", _describe_spikes(report)))
    lines.append(_labelled("Non-finite", _describe_nonfinite(report)))
    lines.append(_labelled("Validation", _describe_validation(report)))
    lines += _schedule_lines(report)
    lines += _forecast_lines(report)
    lines += _decision_lines(report)
    return "\n".join(lines)


def _labelled(label: str, text: str) -> str:
    return paragraph(text, label.ljust(_LABEL_WIDTH))


def _describe_spikes(report: Report) -> str:
    """Describe the spikes, and the divergences that the run came back from."""
    setbacks = [episode.onset for episode in report.divergences if episode.recovered]
    if report.spikes:
        text = f"At {format_steps(report.spikes, report.unit)}."
    else:
        text = "No brief ones." if setbacks else "None."
    if not setbacks:
        return text

    text += (
        " Longer setbacks, on which Divergence() fires, began at about "
        f"{format_steps(setbacks, report.unit)}."
    )
    earlier_level = None
    if report.diverged_at is None:
        earlier_level = lost_level(report._curve.finite(), setbacks[-1])
    if earlier_level:
        return f"{text} The run is not yet back at {earlier_level:.4g}."
    return f"{text} The run came back."


def _describe_nonfinite(report: Report) -> str:
    sentences = []
    if report.first_nonfinite is not None:
        step = format_step(report.first_nonfinite, report.unit)
        if report.nonfinite == 1:
            sentences.append(f"One, at {step}.")
        else:
            sentences.append(f"{report.nonfinite:,}, first at {step}.")
    if report.nonfinite_elsewhere:
        first, *others = report.nonfinite_elsewhere
        step = format_step(first.step, first.unit)
        sentences.append(f"{quote(first.metric)} is NaN or infinite at {step}.")
        if others:
            names = [other.metric for other in others]
            sentences.append(f"So are values of {list_names(names, 3)}.")
    return " ".join(sentences) or "None."


def _describe_validation(report: Report) -> str:
    best = report.best
    if best is None or report._validation is None:
        return "None was found in the log."
    step = format_step(best.step, best.unit)
    text = f"The best {quote(best.metric)} is {best.value:.5g}, at {step}"
    if best.last == best.value:
        if best.step < report._validation.step(-1):
            return f"{text}. The latest equals it."
        return f"{text}, the latest."

    text += f". The latest is {best.last:.5g}"
    if report.overfitted:
        return f"{text}, so the run has overfitted since."
    if report.verdict in ("diverged", "dead") or not math.isfinite(best.last):
        return f"{text}."
    return f"{text}: no clear overfitting."


def _schedule_lines(report: Report) -> list[str]:
    rate = report._rate
    if rate is None:
        return [_labelled("Schedule", "No single series is named like the learning rate.")]

    # A recipe has a line to itself and is never wrapped, so that it can be copied.
    label = "Schedule".ljust(_LABEL_WIDTH)
    nearest = report.nearest_schedule
    if report.schedule is not None:
        lines = [label + report.schedule]
    elif nearest is None:
        span = f"{rate.values.min():.3g} to {rate.values.max():.3g}"
        return [_labelled("Schedule", f"No recipe fits the rates, which span {span}.")]
    elif nearest.leaves_at is None:
        tolerance = format_percent(ROUGH_TOLERANCE)
        remark = f"No recipe fits exactly. This one is within {tolerance} of the peak."
        lines = [label + nearest.text, _labelled("", remark)]
    else:
        remark = (
            f"The rates leave it at {format_step(nearest.leaves_at, rate.unit)}, where the log has "
            f"{nearest.logged:.6g} and the schedule {nearest.expected:.6g}."
        )
        lines = [label + nearest.text, _labelled("", remark)]

    if rate.unit != "steps":
        lines.append(_labelled("", f"Its steps are {rate.unit}, as in the log."))
    return lines


def _forecast_lines(report: Report) -> list[str]:
    outlook = report.forecast
    if outlook is None or report._rate is None:
        return []
    loss, interval = format_forecast(outlook.loss, outlook.low, outlook.high)
    end = format_step(outlook.total, report._rate.unit)
    caveat = ", as a guess" if outlook.is_guess else ""
    text = f"{quote(outlook.metric)} ends at {loss} ({interval}) at {end}{caveat}."
    return [_labelled("Forecast", text)]


def _decision_lines(report: Report) -> list[str]:
    texts = [_describe_decision(report, event) for event in report.events[:_MOST_DECISIONS]]
    if len(report.events) > _MOST_DECISIONS:
        texts.append(f"And {len(report.events) - _MOST_DECISIONS:,} more, which --json lists.")
    return [_labelled("Decisions" if index == 0 else "", text) for index, text in enumerate(texts)]


def _describe_decision(report: Report, decision: Decision) -> str:
    text = f"At {format_step(decision.step, report.unit)}: {escape_for_terminal(decision.kind)}"
    if decision.back_to is not None:
        text += f" to update {format_number(decision.back_to)}"
    if decision.metric is not None:
        text += f", as {quote(decision.metric)} was {decision.value:.4g}"
    return f"{text}. The rate became {decision.new_rate:.4g}."
