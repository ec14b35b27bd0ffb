"""Reading and writing a few variables in the middle of `fit`, cheaply, on each backend."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from paceline._support.patches import Patches
from paceline.keras import _internals
from paceline.keras._flavours import Model, Variable, backend_of, innermost, is_tf_keras, keras_of

Logs = Mapping[str, Any]


class Recording(NamedTuple):
    """The latest values that a tracker, such as the loss's, was given inside training steps."""

    record: Callable[[object, object], None]  # Takes a batch's value and its weight.
    read: Callable[[], list[float | None]]  # Oldest first. None stands for one never recorded.


class Backend:
    """Keras 3 on torch, whose steps run eagerly. It is also the base class of the others."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.optimizer = innermost(model.optimizer)

    def read(self, variable: Variable) -> Any:
        """Its value, as NumPy has it."""
        return keras.ops.convert_to_numpy(variable)

    def read_rate(self) -> float:
        return float(self.read(self.optimizer.learning_rate))

    def set_rate(self, rate: float) -> None:
        self.optimizer.learning_rate.value.data.fill_(rate)

    def batches_applied(self) -> int:
        """By the optimizer's own count."""
        return int(self.read(_internals.batch_counter(self.optimizer)))

    def logs_from(self, result: Any) -> Logs:
        """Take what the train function has just returned."""
        logs: Logs = result
        return logs

    def result_of_no_update(self, arguments: tuple[object, ...]) -> object:
        """What the train function would return for these arguments if it did nothing."""
        return {}

    def start_recording(self, size: int, patches: Patches) -> Recording:
        """Of the last `size` values."""
        latest: list[object] = []

        def record(value: object, weight: object) -> None:
            latest.append(keras.ops.stop_gradient(value))
            del latest[:-size]

        return Recording(record, lambda: [float(keras.ops.mean(value)) for value in latest])


class TensorFlow(Backend):
    def read(self, variable: Variable) -> Any:
        if is_tf_keras(self.model):
            return keras_of(self.model).backend.get_value(variable)
        return variable.numpy()

    def set_rate(self, rate: float) -> None:
        if is_tf_keras(self.model):
            keras_of(self.model).backend.set_value(self.optimizer.learning_rate, rate)
        else:
            self.optimizer.learning_rate.value.assign(rate, read_value=False)

    def start_recording(self, size: int, patches: Patches) -> Recording:
        import tensorflow as tf

        with self.model.distribute_strategy.scope():  # Each replica has its own. A read adds them.
            rows = tf.Variable(
                tf.zeros((size, 2)),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

        def record(value: object, weight: object) -> None:
            mean_value = tf.reduce_mean(tf.cast(value, tf.float32))
            mean_weight = tf.reduce_mean(tf.cast(weight, tf.float32))
            row = tf.stack([tf.math.multiply_no_nan(mean_value, mean_weight), mean_weight])
            rows.assign(tf.concat([tf.identity(rows)[1:], [row]], 0))

        def read() -> list[float | None]:
            return [total / weight if weight else None for total, weight in rows.numpy().tolist()]

        return Recording(record, read)


class _Place(NamedTuple):
    """Where a variable's value is in the state of a fit on JAX."""

    part: int  # 0 for the optimizer's variables, and 1 for the metrics'.
    position: int


class Jax(Backend):
    """During `fit` the values live in a state that Keras passes from step to step.

    Copying it to the variables and back costs more than a small model's step, so single values are
    read and replaced in that state.
    """

    def __init__(self, model: Model) -> None:
        import jax

        super().__init__(model)
        self._jax = jax
        self._state: tuple[list[Any], ...] = ()  # The optimizer's values, and the metrics'.
        self._places: dict[int, _Place] = {}  # By each variable's id.

    def logs_from(self, result: Any) -> Logs:
        logs: Logs = result[0]
        self._state = result[1][2:]
        return logs

    def result_of_no_update(self, arguments: tuple[object, ...]) -> object:
        return {}, arguments[0]

    def read(self, variable: Variable) -> Any:
        place = self._place_in_state(variable)
        if place is None:
            return np.asarray(variable.value)
        return np.asarray(self._state[place.part][place.position])

    def set_rate(self, rate: float) -> None:
        variable = self.optimizer.learning_rate
        place = self._place_in_state(variable)
        if place is None:
            variable.assign(rate)
            return
        old = self._state[place.part][place.position]
        sharding = old.sharding if old.committed else None  # As it was, or `jit` compiles again.
        new = self._jax.device_put(np.asarray(rate, old.dtype), sharding)
        self._state[place.part][place.position] = new
        _internals.set_in_jax_state(self.model, place.position, new)

    def start_recording(self, size: int, patches: Patches) -> Recording:
        jnp = self._jax.numpy
        rows = keras.Variable(np.zeros((size, 2), np.float32), trainable=False)
        has_metrics = bool(self.model.metrics)  # A model may list its own metrics, or none.
        if has_metrics:
            _internals.pass_through_jax_steps(self.model, rows, patches)

        def record(value: Any, weight: object) -> None:
            row = jnp.array([[jnp.mean(value), 1]], jnp.float32)
            rows.assign(jnp.concatenate([rows.value[1:], row]))

        def read() -> list[float | None]:
            recorded = self.read(rows).tolist() if has_metrics else []
            return [value if is_written else None for value, is_written in recorded]

        return Recording(record, read)

    def _place_in_state(self, variable: Variable) -> _Place | None:
        """None if the variable itself holds its value."""
        if not self._state or not _internals.are_values_in_jax_state(self.model):
            return None
        if id(variable) not in self._places:
            parts = self.model.optimizer.variables, self.model.metrics_variables
            self._places = {
                id(listed): _Place(part, position)
                for part, variables in enumerate(parts)
                for position, listed in enumerate(variables)
            }
        return self._places[id(variable)]


def backend_for(model: Model) -> Backend:
    kind = {"tensorflow": TensorFlow, "jax": Jax, "torch": Backend}[backend_of(model)]
    return kind(model)
