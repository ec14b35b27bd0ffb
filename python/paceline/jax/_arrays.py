"""Copies of JAX arrays in host memory, for the JAX adapter and for Keras on JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from paceline._state.array_pool import ArrayPool


class ArrayCopy:
    """This host's shards of an array. Devices that hold the same shard share one copy."""

    def __init__(self, array: jax.Array, pool: ArrayPool, *, split: bool) -> None:
        """With `split`, so do hosts. Every host must then make this copy, and restore it."""
        self._key_kind = jax.random.key_impl(array) if _is_key(array) else None
        values = _without_key_type(array)
        self._shape = values.shape
        self._is_committed = values.committed
        self._is_weak = values.weak_type
        self._sharding = values.sharding
        self._copied_sharding = _sharding_to_copy(values, split)
        self.is_split = self._copied_sharding is not self._sharding
        if self.is_split:
            values = jax.device_put(values, self._copied_sharding)
        self._shard_names = _shard_names(self._copied_sharding, self._shape)
        self._shards: dict[str, NDArray[Any]] = {
            name: pool.copy(np.asarray(shard)) for name, shard in distinct_shards(values).items()
        }

    def restored(self) -> jax.Array:
        """A new array of the same type and in the same place, so that `jit` need not compile again.

        Each is made from a copy: on a CPU it may share that memory, and then be donated.
        """
        array: jax.Array
        if self._is_committed:
            parts = [
                jax.device_put(self._shards[name].copy(), device)
                for device, name in self._shard_names.items()
            ]
            array = jax.make_array_from_single_device_arrays(
                self._shape, self._copied_sharding, parts
            )
        else:
            (values,) = self._shards.values()
            is_python_scalar = self._is_weak and not values.ndim
            array = jnp.asarray(values.item() if is_python_scalar else values.copy())
        if self.is_split:
            array = jax.device_put(array, self._sharding)
        if self._key_kind is not None:
            array = jax.random.wrap_key_data(array, impl=self._key_kind)
        return array


def nbytes_of_copy(array: jax.Array, *, split: bool) -> int:
    values = _without_key_type(array)
    sharding = _sharding_to_copy(values, split)
    shard_count = len(set(_shard_names(sharding, values.shape).values()))
    return shard_count * math.prod(sharding.shard_shape(values.shape)) * values.dtype.itemsize


def distinct_shards(array: jax.Array) -> dict[str, jax.Array]:
    """This host's, by their names."""
    names = _shard_names(array.sharding, array.shape)
    # `addressable_shards` raises for one that `device_put` has replicated over several hosts.
    if array.is_fully_replicated:
        return dict.fromkeys(names.values(), array.addressable_data(0))
    return {names[shard.device]: shard.data for shard in array.addressable_shards}


def _shard_names(sharding: Sharding, shape: tuple[int, ...]) -> dict[Any, str]:
    """For each of this host's devices, the place of its shard in the array."""
    places = sharding.addressable_devices_indices_map(shape)
    return {device: str(place) for device, place in places.items()}


def norms_of_shards(array: jax.Array) -> list[jax.Array]:
    """Of this host's, on their devices. An array of integers has none."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return []
    return [_norm_of(shard) for shard in distinct_shards(array).values()]


@jax.jit
def _norm_of(shard: jax.Array) -> jax.Array:
    wide = shard if shard.dtype.itemsize > 4 else shard.astype(jnp.float32)
    return jnp.sqrt(jnp.sum(jnp.square(wide)))


def _sharding_to_copy(array: jax.Array, split: bool) -> Sharding:
    """Its own, or one that also divides it along the axes of its mesh over which it is repeated."""
    sharding = array.sharding
    if not split or array.is_fully_addressable or not isinstance(sharding, NamedSharding):
        return sharding
    axes_by_dimension = [_axis_names(entry) for entry in sharding.spec]
    axes_by_dimension += [[] for _ in range(array.ndim - len(axes_by_dimension))]
    used_axes = {axis for axes in axes_by_dimension for axis in axes}
    lengths = list(sharding.shard_shape(array.shape))
    for axis, size in sharding.mesh.shape.items():
        divisible = [index for index, length in enumerate(lengths) if length % size == 0]
        if axis not in used_axes and divisible:
            axes_by_dimension[divisible[0]].append(axis)
            lengths[divisible[0]] //= size
    if tuple(lengths) == sharding.shard_shape(array.shape):
        return sharding
    entries = [tuple(axes) or None for axes in axes_by_dimension]
    spec = PartitionSpec(*entries)  # type: ignore[no-untyped-call]
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _axis_names(entry: str | tuple[str, ...] | None) -> list[str]:
    if entry is None:
        return []
    return list(entry) if isinstance(entry, tuple) else [entry]


def _is_key(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _without_key_type(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if _is_key(array) else array
