"""What the driver may ask of a framework. Each method's default suits a host that lacks it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from paceline._core import Event, Stepper
from paceline._driver.ranks import Ranks
from paceline._support.arguments import to_optional_float


class LossBuffer:
    """Holds a period's values where they were computed. This one keeps the values themselves."""

    is_on_cpu = False  # If it is, a value from an accelerator needs another buffer.

    def __init__(self, size: int, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._values: list[Any] = [0.0] * size
        self.slots: tuple[Callable[[Any], object], ...] = tuple(
            functools.partial(self._put, slot) for slot in range(size)
        )

    def send(self, addend: list[float] | None = None) -> Callable[[], list[float]]:
        """Start the slots on their way to the host, and return what will read them later.

        With an `addend`, they come as the sum over the ranks of it, with the slots added to its
        start. A slot that was given no value since the last time then counts as 0.
        """
        values = self._take()
        if addend is None or self._ranks is None:
            return lambda: self._read(values)
        own = [a + b for a, b in zip(self._read(values), addend, strict=False)]
        return self._ranks.all_reduce_sum(own + addend[len(own) :]).copy

    def drain(self) -> list[float]:
        """Read this rank's own slots now, and empty them."""
        return self._read(self._take())

    def _put(self, slot: int, value: Any) -> None:
        self._values[slot] = value

    def _take(self) -> list[Any]:
        values, self._values = self._values, [0.0] * len(self._values)
        return values

    def _read(self, values: list[Any]) -> list[float]:
        return list(map(float, values))


class Weights(Protocol):
    """All that training changes on this rank: weights, buffers, averages and optimizer state."""

    def snapshot_bytes(self) -> int:
        """The host memory that a snapshot would now take."""

    def snapshot(self, reuse: Any = None) -> Any:
        """A copy in host memory, which may be that of the snapshot `reuse`."""

    def restore(self, snapshot: Any) -> None:
        """Put a copy back, in place."""

    def norm(self) -> float:
        """The weights' Euclidean norm, or NaN if training has made any value non-finite."""

    def norm_in(self, snapshot: Any) -> float:
        """What `norm` was when that copy was made."""


# The last few updates' harm is not yet clear from their losses, but a blow-up shows in the weights.
UPDATES_UNJUDGED = 4


def is_jump(sound_norm: float, norm: float) -> bool:
    return norm > 10 * sound_norm > 0


class Decision(NamedTuple):
    event: Event
    line: str | None  # To print, unless the `paceline` logger has already shown it.
    back_to: int | None  # For a rollback, the updates that the restored weights had made.

    def as_metrics(self) -> dict[str, float]:
        """For a trainer's loggers, which take only numbers. `paceline report` reads these.

        No name is the folder of another, since MLflow may store each metric as a file.
        """
        event, name = self.event, f"paceline/{self.event.kind}"
        metrics = {name: event.new_rate, f"{name}_step": float(event.step)}
        if event.metric is not None and event.value is not None:
            metrics[f"{name}_{event.metric}"] = event.value
        if self.back_to is not None:
            metrics[f"{name}_back_to"] = float(self.back_to)
        return metrics


class Host:
    # Who restores the weights for a rollback.
    restorer: Literal["host", "program", None] = None
    defers_losses = False
    steps_at_each_update = True  # A loop of the user's own may step once an epoch.
    is_mid_update = False  # While true, the weights can be neither copied nor restored.
    sets_a_rate = True  # Otherwise what it sets may be negative.
    resume_advice = "Store controller.state_dict() with it, and load that into the plan"

    def connect(self, stepper: Stepper) -> None:
        """Tell the compiled step of this framework's tensors."""

    def ranks(self) -> Ranks | None:
        """Asked each time, since a process group may start or end during a run."""
        return None

    def to_scalar(self, name: str, value: Any) -> Any:
        """None, a float or an array with no dimensions. It raises for anything but one number."""
        return to_optional_float(name, value)

    def read(self, scalar: Any) -> float:
        """The value of what `to_scalar` gave. It waits for the device."""
        return float(scalar)

    def is_on_device(self, value: object) -> bool:
        """Whether reading this value would wait for an accelerator."""
        return False

    def loss_buffer(self, size: int, ranks: Ranks | None, like: object = None) -> LossBuffer:
        """`like` is a value of the kind that it will hold."""
        return LossBuffer(size, ranks)

    def weights(self, also: Sequence[Any] = ()) -> Weights:
        """For a host that restores weights. `also` is `Snapshots.also`."""
        raise TypeError("this host cannot reach the weights")

    def why_it_cannot_restore(self) -> str | None:
        """For a host that restores weights: what a snapshot of this run would miss, if anything."""
        return None

    def check_rollback(self) -> None:
        """Raise ValueError if a `Rollback` could not restore all that training changes."""
        if reason := self.why_it_cannot_restore():
            raise ValueError(reason)

    def announce(self, decision: Decision) -> None:
        """Show a decision in the trainer's own output and loggers."""
