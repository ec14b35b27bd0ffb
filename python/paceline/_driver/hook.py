"""What a feature of a run is, and what it is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline._core import Controller, ControllerHandle, Stepper
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import RunInfo
from paceline._driver.state import State

DEFAULT_PERIOD = 32


class Restoration(NamedTuple):
    """A rollback that the host has served."""

    ticks: int  # When, in updates made or skipped.
    onset: int  # The update at which the trouble began.
    back_to: int  # The updates that the restored weights had made.


@dataclass
class Context:
    """What the hooks of one run share."""

    controller: Controller
    handle: ControllerHandle
    stepper: Stepper
    host: Host
    run: RunInfo
    options: Options
    is_load: bool  # Whether the program has loaded a state, and no new run has started.
    manual_changes: Sequence[Any]  # What the program had applied to the controller by hand.
    was_replaced: bool = False  # Whether a load or a reset has since undone those.
    period: int = 0  # How many losses come to the host at a time, or 0 if each is read at once.
    finished_at: int | None = None  # The count of updates at which the run last ended.
    restoration: Restoration | None = None  # The latest.


class Hook:
    """The driver calls every hook's `step` when any one is due, or the controller has news.

    So `step` may come early, and twice for one update. Ranks do not all wake at the same updates:
    only `due` may decide on a collective.
    """

    name = ""  # Its key among the saved states, if it has a state.
    due: float = math.inf  # The count of updates, made or skipped, at which it is next due.
    due_time = math.inf  # Or the `time.monotonic()`.

    def __init__(self, context: Context, saved: State) -> None:
        """`saved` has the hooks' states by name. This checks its own, and changes nothing."""
        self._context, self._controller, self._handle = context, context.controller, context.handle
        self._host = context.host

    @classmethod
    def applies_to(cls, context: Context) -> bool:
        return True

    def start(self) -> None:
        """The controller is where the run starts. The weights may yet be loaded."""

    def begin(self) -> None:
        """Nothing more will be loaded, and the first update is next. Every rank is here."""

    def step(self) -> None:
        """Do what is due, and set when it is next due."""

    def replaced(self) -> None:
        """The program has loaded or reset the controller itself, so its counts have jumped."""

    def evaluated(self) -> None:
        """The trainer has just evaluated the model, on every rank."""

    def finish(self) -> None:
        """The run ends here, on every rank, unless the trainer goes on after all."""

    def state(self) -> Any:
        """Plain builtins with no dict among them. It makes no collective."""
