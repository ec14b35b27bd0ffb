"""The report on one log, as text: an opening line, and then a labelled paragraph for each topic."""

import json
import math

import numpy as np

from paceline._diagnosis.curve import Unit, latest_indices
from paceline._diagnosis.trend import lost_level
from paceline._support.text import escape_for_terminal, list_names
from paceline.cli._report.sources import describe_sources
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
from paceline.logs._analysis.progress import is_still_warming_up
from paceline.logs._analysis.recognition import ROUGH_TOLERANCE
from paceline.logs._names import is_metric

_LABEL_WIDTH = 12
_MOST_DECISIONS = 10


def describe_report(log_name: str, report: Report, *, is_mode_given: bool) -> str:
    """Return the whole text of the report on one log. A topic with no finding is left out."""
    opening = _describe_series(log_name, report, is_mode_given)
    lines = [paragraph(opening), "", _labelled("Verdict", describe_verdict(report))]
    if report.failure:
        failure = escape_for_terminal(report.failure, 200)
        lines.append(_labelled("Failure", f"The log ends in a traceback: {failure}"))
    lines += _recovery_lines(report)
    topics = {
        "Spikes": _describe_spikes(report),
        "Non-finite": _describe_nonfinite(report),
        "Validation": _describe_validation(report) + _describe_undone_evaluations(report),
    }
    lines += [_labelled(label, text) for label, text in topics.items() if text]
    lines += _schedule_lines(report)
    lines += _forecast_lines(report)
    lines += _decision_lines(report)
    lines += describe_sources(report, "Read from".ljust(_LABEL_WIDTH))
    return "\n".join(lines)


def _labelled(label: str, text: str) -> str:
    return paragraph(text, label.ljust(_LABEL_WIDTH))


def _describe_series(log_name: str, report: Report, is_mode_given: bool) -> str:
    shown_name = escape_for_terminal(log_name, 200)
    text = f"{shown_name}: {report.count:,} values of {quote(report.metric)}"
    if report.unit == "positions":
        text += ", with no steps. Their positions are counted from 0."
    else:
        text += f", up to {format_step(report.last_step, report.unit)}."
    if report.mode == "max":
        return f"{text} Higher is better."
    if not is_mode_given and not is_metric(report.metric):
        return f"{text} Lower is taken to be better. If it is not, give --mode max."
    return text


def _describe_step(report: Report, step: float, unit: Unit) -> str:
    """Return a step with its epoch, by which many trainers name their checkpoints."""
    text = format_step(step, unit)
    epochs = report._epochs
    if epochs is None or unit != "steps" or np.ptp(epochs.values) < 1:
        return text
    epoch = epochs.values[latest_indices(epochs.steps, np.array([step]))[0]]
    return f"{text} (epoch {epoch:,.5g})"


def _recovery_lines(report: Report) -> list[str]:
    if report.verdict not in ("diverged", "dead"):
        return []
    if report._giving_up is not None:
        advice = (
            f"The weights went back to update {format_number(report._giving_up.back_to or 0)}. "
            "Look for NaN in the data or an overflow, or go on from them with a lower rate."
        )
        return [_labelled("Next", advice)]
    if report.last_sound_step is None:
        advice = "No logged step was sound. Check the starting weights, the data and the rate."
        return [_labelled("Next", advice)]

    step = _describe_step(report, report.last_sound_step, report.unit)
    advice = f"The last sound value is at {step}. Resume from a checkpoint that is no later"
    found_at = report.divergences[-1].found_at if report.verdict == "diverged" else None
    if found_at is None:
        advice += ", and give the scheduler this guard:"
    else:
        firing = format_step(found_at, report.unit)
        advice += f". This guard, in the scheduler, would have rolled back by {firing}:"
    # The line is never wrapped, so that it can be copied.
    argument = escape_for_terminal(f"rules={json.dumps(report.guard)}", 1000)
    limit = "It cures a passing fault, but not a cause that lasts, such as too high a peak rate."
    return [
        _labelled("Next", advice),
        " " * _LABEL_WIDTH + argument,
        _labelled("", limit + _describe_rate_at_onset(report)),
    ]


def _describe_rate_at_onset(report: Report) -> str:
    rate = report._rate
    if rate is None or report.diverged_at is None or rate.unit != report.unit:
        return ""
    index = int(latest_indices(rate.steps, np.array([report.diverged_at]))[0])
    rising = ", and rising" if is_still_warming_up(rate.values[: index + 1]) else ""
    return f" The rate was {rate.values[index]:.3g} at the onset{rising}."


