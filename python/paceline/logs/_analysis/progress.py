"""Whether a run that has not diverged is falling, is flat or is warming up, or that is unclear.

- It is falling if a trend over its last quarter or half stands out from the noise.
- Otherwise it is warming up if its rate has only risen, and still does.
- It is flat if it is clearly getting worse, or is 95% sure to have gained next to nothing.
- It is unclear if the noise hides which of these holds.

If the series shows no clear fall, the smoothest one that shows anything decides: itself, the
validation metric, or a mean of the loss such as `avg_loss`.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from paceline._diagnosis.bins import estimate_noise, window_medians
from paceline._diagnosis.curve import Curve, Floats, clip_huge
from paceline._diagnosis.rises import Rise
from paceline._diagnosis.running_means import is_running_mean, undo_mean_over_run
from paceline._diagnosis.trend import (
    CLEAR_CHANGE,
    Pace,
    block_medians,
    has_improved_overall,
    is_improving,
    latest_pace,
    whole_gain,
)

Verdict = Literal["falling", "flat", "unclear", "warming up", "diverged", "dead"]
Trend = Literal["improving", "level", "worsening", "unclear"]

# A curve is level if it cannot have gained more, over its last half, than this share of its level
# or that share of its whole gain.
_LEVEL_SHARE = 0.02
_WORTHWHILE_GAIN = 0.01
_OPENING_PART = 20  # That gain is counted from the end of this first part of the curve.
_MOST_OF_GAIN = 0.25  # A gain of over this share of all that it has gained is never slight.
_SPREAD_SHARE = 0.25  # A curve round 0 may also have gained this share of its values' spread.
_PLATEAU_FACTOR = 3  # Where `Plateau` has fired, it may have gained this many times as much.

# A change is beyond doubt at this many of its margins. A live log is asked about often, so chance
# must seldom reach it.
_CLEAR_MARGINS = 1.5
_BLOCK_COUNT = 8  # A stretch's noise is taken from the medians of this many blocks.
_CLEAR_DEVIATIONS = 4  # A gain is clear at this many standard deviations of those blocks.
# For Gaussian noise, the standard deviation is this many times the median absolute deviation.
_DEVIATIONS_PER_MEDIAN = 1.48
# A curve is far worse than its best by this many deviations of a block, and by this share.
_LOST_DEVIATIONS = 6
_LOST_SHARE = 0.1
_STEADY_RATE = 0.9  # A rate is steady while its lowest is this share of its highest.


class Progress(NamedTuple):
    """How a run is going. A run that has diverged or is dead has only a verdict.

    Attributes:
        verdict: The answer.
        judged_by: The curve whose trend gave it.
        pace: That trend.
        plateau_at: The first plateau that the run has not improved on.
        rate_share: The rate as a share of its peak, over the level stretch or else at the end.
        is_stuck_at_its_rate: Whether the loss fell, and is now clearly level at a steady rate.
    """

    verdict: Verdict
    judged_by: Curve | None = None
    pace: Pace | None = None
    plateau_at: float | None = None
    rate_share: float | None = None
    is_stuck_at_its_rate: bool = False


class _Evidence(NamedTuple):
    """What one curve shows."""

    curve: Curve
    trend: Trend
    pace: Pace
    uncertainty: float  # The margin of the trend, as a share of the curve's level.


def judge_progress(
    curve: Curve,
    companions: list[Curve],
    rates: Floats | None,
    plateaus: list[int],
    is_warming_up: bool,
) -> Progress:
    """Judge a run that has not diverged and is not dead.

    Args:
        curve: The curve, which may hold values that are not finite.
        companions: Other finite curves that show the same progress, such as a validation loss.
        rates: The rate at each of the curve's values, as a share of the peak, if known.
        plateaus: The indices at which `Plateau` fires.
        is_warming_up: Whether the rate has only risen, and still does.
    """
    plateau = _first_lasting_plateau(curve, plateaus)
    own = _evidence_of(curve.finite(), has_plateau=plateau is not None)
    others = [_evidence_of(other, has_plateau=False) for other in companions]
    best = _best_evidence(own, others)

    last_rate = None if rates is None else float(rates[-1])
    if best.trend == "improving":
        return Progress("falling", best.curve, best.pace, rate_share=last_rate)
    if is_warming_up or best.trend == "unclear":
        verdict: Verdict = "warming up" if is_warming_up else "unclear"
        return Progress(verdict, best.curve, best.pace, rate_share=last_rate)

    progress = Progress("flat", best.curve, best.pace)
    if plateau is not None:
        progress = progress._replace(plateau_at=curve.step(plateau))
    if rates is None:
        return progress
    # A plateau is known only some time after it begins, and the rate may have fallen meanwhile.
    level_start = len(rates) // 2 if plateau is None else 3 * plateau // 4
    level_end = len(rates) if plateau is None else plateau + 1
    is_steady = rates[level_start:].min() >= _STEADY_RATE * rates[level_start:].max()
    is_only_level = {evidence.trend for evidence in [own, *others]} <= {"level", "unclear"}
    return progress._replace(
        rate_share=float(np.median(rates[level_start:level_end])),
        is_stuck_at_its_rate=bool(is_steady and is_only_level and has_learned(own.curve)),
    )


def is_falling(curve: Curve, companions: list[Curve]) -> bool:
    """Whether the curve, or a finite one that shows the same progress, is clearly improving."""
    return judge_progress(curve, companions, None, [], is_warming_up=False).verdict == "falling"


def is_still_warming_up(rates: Floats) -> bool:
    """Whether the rate has only risen, and still does. A rounded one repeats as it rises."""
    moves = np.diff(rates)
    rises = np.flatnonzero(moves > 0)
    if len(rises) == 0 or moves.min() < 0:
        return False
    values_per_rise = np.median(np.diff(rises, prepend=-1))
    values_at_peak = len(moves) - rises[-1]
    return bool(values_at_peak == 1 or (len(rises) > 1 and values_at_peak <= 2 * values_per_rise))


def final_level(curve: Curve) -> float:
    """Return the median of a finite curve's last hundredth, with every rank's value at a step."""
    start = len(curve.values) - len(curve.values) // 100 - 1
    if curve.unit == "steps":
        start = int(np.searchsorted(curve.steps, curve.steps[start]))
    return float(np.median(curve.values[start:]))


def find_lost_best(curve: Curve) -> Rise | None:
    """Return the best level of a finite curve, if it ends far worse than that."""
    levels = block_medians(curve.sign * curve.values)
    if len(levels) < _BLOCK_COUNT:
        return None
    noise = estimate_noise(levels, np.ones(len(levels)))[0]
    # In a short curve, a block may be one value. That alone is no level, and may be a fluke.
    held_values = window_medians(np.pad(clip_huge(curve.sign * curve.values), 1, "edge"), 3)
    held_levels = block_medians(held_values)
    best = int(held_levels.argmin())
    best_level = held_levels[best]
    if levels[-1] - best_level <= max(_LOST_DEVIATIONS * noise, _LOST_SHARE * abs(best_level)):
        return None
    index = (2 * best + 1) * len(curve.values) // (2 * len(levels))
    return Rise(curve.step(index), float(curve.sign * best_level), float(curve.sign * levels[-1]))


def has_learned(curve: Curve) -> bool:
    """Whether a finite curve is better over its last half than it began, beyond noise."""
    losses = curve.sign * curve.values
    blocks = block_medians(losses[len(losses) // 2 :], _BLOCK_COUNT)
    opening_level = np.median(losses[: len(losses) // 100 + 1])
    level = np.median(blocks)
    # The median of the deviations is used, so that one bad stretch does not count as noise.
    noise = _DEVIATIONS_PER_MEDIAN * np.median(abs(blocks - level))
    margin = max(_CLEAR_DEVIATIONS * noise, CLEAR_CHANGE * abs(opening_level))
    return bool(opening_level - level > margin)


def _evidence_of(finite: Curve, *, has_plateau: bool) -> _Evidence:
    curve = undo_mean_over_run(finite)
    pace = latest_pace(curve)
    levels = block_medians(curve.values, _BLOCK_COUNT)
    level = abs(float(levels[-1]))
    slight_gain = _slight_gain(curve, level)
    gain = -curve.sign * pace.change
    gain_since_halfway = curve.sign * (levels[(len(levels) - 1) // 2] - levels[-1])

    trend: Trend = "unclear"
    if is_improving(curve, pace):
        if has_plateau and gain <= slight_gain:  # The fall is seen, but is too slow to matter.
            trend = "level"
        elif gain > _CLEAR_MARGINS * pace.margin or find_lost_best(finite) is None:
            trend = "improving"  # Far above its best, a run needs more than noise could give.
    elif pace.is_clear and -gain > _CLEAR_MARGINS * pace.margin:
        # A loss may creep up within each epoch, and still fall from one epoch to the next.
        trend = "unclear" if gain_since_halfway > slight_gain else "worsening"
    elif max(gain, 0) + pace.margin <= (_PLATEAU_FACTOR if has_plateau else 1) * slight_gain:
        trend = "level"
    is_measurable = level > 0 and not is_running_mean(curve)  # A running mean only looks smooth.
    return _Evidence(finite, trend, pace, pace.margin / level if is_measurable else math.inf)


def _slight_gain(curve: Curve, level: float) -> float:
    """Return the most that a curve at this level can have gained lately, and still be level."""
    values = curve.values
    # The first steep fall would make any later gain look slight.
    start = min(len(values) // _OPENING_PART + 1, len(values) - 1)
    later_gain = whole_gain(curve._replace(steps=curve.steps[start:], values=values[start:]))
    slight_gain = max(_LEVEL_SHARE * level, _WORTHWHILE_GAIN * later_gain)
    if has_improved_overall(curve):  # Early in a run, 2% of the level may be most of its gain.
        slight_gain = min(slight_gain, _MOST_OF_GAIN * whole_gain(curve))
    if values.min() < 0 < values.max():  # Its level says nothing of its scale.
        spread = float(np.std(clip_huge(values[len(values) // 2 :])))
        return max(slight_gain, _SPREAD_SHARE * spread)
    return slight_gain


def _best_evidence(own: _Evidence, others: list[_Evidence]) -> _Evidence:
    """The curve's own fall is enough. Otherwise the smoothest curve that shows a trend decides."""
    if own.trend == "improving":
        return own
    telling = [evidence for evidence in [*others, own] if evidence.trend != "unclear"]
    return min(telling, key=lambda evidence: evidence.uncertainty, default=own)


def _first_lasting_plateau(curve: Curve, plateaus: list[int]) -> int | None:
    """Return the first of the plateaus' indices that the run has not improved on since."""
    finite = curve.finite()
    finite_counts = np.cumsum(np.isfinite(curve.values))
    for index in plateaus:
        if not _has_left_plateau(finite, int(finite_counts[index]) - 1):
            return index
    return None


def _has_left_plateau(curve: Curve, index: int) -> bool:
    """Whether a finite curve ends clearly better than the quarter of it that ends at `index`."""
    values = curve.sign * curve.values
    stretch = values[3 * index // 4 : index + 1]
    blocks = block_medians(stretch, _BLOCK_COUNT)
    last_block = values[-(len(stretch) // _BLOCK_COUNT + 1) :]
    gain = np.median(blocks) - np.median(last_block)
    return bool(gain > max(_CLEAR_DEVIATIONS * blocks.std(), _WORTHWHILE_GAIN * whole_gain(curve)))
