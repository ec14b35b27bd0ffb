"""What to do about a run that has diverged or is dead: where to resume, and what would guard it.

The last sound step is the one before a NaN, or else the last at which the loss was within 3% of its
best, or within its noise.
"""

import numpy as np

from paceline._diagnosis.bins import estimate_noise
from paceline._diagnosis.curve import Curve
from paceline._diagnosis.divergence import Episode
from paceline._diagnosis.trend import CLEAR_CHANGE, block_medians
from paceline.logs._analysis.endings import Ending
from paceline.logs._log import Log

_BLOCK_COUNT = 50
# The best of many blocks is partly luck, so a sound one may be this many deviations above it.
_NOISE_DEVIATIONS = 5


def find_last_sound_step(
    curve: Curve, divergence: Episode | None, ending: Ending | None
) -> float | None:
    """Return the last step before the trouble, or None if the run has none or began with it."""
    if divergence is None:
        return None if ending is None else ending.last_step
    is_earlier = (curve.steps < divergence.onset) & np.isfinite(curve.values)
    earlier = curve._replace(steps=curve.steps[is_earlier], values=curve.values[is_earlier])
    if len(earlier.values) == 0:
        return None
    later_values = curve.values[np.searchsorted(curve.steps, divergence.onset) :]
    if not np.isfinite(later_values[:1]).any():
        return earlier.step(-1)
    return earlier.step(_last_index_near_best(earlier))


def _last_index_near_best(curve: Curve) -> int:
    """A loss may creep up for long before it is clear that it has left its level."""
    levels = block_medians(curve.sign * curve.values, _BLOCK_COUNT)
    if len(levels) < 3:
        return -1
    noise = estimate_noise(levels, np.ones(len(levels)))[0]
    ceiling = levels.min() + max(CLEAR_CHANGE * abs(levels.min()), _NOISE_DEVIATIONS * noise)
    last_block = np.flatnonzero(levels <= ceiling)[-1]
    blocks = np.array_split(np.arange(len(curve.values)), len(levels))
    return int(blocks[last_block][-1])


def guard_for(log: Log, curve: Curve) -> str:
    """Return the text of the rule that rolls back when this curve diverges."""
    if curve.name == log.training_loss:
        return "Rule(Divergence(), Rollback())"
    detector = "Divergence()" if curve.mode == "min" else "Divergence(mode='max')"
    return f"Rule({detector}, Rollback(), metric={curve.name!a})"
