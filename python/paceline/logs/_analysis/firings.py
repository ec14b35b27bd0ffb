"""Where the core's untuned detectors fire on a logged curve, as they would have in a rule."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._core import Divergence, Plateau, Spike
from paceline.logs._analysis import progress
from paceline.logs._analysis.curves import Curve

_EXPLOSION = 10  # Times the highest of the opening values.


class Episode(NamedTuple):
    """A divergence, in logged steps."""

    onset: float
    found_at: float | None  # None if the log ends before a rule would have been sure.
    recovered: bool


def plateaus_in(curve: Curve, rates: NDArray[np.float64] | None) -> list[int]:
    """The indices at which `Plateau` fires."""
    return _firings(Plateau(mode=curve.mode), curve, rates)


def spikes_in(curve: Curve, rates: NDArray[np.float64] | None) -> list[float]:
    """The steps at which `Spike` fires."""
    return [curve.step(i) for i in _firings(Spike(mode=curve.mode), curve, rates)]


def divergences_in(curve: Curve, rates: NDArray[np.float64] | None) -> list[Episode]:
    """Only the last can be one that the run has not recovered from."""
    whole, stepwise = Divergence(mode=curve.mode), Divergence(mode=curve.mode)
    episodes = []
    # A detector keeps only its latest onset, so a second one is stopped at each firing.
    for begin, end in pairwise([0, *(i + 1 for i in _firings(whole, curve, rates))]):
        stepwise.scan(curve.values[begin:end], None if rates is None else rates[begin:end])
        assert stepwise.onset is not None
        episodes.append(Episode(curve.step(stepwise.onset), curve.step(end - 1), True))
    if whole.in_episode:
        episodes[-1] = episodes[-1]._replace(recovered=False)
    elif (crash := _crash(curve)) is not None:
        episodes.append(Episode(curve.step(crash), None, False))
    elif episodes and progress.is_stranded_since(curve.finite(), episodes[-1].onset):
        # The detector takes a partial recovery for the new level, so that it can fire again.
        episodes[-1] = episodes[-1]._replace(recovered=False)
    return episodes


def _firings(
    detector: Plateau | Spike | Divergence, curve: Curve, rates: NDArray[np.float64] | None
) -> list[int]:
    return np.flatnonzero(detector.scan(curve.values, rates)).tolist()


def _crash(curve: Curve) -> int | None:
    """Where a blow-up began that ends the log. Many trainers quit at the first NaN."""
    finite = curve.finite().values
    opening = finite[: len(finite) // 10 + 1]
    is_loss = curve.mode == "min" and len(opening) > 0 and opening.min() > 0
    ceiling = opening.max() if is_loss else np.inf
    sound = np.isfinite(curve.values) & (curve.values <= ceiling)
    if np.isfinite(curve.values[-1]) and curve.values[-1] / _EXPLOSION <= ceiling:
        return None
    return int(np.flatnonzero(sound).max(initial=-1)) + 1
