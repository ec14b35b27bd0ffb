"""Every decision that the adapters share, whatever the framework."""

from paceline._driver.adapter import Adapter, EpochAdapter, LoopAdapter
from paceline._driver.diagnostics import logger, warn
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.plans import (
    LOSS,
    Plan,
    Rules,
    RunInfo,
    ScheduleLike,
    to_controller,
    to_schedule,
)
from paceline._driver.resume import HostState

__all__ = [
    "LOSS",
    "Adapter",
    "ControlPath",
    "Driver",
    "EpochAdapter",
    "Host",
    "HostState",
    "LoopAdapter",
    "OnEvent",
    "Options",
    "Plan",
    "Rules",
    "RunInfo",
    "ScheduleLike",
    "logger",
    "to_controller",
    "to_schedule",
    "warn",
]
