"""The global random state of Python, and of NumPy and torch if they are loaded."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any


class RandomState:
    """As it was when this was made. `restore` may be called many times."""

    def __init__(self) -> None:
        sources: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
            (random.getstate, random.setstate)
        ]
        if numpy := sys.modules.get("numpy"):
            sources.append((numpy.random.get_state, numpy.random.set_state))
        if torch := sys.modules.get("torch"):
            sources.append((torch.get_rng_state, torch.set_rng_state))
            for kind in (each for each in (torch.cuda, torch.xpu) if each.is_available()):
                sources.append((kind.get_rng_state_all, kind.set_rng_state_all))
            if torch.backends.mps.is_available():
                sources.append((torch.mps.get_rng_state, torch.mps.set_rng_state))
        self._setters = [functools.partial(write, read()) for read, write in sources]

    def restore(self) -> None:
        for each in self._setters:
            each()
