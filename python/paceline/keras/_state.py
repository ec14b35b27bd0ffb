"""`KerasState`: all that training changes in a Keras model."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._state.copies import GraphCopy, is_stateful
from paceline._state.objects import AttributePolicy, Walker
from paceline._state.training_state import Scope
from paceline._state.weights import by_id
from paceline.keras import _internals
from paceline.keras._flavours import Model, Variable, backend_of, innermost, is_tf_keras
from paceline.keras._random_draws import DataAndSeeds
from paceline.keras._saved_state import slot_of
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
    variables: VariablesById
    values: dict[int, NDArray[Any]]  # By each variable's id.
    others: list[tuple[Any, object]]  # Each stateful object of `also`, and its state.
    surroundings: _Surroundings | None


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
        self, scope: Scope, reuse: Snapshot | None = None, most_bytes: float = math.inf
    ) -> Snapshot:
        if reuse is not None:
            reuse.values.clear()
        variables = self._variables(scope)
        if sum(map(_nbytes_of, variables.values())) > most_bytes:
            raise MemoryError(f"a snapshot would take more than {most_bytes:,.0f} bytes")
        values = {key: np.array(holder.numpy()) for key, holder in self._holders(variables).items()}
        others = [(other, copy.deepcopy(other.state_dict())) for other in self._others]
        surroundings = self._copy_surroundings() if scope is Scope.ALL else None
        return Snapshot(variables, values, others, surroundings)

    def nbytes(self, scope: Scope) -> int:
        return sum(map(_nbytes_of, self._variables(scope).values()))

    def nbytes_in(self, snapshot: Snapshot) -> int:
        return sum(map(_nbytes_of, snapshot.variables.values()))

    def restore(self, snapshot: Snapshot) -> None:
        model = self._current_model()
        if snapshot.surroundings is not None:
            _restore_surroundings(model, snapshot.surroundings)
        for key, variable in self._holders(snapshot.variables).items():
            variable.assign(snapshot.values[key])
        for variable in listed_optimizer_variables(model):
            if id(variable) not in snapshot.variables:  # A legacy optimizer makes its slots late.
                variable.assign(np.zeros_like(variable.numpy()))
        for other, state in snapshot.others:
            other.load_state_dict(copy.deepcopy(state))
        self._on_restore()

    def norm(self) -> float:
        """What is not finite from the start, such as a mask, is left out, but for NaN weights."""
        model = self._current_model()
        floats = by_id(weight for weight in self._weights(model) if "float" in str(weight.dtype))
        norms = {key: _norm_of(holder.numpy()) for key, holder in self._holders(floats).items()}
        averages = _internals.averages_of_weights(model)
        if any(
            math.isnan(_norm_of(average.numpy()))
            for average in self._holders(by_id(averages)).values()
        ):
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

    def norm_in(self, snapshot: Snapshot) -> float:
        trained = by_id(self._current_model().trainable_weights)
        return math.hypot(
            *(_norm_of(snapshot.values[key]) for key in trained.keys() & snapshot.values)
        )

    def close(self) -> None:
        """It has hooked nothing."""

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


def _nbytes_of(variable: Variable) -> int:
    dtype = str(variable.dtype)
    item_size = 8 if "64" in dtype else 2 if "16" in dtype else 4
    return int(math.prod(variable.shape)) * item_size


def _norm_of(values: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(np.float64(values)))
