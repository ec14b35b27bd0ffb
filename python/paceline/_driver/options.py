"""The arguments that all adapters take beside the plan."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from paceline._core import Event
from paceline._driver.plans import Rules
from paceline._support.arguments import checked_choice, checked_whole
from paceline.control_file import ControlFile
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots

ControlPath: TypeAlias = ControlFile | str | os.PathLike[str] | None
OnEvent: TypeAlias = Callable[[Event], object] | None

MAX_PERIOD = 1_000_000


@dataclasses.dataclass
class Options:
    rules: Rules = None
    unit: str = "step"
    sync_every: int | None = None
    control_file: ControlPath = None
    deadline: Deadline | None = None
    rewarm: int | None = None
    snapshots: Snapshots | None = None
    on_event: OnEvent = None

    def __post_init__(self) -> None:
        if self.control_file is not None and not isinstance(self.control_file, ControlFile):
            self.control_file = ControlFile(self.control_file)
        for name, kind in ("deadline", Deadline), ("snapshots", Snapshots):
            if not isinstance(given := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__}, got {type(given).__name__}")
        if not (self.on_event is None or callable(self.on_event)):
            raise TypeError(f"on_event must be a function, got {type(self.on_event).__name__}")
        checked_choice("unit", self.unit, "step", "epoch")
        if self.sync_every is not None:
            self.sync_every = checked_whole("sync_every", self.sync_every, 1, MAX_PERIOD)
        if self.rewarm is not None:
            self.rewarm = checked_whole("rewarm", self.rewarm, 1)

    def to_pickle(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "on_event"}
