"""What the driver may ask of a framework. Each method's default suits a host that lacks it."""

from collections.abc import Callable
from typing import Any, Protocol

from paceline._core import Event


class Ranks(Protocol):
    """The processes that train together."""

    size: int
    index: int

    def add_up(self, values: list[float]) -> list[float]:
        """The sums over all the ranks. Every rank must call it, and it waits for them."""


class Carrier(Protocol):
    """Holds a period's losses on their device, and brings them to the host without a wait."""

    def put(self, slot: int, loss: Any) -> None: ...

    def send(self, addend: list[float] | None) -> Callable[[], list[float]]:
        """Start the slots on their way, and return what will read them a period later.

        With ranks, they come as the sum over all of `addend`, with the slots added to its start.
        A slot that was not given a loss in this period then counts as 0.
        """

    def peek(self) -> list[float]:
        """This rank's own slots, now."""


class Host:
    # Who restores the weights: the host ("itself"), the program ("on request"), or nobody.
    rolls_back: str | None = None
    is_mid_update = False  # While true, the weights can be neither copied nor restored.
    sets_a_rate = True  # Otherwise what it sets may be negative.
    resume_advice = "Store controller.state_dict() with it, and load that into the plan"

    def ranks(self) -> Ranks | None:
        """Asked late, since a process group may start after the scheduler is built."""
        return None

    @staticmethod
    def single(name: str, value: Any) -> Any:
        """None, a float or a scalar on a device. It raises unless `value` is one number or None."""
        return value

    def is_on_device(self, loss: object) -> bool:
        """Whether reading this loss would wait for an accelerator."""
        return False

    def carrier(self, period: int) -> Carrier | None:
        """None if it reads every loss at once."""
        return None

    def announce(self, event: Event, line: str | None) -> None:
        """Show a decision in the trainer's own logger, and print `line` if there is one."""

    def check_that_it_can_roll_back(self) -> None:
        """Raise ValueError if this run keeps weights where a snapshot would miss them."""

    def snapshot_bytes(self) -> int:
        return 0

    def snapshot(self, old: Any) -> Any:
        """Copy the weights and the optimizer's state, into the memory of `old` if there is one."""

    def restore(self, snapshot: Any) -> None:
        """Put such a copy back, in place."""
