"""Every decision that the adapters share, whatever the framework."""

from paceline._driver.adapter import Adapter, EpochAdapter, LoopAdapter
from paceline._driver.driver import LOSS, ControlPath, Driver
from paceline._driver.host import Host
from paceline._driver.plans import Plan, Run, ScheduleLike, to_controller, to_schedule
from paceline._driver.reporting import doubt_other_peak, doubt_unused_rate, logger, warn

__all__ = [
    "LOSS",
    "Adapter",
    "ControlPath",
    "Driver",
    "EpochAdapter",
    "Host",
    "LoopAdapter",
    "Plan",
    "Run",
    "ScheduleLike",
    "doubt_other_peak",
    "doubt_unused_rate",
    "logger",
    "to_controller",
    "to_schedule",
    "warn",
]
