"""What a feature of a run is, and what it is given."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from paceline._core import Controller, ControllerHandle, Stepper
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import RunInfo
from paceline._driver.stored import State


class Origin(enum.Enum):
    """Why a session was made."""

    RUN = enum.auto()  # A trainer has started or resumed, or a loop's scheduler has been built.
    LOAD = enum.auto()  # The program has loaded a state into a running scheduler.
    BRANCH = enum.auto()


class Restoration(NamedTuple):
    """A rollback that has been carried out."""

    ticks: int  # When it was.
    back_to: int  # The updates that the restored weights had made.


@dataclass
class Context:
    """What the hooks of one session share. Only the last two fields change."""

    controller: Controller
    handle: ControllerHandle  # The controller's private members.
    stepper: Stepper
    host: Host
    run: RunInfo
    options: Options
    origin: Origin
    drops_updates: bool  # Whether the host drops each update whose gradient is not finite.
    # How many losses come to the host at a time, or 0 if each is read at once.
    loss_period: int = 0
    latest_restoration: Restoration | None = None

    @property
    def counts_updates(self) -> bool:
        """Whether a tick is an update. If not, it is an epoch. See hooks/epochs.py."""
        return self.options.unit == "step" or self.handle.rolls_back

    @property
    def counts_epochs_and_updates(self) -> bool:
        """Whether the plan's step is an epoch, while a tick is an update."""
        return self.options.unit == "epoch" and self.counts_updates

    def restoration_at_this_tick(self) -> Restoration | None:
        latest = self.latest_restoration
        return latest if latest is not None and latest.ticks == self.handle.ticks else None


class Hook:
    """One feature of a run. A tick is an update, whether it was made or skipped.

    The compiled step wakes the session when any hook is due, or the controller has news, and the
    session then calls every hook's `on_wake`. So that may come early, and twice in one tick. Ranks
    do not all wake at the same ticks, so only `due_tick` or `due_step` may decide on a collective.
    """

    name = ""  # Its key among the saved states. With none, it saves nothing.

    def __init__(self, context: Context, saved: State) -> None:
        """`saved` has the saved hooks' states by name, and is empty for a new run.

        Check this hook's own, and change nothing: a load that fails must leave no trace.
        """
        self._context = context
        self._controller = context.controller
        self._handle = context.handle
        self._host = context.host
        self.due_tick: float = math.inf  # The `handle.ticks` at which it is next due,
        self.due_step: float = math.inf  # or the plan's step,
        self.due_time = math.inf  # or the `time.monotonic()`.

    def on_start(self) -> None:
        """The controller is at the step where the run starts. The weights may yet be loaded."""

    def on_begin(self) -> None:
        """Nothing more will be loaded, and the first update is next. Every rank is here."""

    def on_wake(self) -> None:
        """Do what is due, and set when it is next due."""

    def on_replaced(self) -> None:
        """The program has loaded or reset the controller itself, so its counts have jumped."""

    def on_epoch_end(self) -> None:
        """The step has just moved, in a plan whose step counts epochs."""

    def on_evaluation(self) -> None:
        """The trainer has just evaluated the model, on every rank."""

    def on_finish(self) -> None:
        """The run ends here, on every rank, unless the trainer goes on after all."""

    def on_close(self) -> None:
        """The session is over: free what it holds. `state` may still be called."""

    def state(self) -> object:
        """What to save under `name`: plain builtins with no dict. It makes no collective."""
        return None
