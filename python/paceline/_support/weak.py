"""Callbacks that do not keep their object alive."""

import weakref
from collections.abc import Callable


def weakly(method: Callable[..., object]) -> Callable[..., None]:
    """A function that calls `method` while its object lives, and does nothing afterwards."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def call(*arguments: object) -> None:
        if (alive := owner()) is not None:
            function(alive, *arguments)

    return call
