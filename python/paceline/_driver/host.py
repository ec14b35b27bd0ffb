"""What a session may ask of a framework. Each method's default suits a framework that lacks it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, SupportsFloat, TypeAlias

from paceline._core import Event, Stepper
from paceline._driver.losses import LossBuffer
from paceline._state.training_state import AnyTrainingState
from paceline._support.arguments import to_optional_float
from paceline._support.ranks import Ranks

Restorer: TypeAlias = Literal["host", "program", None]

SKIPPED_METRIC = "paceline/skipped"  # In a trainer's logs, the updates dropped so far.


class Decision(NamedTuple):
    """An event that changed the run, for the trainer's own output and loggers."""

    event: Event
    line: str | None  # To print. It is None if the `paceline` logger has already shown it.
    back_to: int | None  # For a rollback, the updates that the restored weights had made.
    undone: int | None  # The plan's steps that it undid, unless those count the updates.

    def as_metrics(self) -> dict[str, float]:
        """For a trainer's loggers, which take only numbers. `paceline report` reads these.

        No name is the folder of another, since MLflow may store each metric as a file.
        """
        event = self.event
        name = f"paceline/{event.kind}"
        metrics = {name: event.new_rate, f"{name}_step": float(event.step)}
        if event.metric is not None and event.value is not None:
            metrics[f"{name}_{event.metric}"] = event.value
        if self.back_to is not None:
            metrics[f"{name}_back_to"] = float(self.back_to)
        if self.undone is not None:
            metrics[f"{name}_undone"] = float(self.undone)
        return metrics


class Host:
    # Who restores the weights for a rollback: this host's `TrainingState`, the user's program
    # through `take_rollback()`, or nobody.
    restorer: Restorer = None
    # Whether the program itself may drop an update whose gradient is not finite, as optax can.
    program_may_drop = False
    # Whether losses may wait on their device, to be read later.
    defers_losses = False
    # False for a loop of the user's own, which may step once an epoch.
    steps_at_each_update = True
    # False if the plan sets some other value, which may be negative.
    sets_a_rate = True
    # While this is true, the weights can be neither copied nor restored.
    is_mid_update = False
    # How many updates it makes in one call, during which the weights cannot be restored.
    updates_at_a_time = 1
    # Where the plan's step counts epochs, the whole updates in each. Infinite if that is unknown.
    updates_per_epoch = math.inf
    # While this is true, no trial begins, since the trainer would evaluate the old weights.
    may_evaluate_next = False
    # For a user who resumes from a checkpoint that holds no paceline state.
    resume_advice = "Store controller.state_dict() with it, and load that into the plan"

    def connect(self, stepper: Stepper) -> None:
        """Tell a new compiled step about this framework's tensors."""

    def ranks(self) -> Ranks | None:
        """It is asked each time, since a process group may start or end during a run."""
        return None

    def to_scalar(self, name: str, value: object) -> SupportsFloat | None:
        """None, a float or an array with no dimensions. It raises for anything but one number."""
        return to_optional_float(name, value)

    def read(self, scalar: SupportsFloat) -> float:
        """The value of what `to_scalar` gave. It waits for the device."""
        return float(scalar)

    def is_on_device(self, value: object) -> bool:
        """Whether reading this value would wait for an accelerator."""
        return False

    def loss_buffer(self, size: int, ranks: Ranks | None, like: object = None) -> LossBuffer:
        """A new buffer. `like` is a value of the kind that it will hold."""
        return LossBuffer(size, ranks)

    def training_state(self, also: Sequence[object]) -> AnyTrainingState:
        """A new one, which the caller closes. `also` is `Snapshots.also`."""
        raise TypeError("this host cannot reach the weights")

    def why_it_cannot_restore(self) -> str | None:
        """What a snapshot of this run would miss, if anything."""
        return None

    def check_rollback(self) -> None:
        """Raise ValueError if a `Rollback` could not restore all that training changes."""
        reason = self.why_it_cannot_restore()
        if reason is not None:
            raise ValueError(reason)

    def why_it_cannot_drop(self) -> str | None:
        """What keeps it from dropping an update whose gradient is not finite, if anything."""
        return "this adapter does not see the gradients"

    def updates_dropped_by_program(self) -> int:
        """The program's own count, as it was when the weights were last read. It does not wait."""
        return 0

    def check_branch(self) -> None:
        """Raise ValueError if a branch could not be undone."""

    def announce(self, decision: Decision) -> None:
        """Show a decision in the trainer's own output and loggers."""

    def show_skipped(self, count: int) -> None:
        """More updates have been dropped. Give the trainer's loggers the count so far."""
