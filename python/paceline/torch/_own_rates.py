"""The rates that a program gave an optimizer which was loaded before its scheduler was built."""

from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from paceline._driver.own_rate import is_same_rate
from paceline.torch._groups import Groups
from paceline.torch._optimizers import constructor_defaults, looks_loaded
from paceline.torch._record import TorchGroup, record_of


def rates_before_load(
    groups: Groups, rate_if_lr_were: Callable[[float], float]
) -> list[float] | None:
    """None if the groups showed their own rates.

    `rate_if_lr_were(lr)` is the plan's rate at the step that the run is at, given that `lr`.
    """
    rates = []
    for optimizer in groups.innermost_optimizers():
        rates += _rates_of(optimizer, record_of(optimizer).groups, rate_if_lr_were)
    return None if rates == [group.initial for group in groups.groups] else rates


def _rates_of(
    optimizer: Optimizer, groups: Sequence[TorchGroup], rate_if_lr_were: Callable[[float], float]
) -> list[float]:
    """A load overwrites each group's rate, but not `optimizer.defaults["lr"]`.

    That default counts as the fastest group's own rate in two cases. Either all groups share one
    rate, and the default is not the class's, so the program gave it. Or the plan, started from the
    default, gives the loaded rate at this step.
    """
    shown = [group.initial for group in groups]
    fastest = max(groups, key=lambda group: group.initial)
    default = fastest.default
    if default is None or fastest.first_seen is None or is_same_rate(fastest.initial, default):
        return shown
    are_alike = all(is_same_rate(rate, fastest.initial) for rate in shown)
    was_given = default != constructor_defaults(optimizer).get("lr")
    if (are_alike and was_given) or is_same_rate(rate_if_lr_were(default), fastest.first_seen):
        return [default * (rate / fastest.initial if fastest.initial else 1) for rate in shown]
    if looks_loaded(optimizer) and "initial_lr" not in fastest.group:
        raise ValueError(
            "the optimizer was loaded before this scheduler was built, so the rates that it "
            "was given are lost, and the plan uses `lr`. Build the scheduler first, then load"
        )
    return shown
