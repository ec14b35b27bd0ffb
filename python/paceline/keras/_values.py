"""Copying a variable's value to the host, and putting it back, on each backend."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline._state.array_pool import ArrayPool
from paceline.keras._flavours import Variable


class ValueCopy(Protocol):
    is_split: bool

    def restored(self) -> object:
        """What to assign to the variable."""


class Values:
    """For TensorFlow and torch, where each process has the whole of a variable."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def copy(self, variable: Variable, pool: ArrayPool, *, split: bool) -> ValueCopy:
        return _NumpyCopy(pool.copy(self._on_host(variable)))

    def nbytes(self, variable: Variable, *, split: bool) -> int:
        dtype = str(variable.dtype)
        item_size = 8 if "64" in dtype else 2 if "16" in dtype else 4
        return int(math.prod(variable.shape)) * item_size

    def norm(self, variable: Variable, copy: ValueCopy | None = None) -> float:
        """`copy` is one that has just been made, which saves reading the device again."""
        values = copy.values if isinstance(copy, _NumpyCopy) else self._on_host(variable)
        if values.itemsize < 4:  # Half precision would overflow.
            values = values.astype(np.float32)
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(values))

    def _on_host(self, variable: Variable) -> NDArray[Any]:
        """On a CPU it is the variable's own memory, where `numpy()` would make a copy."""
        if self._backend == "tensorflow":
            import tensorflow as tf

            return np.asarray(tf.convert_to_tensor(variable))
        if variable.dtype == "float32":
            return np.asarray(variable.value.detach().cpu())
        return np.asarray(variable.numpy())


class JaxValues(Values):
    """A variable may span several hosts, and each copies its own shards."""

    def copy(self, variable: Variable, pool: ArrayPool, *, split: bool) -> ValueCopy:
        from paceline.jax._arrays import ArrayCopy

        return ArrayCopy(variable.value, pool, split=split)

    def nbytes(self, variable: Variable, *, split: bool) -> int:
        from paceline.jax._arrays import nbytes_of_copy

        return nbytes_of_copy(variable.value, split=split)

    def norm(self, variable: Variable, copy: ValueCopy | None = None) -> float:
        from paceline.jax._arrays import norms_of_shards

        return math.hypot(*norms_of_shards(variable.value))


class _NumpyCopy:
    is_split = False

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values

    def restored(self) -> NDArray[Any]:
        """A copy, since TensorFlow may go on using the memory of an array that it is given."""
        return self.values.copy()


def values_on(backend: str) -> Values:
    return JaxValues(backend) if backend == "jax" else Values(backend)
