"""When an update may go straight from its loss to the groups' rates, by `take_short_way`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paceline._core import Reins
from paceline._driver.driver import Driver


class ShortWay(NamedTuple):
    """cpp/bindings/short_way.cpp reads these by position."""

    reins: Reins
    watches_loss: bool
    slots: tuple[Any, ...]  # One for each loss of a period, or none if losses are read at once.
    slots_are_on_cpu: bool
    optimizers: list[Any]
    records: list[Any] | None  # As `write_rates` takes them.
    tensor_type: type
    is_grad_enabled: Callable[[], bool]
    set_grad_enabled: Callable[[bool], None]


def short_way(driver: Driver, *from_optimizers_on: Any) -> ShortWay | None:
    """None if the driver has to see the next updates."""
    late = driver.late
    if not (driver.has_clear_lane and (driver.reads_at_once if late is None else late.period > 1)):
        return None
    carrier: Any = late and late.carrier
    slots, are_on_cpu = (carrier.views, carrier.is_cpu) if late else ((), True)
    return ShortWay(driver.lane, driver.watches_loss, slots, are_on_cpu, *from_optimizers_on)
