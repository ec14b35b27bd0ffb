"""Where `Plateau` and `Spike` fire on a logged curve, as they would have in a rule."""

import numpy as np

from paceline._core import Plateau, Spike
from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.divergence import Episode  # noqa: F401  Old pickles look for it here.


def find_plateaus(curve: Curve, rates: Floats | None) -> list[int]:
    """Return the indices at which `Plateau` fires."""
    fires = Plateau(mode=curve.mode).scan(curve.values, rates)
    return np.flatnonzero(fires).tolist()


def find_spikes(curve: Curve, rates: Floats | None) -> list[float]:
    """Return the steps at which `Spike` fires, up to the last finite value.

    What follows that value is the end of the run, and no spike.
    """
    fires = Spike(mode=curve.mode).scan(curve.values, rates)
    last_finite_step = curve.finite().steps.max(initial=-1)
    steps = [curve.step(index) for index in np.flatnonzero(fires).tolist()]
    return [step for step in steps if step <= last_finite_step]
