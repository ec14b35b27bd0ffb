"""The global random generators of Python, and of NumPy and torch if they are loaded."""

import functools
import random
import sys
from collections.abc import Callable, Iterator


class RandomState:
    """The generators' states when this was made. `restore` may be called many times."""

    def __init__(self) -> None:
        self._setters = list(_setters_of_current_states())

    def restore(self) -> None:
        for set_state in self._setters:
            set_state()


def _setters_of_current_states() -> Iterator[Callable[[], object]]:
    yield functools.partial(random.setstate, random.getstate())
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        yield functools.partial(numpy.random.set_state, numpy.random.get_state())
    torch = sys.modules.get("torch")
    if torch is None:
        return
    yield functools.partial(torch.set_rng_state, torch.get_rng_state())
    for devices in torch.cuda, torch.xpu:
        if devices.is_available():
            yield functools.partial(devices.set_rng_state_all, devices.get_rng_state_all())
    if torch.backends.mps.is_available():
        yield functools.partial(torch.mps.set_rng_state, torch.mps.get_rng_state())
