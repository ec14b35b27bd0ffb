"""A loss that ends before its run does, and values that are not finite in other series."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.text import escape_for_terminal
from paceline.logs._analysis.curves import Curve
from paceline.logs._log import Log, Unit
from paceline.logs._names import decision_key, is_held_out, is_loss

_ABRUPT = 10  # Times the least difference between its values. A loss may also be rounded to 0.
_NEGLIGIBLE = 1e-3  # Of its first value.


class Ending(NamedTuple):
    last_step: float | None  # Of its last value other than 0, if it has one.
    steps_go_on_to: float
    is_zero: bool  # Whether it is 0 from then on, or else missing.


class NonFinite(NamedTuple):
    metric: str
    step: float  # Of its first value that is NaN or infinite.
    unit: Unit


def ending_of(log: Log, loss: Curve) -> Ending | None:
    """None unless it is the training loss, and falls silent or drops to 0 for good."""
    if loss.name != log.training_loss or len(loss.steps) < 2:
        return None
    alive = np.flatnonzero(loss.values)
    if not len(alive):
        return Ending(None, loss.step(-1), True)
    if len(loss.values) - 2 > alive[-1] and _stops_abruptly(loss.values[alive[0] : alive[-1] + 1]):
        return Ending(loss.step(int(alive[-1])), loss.step(-1), True)
    gap = np.diff(loss.steps).max()
    onward = {
        name: each.steps
        for name, each in log._series.items()
        if each.unit == loss.unit != "positions" and not is_held_out(name)
        if len(each.steps) and each.steps[-1] > loss.step(-1) + 2 * gap
    }
    # Only what was logged beside the loss counts. Another loss may take over, as in a later stage.
    ends = [steps[-1].item() for steps in onward.values() if loss.step(-1) in steps]
    if ends and log._shares_steps and not any(map(is_loss, onward)):
        return Ending(loss.step(-1), max(ends), False)
    return None


def described(loss: Curve, ending: Ending) -> str:
    if ending.last_step is None:
        return f"{escape_for_terminal(loss.name)!r} is 0 from the start, so nothing is learned"
    cause = (
        "It is exactly 0 from there to {}, which is how transformers logs a NaN"
        if ending.is_zero
        else "The run goes on to {} without it, as when a NaN is left out"
    )
    where = f"{loss.unit[:-1]} {ending.last_step:,.12g}"
    return f"{escape_for_terminal(loss.name)!r} ended at {where}. " + cause.format(
        f"{ending.steps_go_on_to:,.12g}"
    )


def nonfinite_in(log: Log, besides: str) -> list[NonFinite]:
    """With the validation metrics first."""
    found = []
    for name in dict.fromkeys([*log.validation_metrics, *log.names]):
        steps, values, _, unit, trouble = log._series[name]
        is_shown = name != besides and name in log.names and not (trouble or decision_key(name))
        if len(broken := steps[~np.isfinite(values)]) and is_shown:
            found.append(NonFinite(name, broken[0].item(), unit))
    return found


def _stops_abruptly(values: NDArray[np.float64]) -> bool:
    if not (np.isfinite(values) & (values > 0)).all():  # Then zeros are among its usual values.
        return False
    resolution = np.diff(np.unique(values)).min(initial=values.min())
    return bool(np.median(values[-3:]) > max(_ABRUPT * resolution, _NEGLIGIBLE * values[0]))
