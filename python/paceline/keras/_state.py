"""`KerasState`: all that training changes in a Keras model."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline._state.array_pool import ArrayPool
from paceline._state.copies import GraphCopy, is_stateful
from paceline._state.objects import AttributePolicy, Walker
from paceline._state.training_state import Scope
from paceline._state.weights import by_id
from paceline.keras import _internals
from paceline.keras._flavours import Model, Variable, backend_of, innermost, is_tf_keras
from paceline.keras._random_draws import DataAndSeeds
from paceline.keras._saved_state import slot_of
from paceline.keras._values import ValueCopy, values_on
from paceline.keras._variables import (
    VariablesById,
    changing_weights,
    listed_optimizer_variables,
    variables_in_optimizer,
)


class _Surroundings(NamedTuple):
    """What `Scope.ALL` has besides more variables."""

    attributes: GraphCopy
    data_and_seeds: DataAndSeeds
    global_generator: _internals.GlobalSeedGenerator | None


class Snapshot(NamedTuple):
    """An `AnySnapshot`."""

    variables: VariablesById
    values: dict[int, ValueCopy]  # By each variable's id.
    others: list[tuple[Any, object]]  # Each stateful object of `also`, and its state.
    surroundings: _Surroundings | None
    pool: ArrayPool
    nbytes: int
    norm: float
    flaw: float
    is_split: bool


class KerasState:
    """A `TrainingState`. A layer's saved state is its variables, so those are what it copies."""

    def __init__(
        self,
        current_model: Callable[[], Model],
        also: Sequence[Any] = (),
        *,
        data: Sequence[object] = (),
        on_restore: Callable[[], None] = lambda: None,
        swapped: Callable[[Model], Sequence[tuple[Variable, Variable]]] = lambda _: (),
    ) -> None:
        """`also` is as `Snapshots.also`. Only `Scope.ALL` covers the place of the `data`.

        `swapped` gives the pairs of variables that hold each other's values for the moment.
        """
        self._swapped = swapped
        self._current_model = current_model
        self._values = values_on(backend_of(current_model()))
        self._named = [item for item in also if _has_variables(item)]
        self._others = [item for item in also if not _has_variables(item)]
        for item in self._others:
            if not is_stateful(item):
                raise TypeError(
                    "Snapshots: each of also must be a layer or a variable, or have state_dict and "
                    f"load_state_dict, got {type(item).__name__}"
                )
        self._data = data
        self._on_restore = on_restore
        self._non_finite_from_start: set[int] | None = None

    def capture(
        self,
        scope: Scope,
        reuse: Snapshot | None = None,
        most_bytes: float = math.inf,
        *,
        split: bool = False,
    ) -> Snapshot:
        if reuse is not None:
            reuse.values.clear()
        variables = self._variables(scope)
        nbytes = self._nbytes_of(variables, split)
        if nbytes > most_bytes:
            raise MemoryError(f"a snapshot would take more than {most_bytes:,.0f} bytes")
        pool = ArrayPool(None if reuse is None else reuse.pool)
        values = {
            key: self._values.copy(holder, pool, split=split)
            for key, holder in self._holders(variables).items()
        }
        pool.free_unused()
        norm = self._norm(values) if scope is Scope.LEARNED else 0.0
        return Snapshot(
            variables,
            values,
            [(other, copy.deepcopy(other.state_dict())) for other in self._others],
            self._copy_surroundings() if scope is Scope.ALL else None,
            pool,
            nbytes,
            norm,
            flaw=float(math.isnan(norm)),
            is_split=any(value.is_split for value in values.values()),
        )

    def nbytes(self, scope: Scope, *, split: bool = False) -> int:
        return self._nbytes_of(self._variables(scope), split)

    def expected_nbytes(self) -> int:
        """Listing the optimizer's variables builds it."""
        return self.nbytes(Scope.LEARNED, split=True)

    def compare_ranks(self) -> None:
        """A variable's sharding says which hosts hold the same part of it."""

    def restore(self, snapshot: Snapshot) -> None:
        model = self._current_model()
        if snapshot.surroundings is not None:
            _restore_surroundings(model, snapshot.surroundings)
        for key, variable in self._holders(snapshot.variables).items():
            variable.assign(snapshot.values[key].restored())
        for variable in listed_optimizer_variables(model):
            if id(variable) not in snapshot.variables:  # A legacy optimizer makes its slots late.
                variable.assign(np.zeros_like(variable.numpy()))
        for other, state in snapshot.others:
            other.load_state_dict(copy.deepcopy(state))
        self._on_restore()

    def norm(self) -> float:
        """What is not finite from the start, such as a mask, is left out, but for NaN weights."""
        return self._norm({})

    def release_memory(self) -> None:
        """NumPy caches none."""

    def close(self) -> None:
        """It has hooked nothing."""

    def _norm(self, copies: Mapping[int, ValueCopy]) -> float:
        """`copies` are of the variables as they are now."""
        model = self._current_model()
        floats = [weight for weight in self._weights(model) if "float" in str(weight.dtype)]
        norms = self._norms_of(floats, copies)
        of_averages = self._norms_of(_internals.averages_of_weights(model), copies)
        if any(map(math.isnan, of_averages.values())):
            return math.nan
        trained = by_id(model.trainable_weights)
        if self._non_finite_from_start is None:
            ruined = {key for key in trained.keys() & norms if math.isnan(norms[key])}
            non_finite = {key for key in norms if not math.isfinite(norms[key])}
            self._non_finite_from_start = non_finite - ruined
        counted = {key: norms[key] for key in norms if key not in self._non_finite_from_start}
        if not all(map(math.isfinite, counted.values())):
            return math.nan
        return math.hypot(*(norm for key, norm in counted.items() if key in trained))

    def _norms_of(
        self, variables: Sequence[Variable], copies: Mapping[int, ValueCopy]
    ) -> dict[int, float]:
        holders = self._holders(by_id(variables))
        return {key: self._values.norm(holder, copies.get(key)) for key, holder in holders.items()}

    def _nbytes_of(self, variables: VariablesById, split: bool) -> int:
        return sum(self._values.nbytes(variable, split=split) for variable in variables.values())

    def _holders(self, variables: VariablesById) -> VariablesById:
        """By each one's id, the variable that holds its value for the moment."""
        partners = {}
        for one, other in self._swapped(self._current_model()):
            partners[id(one)] = other
            partners[id(other)] = one
        return {key: partners.get(key, variable) for key, variable in variables.items()}

    def _weights(self, model: Model) -> list[Variable]:
        named = [weight for item in self._named for weight in getattr(item, "weights", [item])]
        return [*changing_weights(model), *named]

    def _variables(self, scope: Scope) -> VariablesById:
        model = self._current_model()
        variables = by_id(self._weights(model))
        variables |= by_id(listed_optimizer_variables(model))
        variables |= by_id(variables_in_optimizer(model))
        if scope is Scope.ALL:
            # These have the layers' seeds. They also have the frozen weights, since on JAX an error
            # can leave any variable empty.
            variables |= by_id(model.variables)
            variables |= by_id(_unlisted_variables(model))
        return variables

    def _copy_surroundings(self) -> _Surroundings:
        model = self._current_model()
        layers = _internals.all_layers(model)
        own_layers = [layer for layer in layers if _is_users_own(layer)]
        helpers = [slot_of(model), *_internals.random_generators_of(layers)]
        attributes = Walker().copy((*own_layers, *helpers), _LayerPolicy(own_layers, helpers))
        generator = None if is_tf_keras(model) else _internals.GlobalSeedGenerator()
        return _Surroundings(attributes, DataAndSeeds(model, self._data), generator)


