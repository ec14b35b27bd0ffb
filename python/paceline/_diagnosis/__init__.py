"""Whether a run has diverged, has overfitted, or has had a setback.

The report and the forecast both ask `diagnose`, so they cannot disagree about a curve. This package
needs NumPy and the compiled core, and no extra. `import paceline` does not load it.
"""

from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve, Floats, latest_indices
from paceline._diagnosis.divergence import Episode, find_divergences
from paceline._diagnosis.rises import Rise, find_rise_in_bins, find_rise_in_evaluations
from paceline._diagnosis.trend import has_improved_since


class Diagnosis(NamedTuple):
    """What has gone wrong with a curve, if anything. Steps are those of the curve.

    Attributes:
        divergences: Every divergence, in order. The run has recovered from all but the last, and
            perhaps from that too.
        setback: Set if the curve ends clearly worse than its best, but has not diverged.
        held_out_rise: Set if the latest evaluations are all clearly worse than the best one.
        overfitted: Whether there is a `held_out_rise`, though the curve has gone on improving
            since the best evaluation. A curve that has diverged is never said to have overfitted.
    """

    divergences: list[Episode]
    setback: Rise | None = None
    held_out_rise: Rise | None = None
    overfitted: bool = False

    @property
    def lasting_divergence(self) -> Episode | None:
        """The divergence that the run has not recovered from. The run has diverged if it is set."""
        if self.divergences and not self.divergences[-1].recovered:
            return self.divergences[-1]
        return None


def diagnose(curve: Curve, rates: Floats | None, held_out: Curve | None = None) -> Diagnosis:
    """Find out whether a curve has diverged, has had a setback, or has overfitted.

    Args:
        curve: The series to judge, such as the training loss. It may hold NaN and infinities.
        rates: The learning rate at each value of `curve`, as a share of its peak, or None if the
            rate is unknown. With it, a loss that rises because the rate did is not counted.
        held_out: The finite values of a validation metric, placed on the steps of `curve`.
    """
    if len(curve.values) == 0:
        return Diagnosis(divergences=[])
    # An unknown rate counts as constant.
    known_rates = np.broadcast_to(1.0, len(curve.values)) if rates is None else rates

    held_out_rise = None
    if held_out is not None:
        held_out_rates = known_rates[latest_indices(curve.steps, held_out.steps)]
        held_out_rise = find_rise_in_evaluations(held_out, held_out_rates)

    diagnosis = Diagnosis(find_divergences(curve, rates), held_out_rise=held_out_rise)
    if diagnosis.lasting_divergence is not None:
        return diagnosis

    overfitted = False
    if held_out is not None and held_out_rise is not None:
        overfitted = has_improved_since(curve.finite(), held_out.step(held_out.best_index()))
    return diagnosis._replace(setback=find_rise_in_bins(curve, known_rates), overfitted=overfitted)
