"""How fast a curve is improving, and what it has gained or lost. Its values must be finite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.extras import needs_extra
from paceline.logs._analysis.curves import Curve

_BLOCKS = 24  # Their medians absorb odd batches and correlated noise.
_FEWEST = 8  # Values in a stretch, if the run has as many.
_CHANCE = 0.05  # That noise alone shows so steady a trend.
_NEGLIGIBLE = 1e-4  # Of the run's whole gain. A curve with no noise never stops creeping.
_LEFT_PLATEAU = 4  # In deviations of a block.
_WORTHWHILE = 0.01  # Of the run's whole gain.
_COLLAPSE = 0.25  # Of the run's whole gain.
_WORSE = 0.03  # Of the level: the least rise that `Divergence` heeds.


class Pace(NamedTuple):
    """The trend of the latest stretch of a run."""

    since: float  # The logged step at which the stretch starts.
    change: float  # Over the stretch, in the metric's own units and sign.
    per_step: float
    is_clear: bool  # Whether that change stands out from the noise.


def pace_of(curve: Curve) -> Pace:
    """Over the last quarter, or over the last half if noise hides the quarter's trend."""
    pace = _pace_over(curve, len(curve.values) // 4)
    return pace if pace.is_clear else _pace_over(curve, len(curve.values) // 2)


def final_level(values: NDArray[np.float64]) -> float:
    return float(np.median(values[-(len(values) // 100 + 1) :]))


def levels(
    values: NDArray[Any], blocks: int = _BLOCKS, centre: Callable[[Any], Any] = np.median
) -> NDArray[np.float64]:
    """The centres of that many equal parts, bounded so that their differences cannot overflow."""
    parts = np.array_split(np.clip(values, -1e150, 1e150), min(blocks, len(values)))
    return np.array([centre(part) for part in parts])


def has_improved_since(curve: Curve, index: int) -> bool:
    """Whether the run ends clearly better than the level stretch that ends at `index`."""
    values = curve.sign * curve.values
    stretch = values[3 * index // 4 : index + 1]
    before = levels(stretch, 8)
    gain = np.median(before) - np.median(values[-(len(stretch) // 8 + 1) :])
    return bool(gain > max(_LEFT_PLATEAU * before.std(), _WORTHWHILE * _whole_gain(curve)))


def is_stranded_since(curve: Curve, step: float) -> bool:
    """Whether the run ends clearly worse than it was just before `step`, and is not improving."""
    return lost_level(curve, step) is not None and not is_improving(curve, pace_of(curve))


def lost_level(curve: Curve, step: float) -> float | None:
    """The level just before `step`, if the run ends clearly worse than that."""
    before = (curve.sign * curve.values)[curve.steps <= step]
    if not len(before):
        return None
    then, now = levels(before)[-1], levels(curve.sign * curve.values)[-1]
    return float(curve.sign * then) if now - then > _WORSE * abs(then) else None


def has_collapsed(curve: Curve) -> bool:
    """Whether it ends without much of what it had gained. These values need not be finite."""
    if not np.isfinite(curve.values[-1]):
        return True
    values = curve.sign * curve.finite().values
    return bool(values[-1] - values.min() >= _COLLAPSE * (values[0] - values.min()))


def has_learned(values: NDArray[np.float64]) -> bool:
    """Whether a loss ends lower than it began, by more than its noise."""
    blocks = levels(values[len(values) // 2 :], 8)
    opening = np.median(values[: len(values) // 100 + 1])
    level = np.median(blocks)
    noise = 1.48 * np.median(abs(blocks - level))  # A deviation that one bad stretch leaves alone.
    return bool(opening - level > max(_LEFT_PLATEAU * noise, _WORSE * abs(opening)))


def is_improving(curve: Curve, pace: Pace) -> bool:
    return pace.is_clear and curve.sign * pace.change < 0


def _pace_over(curve: Curve, count: int) -> Pace:
    """Theil and Sen's slope through the blocks, judged by Mann and Kendall's test."""
    start = max(len(curve.values) - max(count, _FEWEST), 0)
    # A reward is often 0 or 1, and its median then hides its trend.
    blocks = levels(curve.values[start:], centre=np.median if curve.mode == "min" else np.mean)
    centres = levels(np.linspace(0, 1, len(curve.values) - start))
    with needs_extra("logs"):
        from scipy import stats  # It is slow to import.
    change, is_steady = 0.0, False
    if np.ptp(blocks) > 0:
        change = float(stats.theilslopes(blocks, centres)[0])
        tau, chance = stats.kendalltau(centres, blocks)
        is_steady = chance < _CHANCE or np.isclose(abs(tau), 1)
    is_clear = bool(is_steady and abs(change) > _NEGLIGIBLE * _whole_gain(curve))
    span = curve.step(-1) - curve.step(start)
    return Pace(curve.step(start), change, change / span if span else 0.0, is_clear)


def _whole_gain(curve: Curve) -> float:
    blocks = levels(curve.sign * curve.values)
    return float(blocks[0] - blocks.min())
