"""The slots in which losses wait on their device. hooks/losses.py decides when they are read."""

import functools
from collections.abc import Callable
from typing import Any, SupportsFloat

from paceline._support.ranks import Ranks

DEFAULT_PERIOD = 32  # How many losses come to the host at a time.


class LossBuffer:
    """Holds a period's values where they were computed. This one keeps the values themselves.

    The compiled step puts a value in a slot by calling that item of `slots` with it.
    """

    is_on_cpu = False  # If it is, a value from an accelerator needs another buffer.

    def __init__(self, size: int, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._values: list[SupportsFloat] = [0.0] * size
        self.slots: tuple[Callable[[Any], object], ...] = tuple(
            functools.partial(self._put, slot) for slot in range(size)
        )

    def send(self, message: list[float] | None = None) -> Callable[[], list[float]]:
        """Start the slots' values on their way to the host, and return what will read them.

        With a `message`, the values are added to its first numbers, and what arrives is its sum
        over the ranks. A slot that was given no value since the last call then counts as 0.
        """
        values = self._take()
        if message is None or self._ranks is None:
            return lambda: self._read(values)
        with_values = list(message)
        for slot, value in enumerate(self._read(values)):
            with_values[slot] += value
        sums = self._ranks.all_reduce_sum(with_values)
        return lambda: sums

    def drain(self) -> list[float]:
        """Read this rank's own slots now, and empty them."""
        return self._read(self._take())

    def _put(self, slot: int, value: SupportsFloat) -> None:
        self._values[slot] = value

    def _take(self) -> list[SupportsFloat]:
        values = self._values
        self._values = [0.0] * len(values)
        return values

    def _read(self, values: list[SupportsFloat]) -> list[float]:
        return [float(value) for value in values]
