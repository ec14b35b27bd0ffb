"""The arguments that all adapters take beside the plan."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from paceline._core import Event
from paceline._driver.plans import Rules
from paceline._support.arguments import checked_choice, checked_whole
from paceline._support.reporting import warn
from paceline.control_file import ControlFile
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots

ControlPath: TypeAlias = ControlFile | str | os.PathLike[str] | None
OnEvent: TypeAlias = Callable[[Event], object] | None

MAX_PERIOD = 1_000_000  # The most losses that may come to the host at a time.
_HAD_ON_EVENT = "had_on_event"  # A key of a pickle.


@dataclasses.dataclass
class Options:
    """`paceline.torch.Scheduler` documents them. `unit` is what the plan's step counts."""

    rules: Rules = None
    unit: str = "step"
    sync_every: int | None = None
    control_file: ControlPath = None
    deadline: Deadline | None = None
    rewarm: int | None = None
    snapshots: Snapshots | None = None
    on_event: OnEvent = None
    skip_non_finite: bool | None = None

    def __post_init__(self) -> None:
        if self.control_file is not None and not isinstance(self.control_file, ControlFile):
            self.control_file = ControlFile(self.control_file)
        _check_kind("deadline", self.deadline, Deadline)
        _check_kind("snapshots", self.snapshots, Snapshots)
        _check_kind("skip_non_finite", self.skip_non_finite, bool)
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError(f"on_event must be a function, got {type(self.on_event).__name__}")
        checked_choice("unit", self.unit, "step", "epoch")
        if self.sync_every is not None:
            self.sync_every = checked_whole("sync_every", self.sync_every, 1, MAX_PERIOD)
        if self.rewarm is not None:
            self.rewarm = checked_whole("rewarm", self.rewarm, 1)

    @property
    def snapshot_settings(self) -> Snapshots:
        return self.snapshots or Snapshots()

    def to_pickle(self) -> dict[str, object]:
        """A stored pickle leaves out `on_event`, so that it loads without the program's code.

        One that starts a process, as under Lightning's `ddp_spawn`, keeps it.
        """
        from multiprocessing.context import get_spawning_popen  # It would slow `import paceline`.

        options = dict(vars(self))
        on_event = options.pop("on_event")
        if on_event is None:
            return options
        if get_spawning_popen() is None:
            return options | {_HAD_ON_EVENT: True}
        _check_is_importable(on_event)
        return options | {"on_event": on_event}


def unpickled_options(pickled: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments in what `Options.to_pickle` gave, and warn if one was left out."""
    options = dict(pickled)
    if options.pop(_HAD_ON_EVENT, False):
        warn(
            "This scheduler was copied or pickled, which leaves out its on_event. Build it in the "
            "process that trains, and load its state_dict() there"
        )
    return options


def _check_is_importable(on_event: object) -> None:
    """pickle's own error would name neither the argument nor the cure."""
    if "<" in getattr(on_event, "__qualname__", "") and not inspect.ismethod(on_event):
        raise TypeError(
            "on_event must go to a new process, which a lambda or a nested function cannot. Define "
            "it at the top level of a module"
        )


def _check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")
