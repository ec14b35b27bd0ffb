"""The results of `report`, as text and as JSON."""

import dataclasses
import math

from paceline._support.text import escape_for_terminal, list_names
from paceline.cli._forecast_output import spelled
from paceline.cli._wording import (
    noun,
    number,
    paragraph,
    percent,
    place,
    places,
    strict_json,
    table,
)
from paceline.logs import Report
from paceline.logs._analysis.curves import DECAYED
from paceline.logs._analysis.endings import described
from paceline.logs._analysis.progress import has_learned, lost_level
from paceline.logs._analysis.recognition import ROUGHLY

_INDENT = 12
_MOST_DECISIONS = 10


def as_json(reports: dict[str, Report]) -> str:
    names = [each.name for each in dataclasses.fields(Report) if not each.name.startswith("_")]
    facts = [
        {"log": log, **{name: getattr(found, name) for name in names}}
        for log, found in reports.items()
    ]
    return strict_json(facts[0] if len(facts) == 1 else facts)


def as_text(reports: dict[str, Report]) -> str:
    if len(reports) > 1:
        return _comparison(reports)
    [(log, found)] = reports.items()
    answers = {
        "Verdict": _verdict(found),
        "Failure": found.failure
        and f"The log ends in a traceback: {escape_for_terminal(found.failure, 200)}",
        "Spikes": _spikes(found),
        "Non-finite": _nonfinite(found),
        "Validation": _validation(found),
    }
    opening = (
        f"{escape_for_terminal(log, 200)}: {found.count:,} values of {escape_for_terminal(found.metric)!r}, up to "
        f"{place(found.last_step, found.unit)}." + " Higher is better." * (found.mode == "max")
    )
    lines = [paragraph(text, label.ljust(_INDENT)) for label, text in answers.items() if text]
    return "\n".join(
        [paragraph(opening), "", *lines, *_schedule(found), *_forecast(found), *_decisions(found)]
    )


def _verdict(found: Report) -> str:
    if found.ending is not None:
        return f"Dead: {described(found._curve, found.ending)}."
    if found.diverged_at is not None or (pace := found.pace) is None:
        onset, found_at, _ = found.divergences[-1]
        return (
            f"Diverged at {place(onset, found.unit)} and did not recover. It ends at "
            f"{found.last_value:.4g}. "
            + (
                "The log ends before a rule would have been sure."
                if found_at is None
                else f"Divergence() fires at {place(found_at, found.unit)}."
            )
        )
    level, since = f"{found.last_value:.4g}", place(pace.since, found.unit)
    moved = (
        f"{'risen' if pace.change > 0 else 'fallen'} by {_two_digits(pace.change)} since {since}"
    )
    if found.verdict == "falling":
        span = 10 ** max(len(f"{found.last_step - pace.since:.0f}") - 1, 0)
        each = f"every {span:,} {found.unit}" if span > 1 else f"each {noun(found.unit)}"
        text = (
            f"Still {'falling' if found.mode == 'min' else 'rising'}, at {level}. Its trend has "
            f"{moved}, or {_two_digits(pace.per_step * span)} {each}."
        )
        if found.plateaus:
            text += f" Plateau() fires at {places(found.plateaus, found.unit)}, but it improved."
        if found.rate_share is not None and found.rate_share < DECAYED:
            text += (
                f" The rate has decayed to {percent(found.rate_share)} of its peak, so any "
                "levelling off at the end may only reflect the schedule."
            )
        return text + " The rate is still warming up." * found.is_warming_up
    is_worsening = pace.is_clear and (pace.change > 0) == (found.mode == "min")
    if found.verdict == "warming up":
        trend = f"Its trend has {moved}." if is_worsening else "It is too early to call it flat."
        return f"Still warming up, at {level}: the rate has only risen so far. {trend}"
    if is_worsening:
        text = f"No longer improving, at {level}: its trend has {moved}."
    else:
        text = _flat_score(found) if found.mode == "max" else f"Flat, at {level}."
    if found.plateau_at is not None:
        text += f" Plateau() fires at {place(found.plateau_at, found.unit)}."
    elif not is_worsening:
        text += f" No trend stands out from the noise since {since}, but Plateau() is not yet sure."
    return text if is_worsening or found.mode == "max" else text + _remark_on_flat(found)


