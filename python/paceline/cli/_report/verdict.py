"""The sentences of a report's "Verdict"."""

import numpy as np

from paceline._diagnosis.curve import Curve, Floats, clip_huge
from paceline._diagnosis.trend import Pace, has_improved_overall
from paceline.cli._wording import format_percent, format_step, quote, unit_noun
from paceline.logs import Report
from paceline.logs._analysis.curves import DECAYED_SHARE
from paceline.logs._analysis.endings import describe_ending
from paceline.logs._analysis.progress import final_level, has_learned

# A curve has improved if its mean over the last fifth is this many standard errors better than that
# over the first, and a fifth has at least this many values.
_CLEAR_STANDARD_ERRORS = 3
_FEWEST_IN_A_FIFTH = 3


def describe_verdict(report: Report) -> str:
    """Say how the run stands, and give the evidence."""
    if report.ending is not None:
        return f"Dead: {describe_ending(report._curve, report.ending)}."
    if report._giving_up is not None:
        stop = format_step(report._giving_up.step, "steps")
        return f"Diverged: the guard could not rescue it, and stopped it at {stop}."
    pace = report.pace
    curve = report._judged_curve
    if pace is None or curve is None:  # Only a run that is dead or has diverged has no pace.
        onset = format_step(report.divergences[-1].onset, report.unit)
        return f"Diverged at {onset} and did not recover. It ends at {report.last_value:.4g}."

    if report.verdict == "falling":
        sentences = _describe_falling(report, curve, pace)
    elif report.verdict == "warming up":
        sentences = _describe_warming_up(report, curve, pace)
    elif report.verdict == "unclear":
        sentences = _describe_unclear(curve, pace)
    else:
        sentences = _describe_flat(report, curve, pace)
    if report.lost_best is not None:
        step, best_level, level = report.lost_best
        sentences.append(
            f"At {level:.3g}, {quote(report.metric)} is far worse than its best of "
            f"{best_level:.3g}, near {format_step(step, report.unit)}."
        )
    return " ".join(sentences)


def _describe_falling(report: Report, curve: Curve, pace: Pace) -> list[str]:
    direction = "falling" if report.mode == "min" else "rising"
    if curve.mode != report.mode:
        direction = "improving"
    # The pace is given for the largest power of ten that fits into its stretch.
    digit_count = len(f"{curve.step(-1) - pace.since:.0f}")
    period = 10 ** max(digit_count - 1, 0)
    how_often = f"every {period:,} {curve.unit}" if period > 1 else f"each {unit_noun(curve.unit)}"
    sentences = [
        f"Still {direction}, {_describe_level(report, curve)}.",
        f"Its trend has {_describe_change(curve, pace)}, or "
        f"{_format_size(pace.per_step * period)} {how_often}.",
    ]
    if report.rate_share is not None and report.rate_share < DECAYED_SHARE:
        sentences.append(
            f"The rate has decayed to {format_percent(report.rate_share)} of its peak."
        )
    if report.is_warming_up:
        sentences.append("The rate is still warming up.")
    return sentences


def _describe_warming_up(report: Report, curve: Curve, pace: Pace) -> list[str]:
    opening = f"Still warming up, {_describe_level(report, curve)}: the rate has only risen so far."
    if _is_worsening(curve, pace):
        return [opening, f"Its trend has {_describe_change(curve, pace)}."]
    return [opening]


def _describe_unclear(curve: Curve, pace: Pace) -> list[str]:
    if not np.isfinite(pace.margin):
        return ["Unclear: there are too few values to show a trend."]
    since = format_step(pace.since, curve.unit)
    cause = "it has moved both ways" if _is_worsening(curve, pace) else "noise hides its trend"
    sentences = [
        f"Unclear: {cause}. Since {since}, it has changed by {pace.change:+.2g}, give or take "
        f"{_format_size(pace.margin)}."
    ]
    if has_improved_overall(curve) and _has_better_last_fifth(curve):
        sentences.append(f"It has improved since the start: {_describe_fifths(curve)}.")
    return sentences


def _describe_flat(report: Report, curve: Curve, pace: Pace) -> list[str]:
    level = _describe_level(report, curve)
    if _is_worsening(curve, pace):
        return [f"No longer improving, {level}: its trend has {_describe_change(curve, pace)}."]
    if report.mode == "max" and curve.name == report.metric:
        # A reward is too noisy for its last values to give its level.
        summary = "Rose, and then levelled off" if _has_better_last_fifth(curve) else "Flat"
        sentences = [f"{summary}: {_describe_fifths(curve)}."]
    else:
        sentences = [f"Flat, {level}."]

    if report.plateau_at is not None:
        sentences.append(f"Plateau() fires at {format_step(report.plateau_at, report.unit)}.")
    else:
        sentences.append(
            f"Since {format_step(pace.since, curve.unit)}, it has changed by {pace.change:+.2g}, "
            f"give or take {_format_size(pace.margin)}."
        )
    return sentences + (_explain_flat_loss(report, curve) if report.mode == "min" else [])


def _explain_flat_loss(report: Report, curve: Curve) -> list[str]:
    curves = [curve, report._curve.finite()]
    if not any(has_learned(judged) or has_improved_overall(judged) for judged in curves):
        return ["It has not improved since the start."]
    if report.rate_share is None:
        return []
    share = format_percent(report.rate_share)
    if report.schedule_explains_plateau:
        return [f"The schedule explains this: the rate had already decayed to {share} of its peak."]
    if report.may_gain_from_lower_rate:
        return [f"The rate was still {share} of its peak, so a lower one may gain more."]
    return []


def _describe_level(report: Report, curve: Curve) -> str:
    """Name the curve if it is not the one that the report opened with."""
    if curve.name == report.metric:
        return f"at {report.last_value:.4g}"
    return f"going by the smoother {quote(curve.name)}, at {final_level(curve):.4g}"


def _is_worsening(curve: Curve, pace: Pace) -> bool:
    return pace.is_clear and curve.sign * pace.change > pace.margin


def _first_and_last_fifths(curve: Curve) -> tuple[Floats, Floats]:
    values = clip_huge(curve.values)
    fifth = max(len(values) // 5, 1)
    return values[:fifth], values[-fifth:]


def _has_better_last_fifth(curve: Curve) -> bool:
    first, last = _first_and_last_fifths(curve)
    standard_error = np.sqrt((first.var() + last.var()) / len(first))
    is_clear = curve.sign * (first.mean() - last.mean()) > _CLEAR_STANDARD_ERRORS * standard_error
    return bool(is_clear) and len(first) >= _FEWEST_IN_A_FIFTH


def _describe_fifths(curve: Curve) -> str:
    first, last = _first_and_last_fifths(curve)
    return (
        f"its mean was {first.mean():.3g} over the first fifth, and {last.mean():.3g} over the last"
    )


def _describe_change(curve: Curve, pace: Pace) -> str:
    """Return words such as "fallen by 0.035 since step 14,670"."""
    direction = "risen" if pace.change > 0 else "fallen"
    return f"{direction} by {_format_size(pace.change)} since {format_step(pace.since, curve.unit)}"


def _format_size(change: float) -> str:
    """Return the size of a change to two digits, as "1,200" and not as "1.2e+03"."""
    rounded = float(f"{abs(change):.2g}")
    return f"{rounded:,g}"
