"""`TreeState`: the pytree that a JAX program gives to `Scheduler.guard`."""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from paceline._state.training_state import Scope


class _ArrayCopy:
    """This host's shards of an array. Devices that hold the same shard share one copy."""

    def __init__(self, array: jax.Array) -> None:
        self._key_kind = jax.random.key_impl(array) if _is_key(array) else None
        values = jax.random.key_data(array) if _is_key(array) else array
        self._shape = values.shape
        self._sharding = values.sharding
        self._is_committed = values.committed
        self._is_weak = values.weak_type
        self._shard_names = {shard.device: str(shard.index) for shard in values.addressable_shards}
        self.shards: dict[str, NDArray[Any]] = {
            name: np.array(shard) for name, shard in _distinct_shards(values).items()
        }

    def restored(self) -> jax.Array:
        """A new array of the same type and in the same place, so that `jit` need not compile again.

        Each is made from a copy: on a CPU it may share that memory, and then be donated.
        """
        if self._is_committed:
            parts = [
                jax.device_put(self.shards[name].copy(), device)
                for device, name in self._shard_names.items()
            ]
            array: jax.Array = jax.make_array_from_single_device_arrays(
                self._shape, self._sharding, parts
            )
        else:
            (values,) = self.shards.values()
            array = jnp.asarray(
                values.item() if self._is_weak and not values.ndim else values.copy()
            )
        return (
            array
            if self._key_kind is None
            else jax.random.wrap_key_data(array, impl=self._key_kind)
        )


class Snapshot(NamedTuple):
    structure: Any
    leaves: list[object]  # An `_ArrayCopy` for each JAX array.
    nbytes: int
    weight_indices: list[int]  # Among the leaves.


class TreeState:
    """A `TrainingState`. Snapshots are on the host, since the next update may be given the tree's
    own memory. `restore` replaces `tree`, which the program then takes.
    """

    def __init__(self) -> None:
        self.tree: Any = None
        self.drops_when_last_read = 0  # Counted where the device is waited for in any case.
        self._infinite_from_start: set[int] | None = None

    def capture(
        self, scope: Scope, reuse: Snapshot | None = None, most_bytes: float = math.inf
    ) -> Snapshot:
        if reuse is not None:
            reuse.leaves.clear()
        nbytes = self.nbytes(scope)
        if nbytes > most_bytes:
            raise MemoryError(f"a snapshot would take more than {most_bytes:,.0f} bytes")
        leaves, structure = jax.tree.flatten(self.tree)
        with jax.transfer_guard("allow"):
            copies = [
                _ArrayCopy(leaf) if isinstance(leaf, jax.Array) else copy.deepcopy(leaf)
                for leaf in leaves
            ]
        self.drops_when_last_read = self.updates_dropped_by_optax()
        return Snapshot(structure, copies, nbytes, _weight_indices(self.tree))

    def restore(self, snapshot: Snapshot) -> None:
        with jax.transfer_guard("allow"):
            leaves = [
                leaf.restored() if isinstance(leaf, _ArrayCopy) else copy.deepcopy(leaf)
                for leaf in snapshot.leaves
            ]
        restored = jax.tree.unflatten(snapshot.structure, leaves)
        self.tree = _with_drop_counts(restored, _drop_counts_in(self.tree))

    def nbytes(self, scope: Scope) -> int:
        return sum(part.nbytes for leaf in jax.tree.leaves(self.tree) for part in _parts_of(leaf))

    def nbytes_in(self, snapshot: Snapshot) -> int:
        return snapshot.nbytes

    def norm(self) -> float:
        """An array that is infinite from the start, such as a mask, is left out."""
        with jax.transfer_guard("allow"):
            of_parts = [
                [_norm_of(part) for part in _parts_of(leaf) if _is_real(part)]
                for leaf in jax.tree.leaves(self.tree)
            ]
            norms = [math.sqrt(sum(float(norm) ** 2 for norm in parts)) for parts in of_parts]
        self.drops_when_last_read = self.updates_dropped_by_optax()
        if self._infinite_from_start is None:
            self._infinite_from_start = {i for i, norm in enumerate(norms) if math.isinf(norm)}
        for index in self._infinite_from_start:
            norms[index] = 0
        if not all(map(math.isfinite, norms)):
            return math.nan
        return math.hypot(*(norms[index] for index in _weight_indices(self.tree)))

    def norm_in(self, snapshot: Snapshot) -> float:
        indices = set(snapshot.weight_indices) - (self._infinite_from_start or set())
        parts = [part for index in indices for part in _parts_of(snapshot.leaves[index])]
        return math.hypot(*(np.linalg.norm(np.float64(part)) for part in parts if _is_real(part)))

    def close(self) -> None:
        self._infinite_from_start = None

    def updates_dropped_by_optax(self) -> int:
        with jax.transfer_guard("allow"):
            counts = [int(_parts_of(count)[0].max()) for count in _drop_counts_in(self.tree)]
        return max(counts, default=0)


def _counts_drops(node: object) -> bool:
    """Whether it is the state of `optax.apply_if_finite`."""
    return hasattr(node, "total_notfinite") and hasattr(node, "_replace")


def _drop_counts_in(tree: object) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=_counts_drops)
    return [node.total_notfinite for node in nodes if _counts_drops(node)]


def _with_drop_counts(tree: object, counts: list[Any]) -> Any:
    """The counts do not go back with the weights, so that a checkpoint holds every drop."""
    remaining = iter(counts)

    def with_count(node: Any) -> Any:
        if not _counts_drops(node):
            return node
        return node._replace(total_notfinite=next(remaining, node.total_notfinite))

    return jax.tree.map(with_count, tree, is_leaf=_counts_drops)


def _is_key(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_real(part: Any) -> bool:
    return bool(jnp.issubdtype(part.dtype, jnp.floating))


def _distinct_shards(array: jax.Array) -> dict[str, Any]:
    return {str(shard.index): shard.data for shard in array.addressable_shards}


def _parts_of(leaf: object) -> list[Any]:
    """The arrays in which this host holds a leaf, or a leaf's copy."""
    if isinstance(leaf, _ArrayCopy):
        return list(leaf.shards.values())
    if isinstance(leaf, jax.Array):
        return list(_distinct_shards(leaf).values())
    return [np.asarray(leaf)] if isinstance(leaf, np.ndarray | np.generic | float) else []


@jax.jit
def _norm_of(part: jax.Array) -> jax.Array:
    wide = part if part.dtype.itemsize > 4 else part.astype(jnp.float32)
    return jnp.sqrt(jnp.sum(jnp.square(wide)))


def _weight_indices(tree: object) -> list[int]:
    """The leaves that are in no state of optax's, whose moments may rightly grow fast."""

    def is_optax_state(node: object) -> bool:
        return type(node).__module__.startswith("optax")

    def mark(node: object) -> object:
        return jax.tree.map(lambda _: False, node) if is_optax_state(node) else True

    marks = jax.tree.leaves(jax.tree.map(mark, tree, is_leaf=is_optax_state))
    return [index for index, is_weight in enumerate(marks) if is_weight]