def _describe_spikes(report: Report) -> str:
    """Describe the spikes, and the divergences that the run came back from."""
    sentences = []
    if report.spikes:
        sentences.append(f"At {format_steps(report.spikes, report.unit)}.")
    setbacks = [episode.onset for episode in report.divergences if episode.recovered]
    if setbacks:
        sentences.append(
            "Longer setbacks, on which Divergence() fires, began at about "
            f"{format_steps(setbacks, report.unit)}."
        )
        earlier_level = None
        if report.diverged_at is None:
            earlier_level = lost_level(report._curve.finite(), setbacks[-1])
        if earlier_level:
            sentences.append(f"The run is not yet back at {earlier_level:.4g}.")
        else:
            sentences.append("The run came back.")
    return " ".join(sentences)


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
    return " ".join(sentences)


def _describe_validation(report: Report) -> str:
    best = report.best
    validation = report._validation
    if best is None or validation is None:
        return ""
    count = len(validation.values)
    if best.unit == "positions":
        place = f"in evaluation {validation.best_index() + 1:,} of {count:,}"
    else:
        place = f"at {_describe_step(report, best.step, best.unit)}"
    if count == 1 and best.last == best.value:
        only_place = "" if best.unit == "positions" else f", {place}"
        return f"The only {quote(best.metric)} is {best.value:.5g}{only_place}."

    text = f"The best {quote(best.metric)} is {best.value:.5g}, {place}"
    if best.last == best.value:
        is_latest = best.step == validation.step(-1)
        return f"{text}, the latest." if is_latest else f"{text}. The latest equals it."
    text += f". The latest is {best.last:.5g}"
    return f"{text}, so the run has overfitted since." if report.overfitted else f"{text}."


def _describe_undone_evaluations(report: Report) -> str:
    best = report.best
    validation = report._validation
    if best is None or validation is None or best.unit != report.unit:
        return ""
    steps = {"best": best.step, "latest": validation.step(-1)}
    undone = [
        name
        for name, step in steps.items()
        if any(rollback.has_undone(step) for rollback in report._rollbacks)
    ]
    return (
        f" A rollback has undone the weights of the {' and the '.join(undone)}." if undone else ""
    )


def _schedule_lines(report: Report) -> list[str]:
    rate = report._rate
    if rate is None:
        return []
    if report.is_warming_up:
        rise = f"from {rate.values[0]:.3g} to {rate.values[-1]:.3g}"
        return [_labelled("Schedule", f"A warm-up, {rise} so far.")]

    # A recipe has a line to itself and is never wrapped, so that it can be copied.
    label = "Schedule".ljust(_LABEL_WIDTH)
    nearest = report.nearest_schedule
    tolerance = format_percent(ROUGH_TOLERANCE)
    if report.schedule is not None:
        lines = [label + report.schedule]
    elif nearest is None:
        span = f"{rate.values.min():.3g} to {rate.values.max():.3g}"
        return [_labelled("Schedule", f"No recipe fits the rates, which span {span}.")]
    elif nearest.joins_at is not None:
        remark = (
            f"After a warm-up of their own, the rates follow it from "
            f"{format_step(nearest.joins_at, rate.unit)}, within {tolerance} of the peak."
        )
        lines = [label + nearest.text, _labelled("", remark)]
    elif nearest.leaves_at is None:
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
    texts = [_describe_decision(event) for event in report.events[:_MOST_DECISIONS]]
    if len(report.events) > _MOST_DECISIONS:
        texts.append(f"And {len(report.events) - _MOST_DECISIONS:,} more, which --json lists.")
    return [_labelled("Decisions" if index == 0 else "", text) for index, text in enumerate(texts)]


def _describe_decision(decision: Decision) -> str:
    """Its step is the plan's, also in a log that counts epochs."""
    text = f"At {format_step(decision.step, 'steps')}: {escape_for_terminal(decision.kind)}"
    if decision.back_to is not None:
        way_back = "" if decision.kind == "rollback" else " and go back"
        text += f"{way_back} to update {format_number(decision.back_to)}"
    if decision.metric is not None:
        text += f", as {quote(decision.metric)} was {decision.value:.4g}"
    if math.isnan(decision.new_rate):
        return f"{text}."
    return f"{text}. The rate was then {decision.new_rate:.4g}."