class _LayerPolicy(AttributePolicy):
    """Of a layer, it covers the public attributes: the private ones are Keras's own books."""

    def __init__(self, layers: Sequence[object], helpers: Sequence[object]) -> None:
        self._layer_ids = {id(layer) for layer in layers}
        self._helper_ids = {id(helper) for helper in helpers}

    def opens(self, owner: object, value: object) -> bool:
        return id(value) in self._layer_ids or id(value) in self._helper_ids

    def covers(self, owner: object, name: str) -> bool:
        if id(owner) in self._helper_ids:
            return True
        is_compiled_step = name.endswith("function")  # The trials share them.
        return not (name.startswith("_") or is_compiled_step)


def _restore_surroundings(model: Model, surroundings: _Surroundings) -> None:
    if backend_of(model) == "jax":
        _internals.drop_jax_state(model)
        model.reset_metrics()  # Up to Keras 3.11, an error in an evaluation leaves them empty.
    if surroundings.global_generator is not None:
        surroundings.global_generator.restore()
    surroundings.attributes.restore(None)
    surroundings.data_and_seeds.restore()


def _unlisted_variables(model: Model) -> list[Variable]:
    if not is_tf_keras(model):
        return list(_internals.GlobalSeedGenerator().variables)
    generators = _internals.random_generators_of(_internals.all_layers(model))
    rate = innermost(model.optimizer).learning_rate
    return [rate, *_internals.variables_of_generators(generators)]


def _is_users_own(layer: object) -> bool:
    return not type(layer).__module__.startswith(("keras.", "tf_keras."))


def _has_variables(item: object) -> bool:
    return hasattr(item, "weights") or hasattr(item, "assign")
