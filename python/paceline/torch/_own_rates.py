"""The rates that a program gave an optimizer which was loaded before its scheduler was built."""

from collections.abc import Callable

from paceline._driver.group_rates import is_close
from paceline.torch._groups import Groups
from paceline.torch._optimizers import arguments_of, looks_loaded


def rates_before_load(
    groups: Groups, rate_if_lr_were: Callable[[float], float]
) -> list[float] | None:
    """None if the groups showed their own rates. A load leaves only the constructor's `lr`.

    That is taken if it was surely given, or if the plan would have come from it to the loaded rate.
    """
    rates: list[float] = []
    remaining = iter(groups.groups)
    for optimizer in groups.innermost():
        own = [next(remaining) for _ in optimizer.param_groups]
        top = max(own, key=lambda each: each.initial)
        if top.default is None or top.first_seen is None or is_close(top.initial, top.default):
            rates += [each.initial for each in own]
            continue
        are_alike = all(is_close(each.initial, top.initial) for each in own)
        was_given = top.default != arguments_of(optimizer).get("lr")
        if (are_alike and was_given) or is_close(rate_if_lr_were(top.default), top.first_seen):
            rates += [top.default * (g.initial / top.initial if top.initial else 1) for g in own]
        elif looks_loaded(optimizer) and "initial_lr" not in top.group:
            raise ValueError(
                "the optimizer was loaded before this scheduler was built, so the rates that it "
                "was given are lost, and the plan uses `lr`. Build the scheduler first, then load"
            )
        else:
            rates += [each.initial for each in own]
    return None if rates == [each.initial for each in groups.groups] else rates
