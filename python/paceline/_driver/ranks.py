"""What the ranks tell each other. It all travels as numbers that are summed over the ranks."""

from collections.abc import Sequence
from typing import Protocol

from paceline._support.text import list_names


class Ranks(Protocol):
    """The processes that train together."""

    size: int
    index: int

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        """Every rank must call it, and it waits for them all."""


def is_first(ranks: Ranks | None) -> bool:
    return ranks is None or ranks.index == 0


def one_hot(ranks: Ranks, value: float) -> list[float]:
    """`value` at this rank's place and 0 elsewhere, so that the sum has every rank's."""
    values = [0.0] * ranks.size
    values[ranks.index] = float(value)
    return values


def all_gather(ranks: Ranks | None, value: float) -> list[float]:
    return [value] if ranks is None else ranks.all_reduce_sum(one_hot(ranks, value))


def broadcast(ranks: Ranks, values: list[float]) -> list[float]:
    """The first rank's values."""
    return ranks.all_reduce_sum(values if ranks.index == 0 else [0.0] * len(values))


def check_steps(steps: Sequence[float]) -> None:
    if len(set(steps)) > 1:
        first_at = {int(step): rank for rank, step in reversed(list(enumerate(steps)))}
        places = list_names(f"rank {first_at[step]} at step {step}" for step in sorted(first_at))
        raise RuntimeError(
            f"the ranks are at different steps: {places}. Load the scheduler's state on every "
            "rank, and step it on every rank with the same by="
        )


def mean_over(ranks: Ranks, value: float | None, step: int) -> float | None:
    """Over the ranks that have a value."""
    total, count, *steps = ranks.all_reduce_sum(
        [value or 0.0, float(value is not None), *one_hot(ranks, step)]
    )
    check_steps(steps)
    return total / count if count else None


def any_over(ranks: Ranks | None, *flags: bool) -> list[bool]:
    """For each flag, whether any rank's is set."""
    return list(flags if ranks is None else map(bool, ranks.all_reduce_sum([*map(float, flags)])))
