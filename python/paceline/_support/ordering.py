"""Putting a trainer's callbacks in order."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Callback = TypeVar("Callback")


def with_savers_behind(
    callbacks: Sequence[Callback],
    is_scheduler: Callable[[Callback], bool],
    is_saver: Callable[[Callback], bool],
) -> list[Callback]:
    """Move each saver that precedes the scheduler to just after it, so that it saves its state.

    The result is a new list, because the trainer may be iterating over the old one.
    """
    for position, scheduler in enumerate(callbacks):
        if is_scheduler(scheduler):
            earlier = callbacks[:position]
            savers = [callback for callback in earlier if is_saver(callback)]
            others = [callback for callback in earlier if not is_saver(callback)]
            return [*others, scheduler, *savers, *callbacks[position + 1 :]]
    return list(callbacks)
