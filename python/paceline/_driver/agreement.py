"""What the ranks tell each other. It all travels as numbers that are summed over the ranks."""

from collections.abc import Sequence

from paceline._driver.host import Ranks
from paceline._support.text import listing
from paceline.control_file import Orders


def means_of(sums: Sequence[float], counts: Sequence[float]) -> list[float | None]:
    return [total / count if count else None for total, count in zip(sums, counts, strict=False)]


def steps_as_numbers(ranks: Ranks, step: int) -> list[float]:
    steps = [0.0] * ranks.size
    steps[ranks.index] = step
    return steps


def check_steps(steps: Sequence[float]) -> None:
    if len(set(steps)) > 1:
        first_at = {int(step): rank for rank, step in reversed(list(enumerate(steps)))}
        places = listing(f"rank {first_at[step]} at step {step}" for step in sorted(first_at))
        raise RuntimeError(
            f"the ranks are at different steps: {places}. Load the scheduler's state on every "
            "rank, and step it on every rank with the same by="
        )


def orders_as_numbers(orders: Orders | None) -> list[float]:
    """Zeros for None, which is what every rank but the first gives."""
    if orders is None:
        return [0.0] * 7
    return [1.0, float(orders.rate is not None), *(float(each or 0) for each in orders)]


def orders_from(numbers: Sequence[float]) -> Orders | None:
    given, has_rate, rate, anneal, stop, scale, rewarm = numbers
    if not given:
        return None
    pinned = rate if has_rate else None
    return Orders(pinned, int(anneal) or None, bool(stop), scale or None, int(rewarm) or None)


def mean_over(ranks: Ranks, value: float | None, step: int) -> float | None:
    """Over the ranks that have a value. It waits for them all."""
    sums = ranks.add_up([value or 0.0, float(value is not None), *steps_as_numbers(ranks, step)])
    check_steps(sums[2:])
    return means_of(sums[:1], sums[1:])[0]


def first_ranks(ranks: Ranks, values: list[float]) -> list[float]:
    return ranks.add_up(values if ranks.index == 0 else [0.0] * len(values))
