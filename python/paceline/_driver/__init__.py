"""Every decision that the adapters share, whatever the framework."""

from paceline._driver.driver import LOSS, ControlPath, Driver
from paceline._driver.host import Host
from paceline._driver.plans import Plan, Run, ScheduleLike, to_controller, to_schedule
from paceline._driver.reporting import doubt_unused_rate, logger

__all__ = [
    "LOSS",
    "ControlPath",
    "Driver",
    "Host",
    "Plan",
    "Run",
    "ScheduleLike",
    "doubt_unused_rate",
    "logger",
    "to_controller",
    "to_schedule",
]
