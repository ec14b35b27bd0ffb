"""Where a curve diverged, and whether it came back.

It has diverged if `Divergence` fired and it has not come back. One that settles over 3% worse than
before, and is no longer improving, has not come back. A rise in a warm-up does not count while the
loss is falling again and is below its first value. A curve that ends on a non-finite value, or at
ten times its opening, has diverged too, since many trainers quit at once.

An abrupt divergence is dated by its first bad value, and a slow one by the detector's onset.
"""

from typing import NamedTuple

import numpy as np

from paceline._core import Divergence
from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.running_means import (
    is_running_mean,
    opening_length,
    stands_out,
)
from paceline._diagnosis.trend import is_improving, latest_pace, lost_level

# A loss has exploded if it ends at this many times the highest of its opening values.
_EXPLOSION_FACTOR = 10
_EARLIER_VALUES = 20  # The level before an onset is that of this many values.
_CHANCE_VALUES = 10  # Noise seldom puts more values in a row above their median.


class Episode(NamedTuple):
    """A divergence, in logged steps.

    Attributes:
        onset: The step at which it began.
        found_at: The step at which `Divergence` fires, or None if the log ends before a rule would
            have been sure.
        recovered: Whether the run came back from it.
    """

    onset: float
    found_at: float | None
    recovered: bool


def find_divergences(curve: Curve, rates: Floats | None) -> list[Episode]:
    """Return every divergence. Only the last can be one that the run has not recovered from.

    They are those that `Divergence` finds in a rule, and a blow-up that ends the log too soon for
    the detector. Those of a running mean must also stand out from its wandering.
    """
    if not is_running_mean(curve):
        return _find_divergences(curve, rates)
    start = opening_length(curve)
    if not np.isfinite(curve.values[:start]).all():
        start = 0
    settled = curve._replace(steps=curve.steps[start:], values=curve.values[start:])
    episodes = _find_divergences(settled, None if rates is None else rates[start:])
    ends = [*(episode.onset for episode in episodes[1:]), curve.step(-1)]
    pairs = zip(episodes, ends, strict=False)
    clear = [episode for episode, end in pairs if stands_out(curve, episode.onset, end)]
    # A slight rise that lasts may follow a clear one, from which the run never came back.
    if clear and not episodes[-1].recovered and stands_out(curve, clear[-1].onset, curve.step(-1)):
        clear[-1] = clear[-1]._replace(recovered=False)
    return clear


def _find_divergences(curve: Curve, rates: Floats | None) -> list[Episode]:
    episodes, is_ongoing = _run_detector(curve, rates)
    if not is_ongoing:
        onset = _onset_of_final_blow_up(curve)
        if onset is not None:
            return [*episodes, Episode(curve.step(onset), found_at=None, recovered=False)]
    if is_ongoing and _is_coming_back_in_warmup(curve, rates):
        return episodes
    # The detector takes a partial recovery for the new level, so that it can fire again. So the
    # end of its episode does not show that the run came back.
    if is_ongoing or (episodes and _has_stayed_worse(curve.finite(), episodes[-1].onset)):
        episodes[-1] = episodes[-1]._replace(recovered=False)
    return episodes


def _run_detector(curve: Curve, rates: Floats | None) -> tuple[list[Episode], bool]:
    """Return the detector's episodes, all marked as recovered, and whether the last one goes on."""
    detector = Divergence(mode=curve.mode)
    firings = np.flatnonzero(detector.scan(curve.values, rates)).tolist()

    # A detector keeps only its latest onset, so a second one is stopped at each firing.
    stopping_detector = Divergence(mode=curve.mode)
    episodes = []
    start = 0
    for firing in firings:
        part = slice(start, firing + 1)
        stopping_detector.scan(curve.values[part], None if rates is None else rates[part])
        assert stopping_detector.onset is not None
        onset = curve.step(_first_bad_index(curve, stopping_detector.onset, firing))
        episodes.append(Episode(onset, found_at=curve.step(firing), recovered=True))
        start = firing + 1
    return episodes, detector.in_episode


def _first_bad_index(curve: Curve, onset: int, firing: int) -> int:
    """A detector's onset errs early, so that a rollback is safe. Return where the trouble shows."""
    values = curve.sign * curve.values[: firing + 1]
    earlier = values[max(onset + 1 - _EARLIER_VALUES, 0) : onset + 1]
    earlier = earlier[np.isfinite(earlier)]
    if len(earlier) == 0:
        return onset
    level = np.median(earlier)
    is_at_level = np.isfinite(values[onset:]) & (values[onset:] <= level)
    start = onset + int(np.flatnonzero(is_at_level).max(initial=-1)) + 1
    # Broken data can make the loss plunge first, and the harm is done then.
    has_plunged = start > onset and np.median(values[onset:start]) < level - abs(level) / 2
    if has_plunged or start > firing:
        return onset
    # The stretch that stays above the level may begin with a few values that noise put there.
    noise_ceiling = 2 * earlier.max() - level
    for index in range(start, min(start + _CHANCE_VALUES, firing + 1)):
        if not np.isfinite(values[index]):
            return index
        if values[index] > noise_ceiling:
            is_abrupt = 2 * (values[index - 1] - level) < values[index] - level
            return index if is_abrupt else onset
    return onset  # A slow drift has no first bad value, and the early onset is the better guess.


def _onset_of_final_blow_up(curve: Curve) -> int | None:
    """Return the index at which a blow-up began that ends the log, or None if there is none.

    Many trainers quit at the first NaN, which is too soon for the detector.
    """
    finite_values = curve.finite().values
    opening = finite_values[: len(finite_values) // 10 + 1]
    is_positive_loss = curve.mode == "min" and len(opening) > 0 and opening.min() > 0
    ceiling = opening.max() if is_positive_loss else np.inf

    last_value = curve.values[-1]
    if np.isfinite(last_value) and last_value / _EXPLOSION_FACTOR <= ceiling:
        return None
    is_healthy = np.isfinite(curve.values) & (curve.values <= ceiling)
    last_healthy_index = int(np.flatnonzero(is_healthy).max(initial=-1))
    return last_healthy_index + 1


def _is_coming_back_in_warmup(curve: Curve, rates: Floats | None) -> bool:
    """Other settings may warm up with the rate, and raise a healthy loss for a while."""
    if rates is None or rates[-1] <= rates[len(rates) // 2] or np.any(np.diff(rates) < 0):
        return False
    is_better_than_at_first = curve.sign * curve.values[-1] < curve.sign * curve.values[0]
    finite = curve.finite()
    return bool(is_better_than_at_first) and is_improving(finite, latest_pace(finite))


def _has_stayed_worse(curve: Curve, step: float) -> bool:
    """Whether the curve ends clearly worse than it was just before `step`, and is not improving."""
    return lost_level(curve, step) is not None and not is_improving(curve, latest_pace(curve))
