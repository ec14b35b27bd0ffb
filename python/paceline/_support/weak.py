"""Callbacks that do not keep their object alive."""

import weakref
from collections.abc import Callable


def weakly(method: Callable[..., object]) -> Callable[..., None]:
    """A function that calls `method` while its object lives, and does nothing afterwards."""
    # `weakref.WeakMethod` does the same, but takes several times as long for each call.
    reference = weakref.ref(method.__self__)  # type: ignore[attr-defined]
    function = method.__func__  # type: ignore[attr-defined]

    def call(*arguments: object) -> None:
        owner = reference()
        if owner is not None:
            function(owner, *arguments)

    return call
