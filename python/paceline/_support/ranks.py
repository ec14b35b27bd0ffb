"""What the ranks of a distributed run tell each other.

It all travels as numbers that are summed over the ranks, so a framework needs only one collective.
Every rank must call a function that takes `ranks`. None stands for a run with one process.
"""

from collections.abc import Sequence
from typing import Protocol

from paceline._support.text import list_names


class Ranks(Protocol):
    """The processes that train together."""

    size: int
    index: int
    talk_on_device: bool  # Whether a message waits behind the device's work, as under NCCL.

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        """Every rank must call it, and it waits for them all."""


def is_first(ranks: Ranks | None) -> bool:
    return ranks is None or ranks.index == 0


def one_hot(ranks: Ranks, value: float) -> list[float]:
    """`value` at this rank's index and 0 elsewhere, so that the sum has every rank's value."""
    values = [0.0] * ranks.size
    values[ranks.index] = float(value)
    return values


def all_gather(ranks: Ranks | None, value: float) -> list[float]:
    if ranks is None:
        return [value]
    return ranks.all_reduce_sum(one_hot(ranks, value))


def broadcast(ranks: Ranks | None, values: list[float]) -> list[float]:
    """The first rank's values."""
    if ranks is None:
        return values
    return ranks.all_reduce_sum(values if ranks.index == 0 else [0.0] * len(values))


def true_on_any_rank(ranks: Ranks | None, flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether it is set on any rank."""
    if ranks is None:
        return list(flags)
    counts = ranks.all_reduce_sum([float(flag) for flag in flags])
    return [count > 0 for count in counts]


def mean_over(ranks: Ranks | None, value: float | None, step: int) -> float | None:
    """The mean over the ranks that have a value. They must all be at this step."""
    if ranks is None:
        return value
    message = [value or 0.0, float(value is not None), *one_hot(ranks, step)]
    total, count, *steps = ranks.all_reduce_sum(message)
    check_same_step(steps)
    return total / count if count else None


def check_same_step(steps: Sequence[float]) -> None:
    """`steps` has each rank's step."""
    if len(set(steps)) <= 1:
        return
    places = [f"rank {steps.index(step)} at step {int(step)}" for step in sorted(set(steps))]
    raise RuntimeError(
        f"the ranks are at different steps: {list_names(places)}. Load the scheduler's state on "
        "every rank, and step it on every rank with the same by="
    )
