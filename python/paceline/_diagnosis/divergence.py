"""Where a curve diverged, and whether it came back."""

from typing import NamedTuple

import numpy as np

from paceline._core import Divergence
from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.trend import is_improving, latest_pace, lost_level

# A loss has exploded if it ends at this many times the highest of its opening values.
_EXPLOSION_FACTOR = 10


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
    the detector.
    """
    episodes, is_ongoing = _run_detector(curve, rates)
    if not is_ongoing:
        onset = _onset_of_final_blow_up(curve)
        if onset is not None:
            return [*episodes, Episode(curve.step(onset), found_at=None, recovered=False)]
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
        onset = curve.step(stopping_detector.onset)
        episodes.append(Episode(onset, found_at=curve.step(firing), recovered=True))
        start = firing + 1
    return episodes, detector.in_episode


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


def _has_stayed_worse(curve: Curve, step: float) -> bool:
    """Whether the curve ends clearly worse than it was just before `step`, and is not improving."""
    return lost_level(curve, step) is not None and not is_improving(curve, latest_pace(curve))
