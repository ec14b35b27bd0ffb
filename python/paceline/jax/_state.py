"""`TreeState`: the pytree that a JAX program gives to `Scheduler.guard`."""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paceline._state.array_pool import ArrayPool
from paceline._state.training_state import Scope
from paceline.jax._arrays import ArrayCopy, distinct_shards, nbytes_of_copy, norms_of_shards


class Snapshot(NamedTuple):
    """An `AnySnapshot`."""

    structure: Any
    leaves: list[object]  # An `ArrayCopy` for each JAX array.
    pool: ArrayPool
    nbytes: int
    norm: float
    flaw: float
    is_split: bool


class TreeState:
    """A `TrainingState`. Snapshots are on the host, since the next update may be given the tree's
    own memory. `restore` replaces `tree`, which the program then takes.
    """

    def __init__(self) -> None:
        self.tree: Any = None
        self.drops_when_last_read = 0  # Counted where the device is waited for in any case.
        self._infinite_from_start: set[int] | None = None

    def capture(
        self,
        scope: Scope,
        reuse: Snapshot | None = None,
        most_bytes: float = math.inf,
        *,
        split: bool = False,
    ) -> Snapshot:
        if reuse is not None:
            reuse.leaves.clear()
        nbytes = self.nbytes(scope, split=split)
        if nbytes > most_bytes:
            raise MemoryError(f"a snapshot would take more than {most_bytes:,.0f} bytes")
        pool = ArrayPool(None if reuse is None else reuse.pool)
        leaves, structure = jax.tree.flatten(self.tree)
        with jax.transfer_guard("allow"):
            copies = [
                ArrayCopy(leaf, pool, split=split)
                if isinstance(leaf, jax.Array)
                else copy.deepcopy(leaf)
                for leaf in leaves
            ]
        pool.free_unused()
        norm = self.norm()
        is_split = any(isinstance(leaf, ArrayCopy) and leaf.is_split for leaf in copies)
        return Snapshot(structure, copies, pool, nbytes, norm, float(math.isnan(norm)), is_split)

    def restore(self, snapshot: Snapshot) -> None:
        with jax.transfer_guard("allow"):
            leaves = [
                leaf.restored() if isinstance(leaf, ArrayCopy) else copy.deepcopy(leaf)
                for leaf in snapshot.leaves
            ]
        restored = jax.tree.unflatten(snapshot.structure, leaves)
        self.tree = _with_drop_counts(restored, _drop_counts_in(self.tree))

    def nbytes(self, scope: Scope, *, split: bool = False) -> int:
        with jax.transfer_guard("allow"):
            return sum(_nbytes_of(leaf, split) for leaf in jax.tree.leaves(self.tree))

    def expected_nbytes(self) -> int:
        """optax makes its state before the first update."""
        return self.nbytes(Scope.LEARNED, split=True)

    def compare_ranks(self) -> None:
        """An array's sharding says which hosts hold the same part of it."""

    def norm(self) -> float:
        """An array that is infinite from the start, such as a mask, is left out."""
        with jax.transfer_guard("allow"):
            of_parts = [_norms_of_parts(leaf) for leaf in jax.tree.leaves(self.tree)]
            norms = [math.sqrt(sum(float(norm) ** 2 for norm in parts)) for parts in of_parts]
        self.drops_when_last_read = self.updates_dropped_by_optax()
        if self._infinite_from_start is None:
            self._infinite_from_start = {i for i, norm in enumerate(norms) if math.isinf(norm)}
        for index in self._infinite_from_start:
            norms[index] = 0
        if not all(map(math.isfinite, norms)):
            return math.nan
        return math.hypot(*(norms[index] for index in _weight_indices(self.tree)))

    def release_memory(self) -> None:
        """NumPy caches none."""

    def close(self) -> None:
        self._infinite_from_start = None

    def updates_dropped_by_optax(self) -> int:
        with jax.transfer_guard("allow"):
            counts = [int(_own_part(count).max()) for count in _drop_counts_in(self.tree)]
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


def _nbytes_of(leaf: object, split: bool) -> int:
    if isinstance(leaf, jax.Array):
        return nbytes_of_copy(leaf, split=split)
    return leaf.nbytes if isinstance(leaf, np.ndarray | np.generic) else 0


def _norms_of_parts(leaf: object) -> list[jax.Array]:
    is_on_host = isinstance(leaf, np.ndarray | np.generic | float)
    if is_on_host and jnp.issubdtype(np.asarray(leaf).dtype, jnp.floating):
        leaf = jnp.asarray(leaf)
    return norms_of_shards(leaf) if isinstance(leaf, jax.Array) else []


def _own_part(leaf: object) -> Any:
    if isinstance(leaf, jax.Array):
        return next(iter(distinct_shards(leaf).values()))
    return np.asarray(leaf)


def _weight_indices(tree: object) -> list[int]:
    """The leaves that are in no state of optax's, whose moments may rightly grow fast."""

    def is_optax_state(node: object) -> bool:
        return type(node).__module__.startswith("optax")

    def mark(node: object) -> object:
        return jax.tree.map(lambda _: False, node) if is_optax_state(node) else True

    marks = jax.tree.leaves(jax.tree.map(mark, tree, is_leaf=is_optax_state))
    return [index for index, is_weight in enumerate(marks) if is_weight]
