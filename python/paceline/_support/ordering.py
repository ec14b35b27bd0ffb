"""Putting a trainer's callbacks in order."""

from collections.abc import Callable, Sequence
from typing import Any


def with_savers_behind(
    callbacks: Sequence[Any], is_ours: Callable[[Any], bool], is_saver: Callable[[Any], bool]
) -> list[Any]:
    """With the savers that stood before our callback just behind it, so that they see its state.

    It is a new list, because the trainer may be walking the old one.
    """
    place = next((index for index, each in enumerate(callbacks) if is_ours(each)), 0)
    others = [each for each in callbacks[:place] if not is_saver(each)]
    early = filter(is_saver, callbacks[:place])
    return [*others, *callbacks[place : place + 1], *early, *callbacks[place + 1 :]]
