"""A loss that ends before its run does, and values that are not finite in other series."""

from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve, Floats, Unit
from paceline._support.text import escape_for_terminal
from paceline.logs._log import Log
from paceline.logs._names import decision_key, is_held_out, is_loss

_FEWEST_ZEROS = 2  # A single closing 0 may be chance.
# A loss may also be rounded to 0. Its drop to 0 is abrupt only if, for one of these pairs, it comes
# from above so many times the least difference between its values, and that share of its first.
_ABRUPT_LEVELS = ((10, 0.02), (100, 0.001))
_MISSING_GAPS = 2  # A loss is missing if the run goes on for this many times its longest gap.


class Ending(NamedTuple):
    """Where the loss of a dead run ended.

    Attributes:
        last_step: The step of its last value other than 0, or None if it has none.
        steps_go_on_to: The step that the run reached.
        is_zero: Whether the loss is 0 from then on. Otherwise it is missing.
    """

    last_step: float | None
    steps_go_on_to: float
    is_zero: bool


class NonFinite(NamedTuple):
    """The first value of a series that is NaN or infinite.

    Attributes:
        metric: The series' name.
        step: The step of that value.
        unit: What the step counts.
    """

    metric: str
    step: float
    unit: Unit


def find_ending(log: Log, loss: Curve) -> Ending | None:
    """Return None unless this is the training loss, and it drops to 0 for good or goes missing."""
    if loss.name != log.training_loss or len(loss.steps) < 2:
        return None
    return _ending_in_zeros(loss) or _ending_in_missing_values(log, loss)


def describe_ending(loss: Curve, ending: Ending) -> str:
    """Return a sentence or two on how the loss ended, without the final full stop."""
    name = escape_for_terminal(loss.name)
    if ending.last_step is None:
        return f"{name!r} is 0 from the start, so nothing is learned"
    run_end = f"{ending.steps_go_on_to:,.12g}"
    if ending.is_zero:
        cause = f"It is exactly 0 from there to {run_end}, which is how transformers logs a NaN"
    else:
        cause = f"The run goes on to {run_end} without it, as when a NaN is left out"
    return f"{name!r} ended at {loss.unit.removesuffix('s')} {ending.last_step:,.12g}. {cause}"


def find_nonfinite(log: Log, besides: str) -> list[NonFinite]:
    """Return the other series that have a NaN or an infinity, with the validation metrics first."""
    logged_names = log.names  # These leave out the sum of a loss in parts.
    findings = []
    for name in dict.fromkeys([*log.validation_metrics, *logged_names]):
        series = log._series[name]
        if name == besides or name not in logged_names or series.trouble or decision_key(name):
            continue
        nonfinite_steps = series.steps[~np.isfinite(series.values)]
        if len(nonfinite_steps) > 0:
            findings.append(NonFinite(name, nonfinite_steps[0].item(), series.unit))
    return findings


def _ending_in_zeros(loss: Curve) -> Ending | None:
    nonzero = np.flatnonzero(loss.values)
    if len(nonzero) == 0:
        return Ending(last_step=None, steps_go_on_to=loss.step(-1), is_zero=True)
    last_nonzero = int(nonzero[-1])
    closing_zeros = len(loss.values) - last_nonzero - 1
    values_before = loss.values[nonzero[0] : last_nonzero + 1]
    if closing_zeros >= _FEWEST_ZEROS and _is_abrupt_drop_to_zero(values_before):
        return Ending(loss.step(last_nonzero), steps_go_on_to=loss.step(-1), is_zero=True)
    return None


def _is_abrupt_drop_to_zero(values_before: Floats) -> bool:
    is_always_positive = (np.isfinite(values_before) & (values_before > 0)).all()
    if not is_always_positive:  # Then zeros are among its usual values.
        return False
    resolution = np.diff(np.unique(values_before)).min(initial=values_before.min())
    level = np.median(values_before[-3:])
    return any(
        level > resolutions * resolution and level > share * values_before[0]
        for resolutions, share in _ABRUPT_LEVELS
    )


def _ending_in_missing_values(log: Log, loss: Curve) -> Ending | None:
    """Return the ending if series that were logged beside the loss go on long after it."""
    if loss.unit == "positions" or not log._shares_steps:
        return None
    last_step = loss.step(-1)
    long_after = max(last_step, log._left_out_to) + _MISSING_GAPS * np.diff(loss.steps).max()
    later_ends = []
    for name, series in log._series.items():
        if series.unit != loss.unit or is_held_out(name):
            continue
        if len(series.steps) == 0 or series.steps[-1] <= long_after:
            continue
        if is_loss(name):  # Another loss has taken over, as in a later stage.
            return None
        if last_step in series.steps:
            later_ends.append(series.steps[-1].item())
    if not later_ends:
        return None
    return Ending(last_step, steps_go_on_to=max(later_ends), is_zero=False)