def _two_digits(change: float) -> str:
    return f"{float(f'{abs(change):.2g}'):,g}"


def _flat_score(found: Report) -> str:
    """A reward is too noisy for its last values to give its level, so this compares means."""
    values = found._curve.finite().values.clip(-1e150, 1e150)
    fifth = max(len(values) // 5, 1)
    first, last = values[:fifth], values[-fifth:]
    has_risen = last.mean() - first.mean() > 3 * math.sqrt((first.var() + last.var()) / fifth)
    return (
        f"{'Rose, and then levelled off' if has_risen and fifth > 2 else 'Flat'}: its mean was "
        f"{first.mean():.3g} over the first fifth, and {last.mean():.3g} over the last."
    )


def _remark_on_flat(found: Report) -> str:
    """A lower rate is advised only for a loss that has fallen, and whose rate has not yet."""
    values, share = found._curve.finite().values, found.rate_share
    if not has_learned(values):
        return " It has not improved since the start."
    if share is None or found._rate is None:
        return ""
    if found.schedule_explains_plateau:
        return (
            f" The schedule explains this: the rate had already decayed to {percent(share)} of its "
            "peak."
        )
    if found._rate.values[-1] < share / 2 * found._rate.values.max():
        return ""
    return f" The rate was still {percent(share)} of its peak, so a lower one may gain more."


def _spikes(found: Report) -> str:
    text = f"At {places(found.spikes, found.unit)}." if found.spikes else "None."
    if setbacks := [each.onset for each in found.divergences if each.recovered]:
        text = (text if found.spikes else "No brief ones.") + (
            f" Longer setbacks, on which Divergence() fires, began at about "
            f"{places(setbacks, found.unit)}. "
        )
        lost = found.diverged_at is None and lost_level(found._curve.finite(), setbacks[-1])
        text += f"The run is not yet back at {lost:.4g}." if lost else "The run came back."
    return text


def _nonfinite(found: Report) -> str:
    text, others = "None", found.nonfinite_elsewhere
    if found.first_nonfinite is not None:
        where = place(found.first_nonfinite, found.unit)
        text = (
            f"One, at {where}" if found.nonfinite == 1 else f"{found.nonfinite:,}, first at {where}"
        )
    if not others:
        return f"{text}."
    (name, step, unit), rest = others[0], [each.metric for each in others[1:]]
    text = "" if found.first_nonfinite is None else f"{text}. "
    text += f"{escape_for_terminal(name)!r} is NaN or infinite at {place(step, unit)}."
    return text + f" So are values of {list_names(rest, 3)}." * bool(rest)


def _validation(found: Report) -> str:
    if (best := found.best) is None:
        return "None was found in the log."
    text = f"The best {escape_for_terminal(best.metric)!r} is {best.value:.5g}, at {place(best.step, best.unit)}"
    if best.last == best.value:
        return text + (". The latest equals it." if _was_earlier(found) else ", the latest.")
    text += f". The latest is {best.last:.5g}"
    if found.overfitted:
        return f"{text}, so the run has overfitted since."
    is_broken = found.pace is None or not math.isfinite(best.last)
    return f"{text}." if is_broken else f"{text}: no clear overfitting."


def _was_earlier(found: Report) -> bool:
    return bool(found.best and found._validation and found.best.step < found._validation.step(-1))


def _schedule(found: Report) -> list[str]:
    """A recipe has a line to itself and is never wrapped, so that it can be copied."""
    label, indent = "Schedule".ljust(_INDENT), " " * _INDENT
    if found._rate is None:
        return [paragraph("No single series is named like the learning rate.", label)]
    unit = found._rate.unit
    note = [] if unit == "steps" else [f"{indent}Its steps are {unit}, as in the log."]
    if found.schedule is not None:
        return [label + found.schedule, *note]
    if (nearest := found.nearest_schedule) is None:
        low, high = found._rate.values.min(), found._rate.values.max()
        return [paragraph(f"No recipe fits the rates, which span {low:.3g} to {high:.3g}.", label)]
    if nearest.leaves_at is None:
        remark = f"No recipe fits exactly. This one is within {percent(ROUGHLY)} of the peak."
    else:
        remark = (
            f"The rates leave it at {place(nearest.leaves_at, unit)}, where the log has "
            f"{nearest.logged:.6g} and the schedule {nearest.expected:.6g}."
        )
    return [label + nearest.text, paragraph(remark, indent), *note]


def _forecast(found: Report) -> list[str]:
    if found.forecast is None or found._rate is None:
        return []
    metric, total, loss, low, high, is_guess = found.forecast
    level, interval = spelled(loss, low, high)
    text = f"{escape_for_terminal(metric)!r} ends at {level} ({interval}) at {place(total, found._rate.unit)}"
    return [paragraph(text + (", as a guess." if is_guess else "."), "Forecast".ljust(_INDENT))]


def _decisions(found: Report) -> list[str]:
    texts = []
    for step, kind, rate, metric, value, back_to in found.events[:_MOST_DECISIONS]:
        texts.append(
            f"At {place(step, found.unit)}: {escape_for_terminal(kind)}"
            + ("" if back_to is None else f" to update {number(back_to)}")
            + ("" if metric is None else f", as {escape_for_terminal(metric)!r} was {value:.4g}")
            + f". The rate became {rate:.4g}."
        )
    if more := len(found.events) - len(texts):
        texts.append(f"And {more:,} more, which --json lists.")
    return [
        paragraph(text, ("" if i else "Decisions").ljust(_INDENT)) for i, text in enumerate(texts)
    ]


def _comparison(reports: dict[str, Report]) -> str:
    """The recipes are too long for a column, so they follow the table."""
    headings = ["log", "verdict", "metric", "last", "spikes", "non-finite", "best validation"]
    rows = [
        [
            escape_for_terminal(log, 200),
            _brief_verdict(found) + ", then failed" * bool(found.failure),
            escape_for_terminal(found.metric, 30),
            f"{found.last_value:.4g}",
            f"{len(found.spikes):,}",
            f"{found.nonfinite:,}" + " (some elsewhere)" * bool(found.nonfinite_elsewhere),
            _brief_best(found),
        ]
        for log, found in reports.items()
    ]
    if len(metrics := {row[2] for row in rows}) == 1:
        headings[3] = f"last {metrics.pop()}"
        for row in headings, *rows:
            del row[2]
    width = max(len(row[0]) for row in rows)
    recipes = [
        f"{row[0].ljust(width)}  {text}"
        for row, found in zip(rows, reports.values(), strict=True)
        if (text := _brief_schedule(found))
    ]
    return "\n".join(
        [
            table(headings, rows, left=len(headings) - 4),
            *(["", "Schedules"] * bool(recipes)),
            *recipes,
        ]
    )


def _brief_verdict(found: Report) -> str:
    if found.verdict == "falling":
        return "falling" if found.mode == "min" else "rising"
    if found.ending is not None or found.verdict == "warming up":
        return found.verdict
    step = found.plateau_at if found.diverged_at is None else found.diverged_at
    text = found.verdict if step is None else f"{found.verdict} at {_brief_place(step, found.unit)}"
    return text + " (rate decayed)" * found.schedule_explains_plateau


def _brief_best(found: Report) -> str:
    if (best := found.best) is None:
        return ""
    where = _brief_place(best.step, best.unit)
    return f"{best.value:.4g} at {where}" + ", overfitted" * found.overfitted


def _brief_place(step: float, unit: str) -> str:
    return "epoch " * (unit == "epochs") + number(step)


def _brief_schedule(found: Report) -> str | None:
    if (nearest := found.nearest_schedule) is None:
        return found.schedule
    if nearest.leaves_at is None:
        return f"roughly {nearest.text}"
    return f"{nearest.text}, until {number(nearest.leaves_at)}"
