"""Callbacks that do not keep their object alive."""

import weakref
from collections.abc import Callable
from typing import Any


def weakly(method: Callable[..., object]) -> Callable[..., Any]:
    """A function that calls `method` while its object lives, and gives None afterwards."""
    # `weakref.WeakMethod` does the same, but takes several times as long for each call.
    reference = weakref.ref(method.__self__)  # type: ignore[attr-defined]
    function = method.__func__  # type: ignore[attr-defined]

    def call(*arguments: object) -> object:
        owner = reference()
        return None if owner is None else function(owner, *arguments)

    return call
