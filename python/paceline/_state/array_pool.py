"""The NumPy arrays of one snapshot. An old one's are used again, since new memory is slow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class ArrayPool:
    def __init__(self, old: "ArrayPool | None" = None) -> None:
        """`old` is that of a snapshot which is no longer needed. It is emptied."""
        self._used: list[NDArray[Any]] = []
        self._free: dict[tuple[object, ...], list[NDArray[Any]]] = {}
        while old is not None and old._used:
            array = old._used.pop()
            self._free.setdefault((array.shape, array.dtype), []).append(array)

    def copy(self, source: NDArray[Any]) -> NDArray[Any]:
        free = self._free.get((source.shape, source.dtype))
        array = free.pop() if free else np.empty(source.shape, source.dtype)
        np.copyto(array, source)
        self._used.append(array)
        return array

    def free_unused(self) -> None:
        self._free.clear()
