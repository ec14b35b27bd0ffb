"""The best value of a validation metric.

The metric is the validation loss, or else the first validation metric, which a loss in parts
prefers. Three or more values on each step are taken for batches, and give their mean.
"""

from typing import NamedTuple

from paceline._diagnosis.curve import Curve, Unit
from paceline.logs._analysis.curves import read_curve
from paceline.logs._log import Log


class Best(NamedTuple):
    """The best evaluation of a run.

    Attributes:
        metric: The validation metric's name.
        step: The step of its best value.
        value: Its best value.
        unit: What that step counts. It may be an epoch while the loss counts steps.
        last: Its latest value, which need not be finite.
    """

    metric: str
    step: float
    value: float
    unit: Unit
    last: float


def find_best(log: Log, held_out: Curve) -> Best:
    """Return the best evaluation, given the finite values of a validation metric."""
    index = held_out.best_index()
    all_values = read_curve(log, held_out.name).values
    return Best(
        metric=held_out.name,
        step=held_out.step(index),
        value=held_out.values[index].item(),
        unit=held_out.unit,
        last=all_values[-1].item(),
    )
