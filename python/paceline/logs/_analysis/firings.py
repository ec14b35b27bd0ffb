"""Where the core's untuned detectors fire on a logged curve, as they would have in a rule."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._core import Controller, Divergence, Plateau, Reins, Rule, Spike, step
from paceline.logs._analysis import progress
from paceline.logs._analysis.curves import Curve

_RESOLUTION = 2**40
_EXPLOSION = 10  # Times the highest of the opening values.


class Episode(NamedTuple):
    """A divergence, in logged steps."""

    onset: float
    found_at: float | None  # None if the log ends before a rule would have been sure.
    recovered: bool


class _Watch(NamedTuple):
    fired: list[int]
    onsets: list[int]
    detector: object  # As the last value left it.


def plateaus_in(curve: Curve, rates: NDArray[np.float64] | None) -> list[int]:
    """The indices at which `Plateau` fires."""
    return _watch(Plateau(mode=curve.mode), curve, rates).fired


def spikes_in(curve: Curve, rates: NDArray[np.float64] | None) -> list[float]:
    """The steps at which `Spike` fires."""
    return [curve.step(i) for i in _watch(Spike(mode=curve.mode), curve, rates).fired]


def divergences_in(curve: Curve, rates: NDArray[np.float64] | None) -> list[Episode]:
    """Only the last can be one that the run has not recovered from."""
    fired, onsets, detector = _watch(Divergence(mode=curve.mode), curve, rates)
    assert isinstance(detector, Divergence)
    episodes = [
        Episode(curve.step(onset), curve.step(found), True)
        for onset, found in zip(onsets, fired, strict=True)
    ]
    if episodes and detector.state_dict()["worst"] is not None:
        episodes[-1] = episodes[-1]._replace(recovered=False)
    elif (crash := _crash(curve)) is not None:
        episodes.append(Episode(curve.step(crash), None, False))
    elif episodes and progress.is_stranded_since(curve.finite(), episodes[-1].onset):
        # The detector takes a partial recovery for the new level, so that it can fire again.
        episodes[-1] = episodes[-1]._replace(recovered=False)
    return episodes


def _watch(
    detector: Plateau | Spike | Divergence, curve: Curve, rates: NDArray[np.float64] | None
) -> _Watch:
    # A rule allows for rises of the rate. This schedule is its own step, so seeking sets any rate.
    controller = Controller(step / _RESOLUTION, Rule(detector))
    reins = Reins(controller)
    shares = np.ones(len(curve.values)) if rates is None else rates
    places = (shares * _RESOLUTION).astype(np.int64).tolist()
    fired, onsets = [], []
    for i, (place, value) in enumerate(zip(places, curve.values.tolist(), strict=True)):
        reins.seek(place)
        reins.step(value, 0)
        if not reins.has_news:
            continue
        reins.take_notices()  # They are advice on a plan, and there is none.
        if any(event.kind == "plateau" for event in reins.take_events()):
            fired.append(i)
            onsets.append(getattr(controller.rules[0].detector, "onset", i))
    return _Watch(fired, onsets, controller.rules[0].detector)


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
