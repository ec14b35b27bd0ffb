"""The sentences of a report's "Verdict"."""

import math

from paceline._diagnosis.curve import clip_huge
from paceline._diagnosis.trend import Pace
from paceline.cli._wording import format_percent, format_step, format_steps, unit_noun
from paceline.logs import Report
from paceline.logs._analysis.curves import DECAYED_SHARE
from paceline.logs._analysis.endings import describe_ending
from paceline.logs._analysis.progress import has_learned

# A score has risen if its mean over the last fifth is this many standard errors above that over
# the first, and a fifth has at least this many values.
_CLEAR_STANDARD_ERRORS = 3
_FEWEST_IN_A_FIFTH = 3


def describe_verdict(report: Report) -> str:
    """Say whether the run is dead, diverged, falling, warming up or flat, and give the evidence."""
    if report.ending is not None:
        return f"Dead: {describe_ending(report._curve, report.ending)}."
    pace = report.pace
    if pace is None:  # Only a run that is dead or has diverged has no pace.
        sentences = _describe_divergence(report)
    elif report.verdict == "falling":
        sentences = _describe_falling(report, pace)
    elif report.verdict == "warming up":
        sentences = _describe_warming_up(report, pace)
    else:
        sentences = _describe_flat(report, pace)
    return " ".join(sentences)


def _describe_divergence(report: Report) -> list[str]:
    divergence = report.divergences[-1]
    sentences = [
        f"Diverged at {format_step(divergence.onset, report.unit)} and did not recover.",
        f"It ends at {report.last_value:.4g}.",
    ]
    if divergence.found_at is None:
        sentences.append("The log ends before a rule would have been sure.")
    else:
        sentences.append(f"Divergence() fires at {format_step(divergence.found_at, report.unit)}.")
    return sentences


def _describe_falling(report: Report, pace: Pace) -> list[str]:
    direction = "falling" if report.mode == "min" else "rising"
    # The pace is given for the largest power of ten that fits into its stretch.
    digit_count = len(f"{report.last_step - pace.since:.0f}")
    period = 10 ** max(digit_count - 1, 0)
    how_often = (
        f"every {period:,} {report.unit}" if period > 1 else f"each {unit_noun(report.unit)}"
    )
    sentences = [
        f"Still {direction}, at {report.last_value:.4g}.",
        f"Its trend has {_describe_change(report, pace)}, or "
        f"{_format_size(pace.per_step * period)} {how_often}.",
    ]
    if report.plateaus:
        steps = format_steps(report.plateaus, report.unit)
        sentences.append(f"Plateau() fires at {steps}, but it improved.")
    if report.rate_share is not None and report.rate_share < DECAYED_SHARE:
        sentences.append(
            f"The rate has decayed to {format_percent(report.rate_share)} of its peak, so any "
            "levelling off at the end may only reflect the schedule."
        )
    if report.is_warming_up:
        sentences.append("The rate is still warming up.")
    return sentences


def _describe_warming_up(report: Report, pace: Pace) -> list[str]:
    opening = f"Still warming up, at {report.last_value:.4g}: the rate has only risen so far."
    if _is_worsening(report, pace):
        return [opening, f"Its trend has {_describe_change(report, pace)}."]
    return [opening, "It is too early to call it flat."]


def _describe_flat(report: Report, pace: Pace) -> list[str]:
    is_worsening = _is_worsening(report, pace)
    if is_worsening:
        change = _describe_change(report, pace)
        sentences = [f"No longer improving, at {report.last_value:.4g}: its trend has {change}."]
    elif report.mode == "max":
        sentences = [_describe_flat_score(report)]
    else:
        sentences = [f"Flat, at {report.last_value:.4g}."]

    if report.plateau_at is not None:
        sentences.append(f"Plateau() fires at {format_step(report.plateau_at, report.unit)}.")
    elif not is_worsening:
        sentences.append(
            f"No trend stands out from the noise since {format_step(pace.since, report.unit)}, "
            "but Plateau() is not yet sure."
        )
    if report.mode == "min" and not is_worsening:
        sentences += _explain_flat_loss(report)
    return sentences


def _describe_flat_score(report: Report) -> str:
    """A reward is too noisy for its last values to give its level, so this compares means."""
    values = clip_huge(report._curve.finite().values)
    fifth = max(len(values) // 5, 1)
    first = values[:fifth]
    last = values[-fifth:]
    standard_error = math.sqrt((first.var() + last.var()) / fifth)
    has_risen = last.mean() - first.mean() > _CLEAR_STANDARD_ERRORS * standard_error
    summary = "Rose, and then levelled off" if has_risen and fifth >= _FEWEST_IN_A_FIFTH else "Flat"
    return (
        f"{summary}: its mean was {first.mean():.3g} over the first fifth, and {last.mean():.3g} "
        "over the last."
    )


def _explain_flat_loss(report: Report) -> list[str]:
    """A lower rate is advised only for a loss that has fallen, and whose rate has not yet."""
    if not has_learned(report._curve.finite().values):
        return ["It has not improved since the start."]
    if report.rate_share is None or report._rate is None:
        return []
    share = format_percent(report.rate_share)
    if report.schedule_explains_plateau:
        return [f"The schedule explains this: the rate had already decayed to {share} of its peak."]
    rates = report._rate.values
    has_halved_since = rates[-1] < report.rate_share / 2 * rates.max()
    if has_halved_since:
        return []
    return [f"The rate was still {share} of its peak, so a lower one may gain more."]


def _is_worsening(report: Report, pace: Pace) -> bool:
    return pace.is_clear and report._curve.sign * pace.change > 0


def _describe_change(report: Report, pace: Pace) -> str:
    """Return words such as "fallen by 0.035 since step 14,670"."""
    direction = "risen" if pace.change > 0 else "fallen"
    return (
        f"{direction} by {_format_size(pace.change)} since {format_step(pace.since, report.unit)}"
    )


def _format_size(change: float) -> str:
    """Return the size of a change to two digits, as "1,200" and not as "1.2e+03"."""
    rounded = float(f"{abs(change):.2g}")
    return f"{rounded:,g}"
