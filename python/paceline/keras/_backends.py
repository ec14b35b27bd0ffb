"""Reading and writing a few variables in the middle of `fit`, cheaply, on each backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from paceline.keras._flavours import backend_of, innermost, is_tf_keras, keras_of


class Recording(NamedTuple):
    """The latest values that a tracker, such as the loss's, was given inside training steps."""

    record: Callable[[Any, Any], None]  # Takes a batch's value and its weight.
    read: Callable[[], list[float | None]]  # Oldest first. None stands for one never recorded.
    stop: Callable[[], None] = lambda: None


class Backend:
    """Keras 3 on torch, whose steps run eagerly; and the base for the others."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.optimizer = innermost(model.optimizer)

    def read(self, variable: Any) -> Any:
        return keras.ops.convert_to_numpy(variable)

    def read_rate(self) -> float:
        return float(self.read(self.optimizer.learning_rate))

    def logs_from(self, result: Any) -> Any:
        """Take what the train function has just returned."""
        return result

    def set_rate(self, rate: float) -> None:
        self.optimizer.learning_rate.value.data.fill_(rate)

    def result_of_no_update(self, arguments: tuple[Any, ...]) -> Any:
        """What the train function would return for these arguments if it did nothing."""
        return {}

    def start_recording(self, size: int) -> Recording:
        latest: list[Any] = []

        def record(value: Any, weight: Any) -> None:
            latest[:] = [*latest, keras.ops.stop_gradient(value)][-size:]

        return Recording(record, lambda: [float(keras.ops.mean(each)) for each in latest])


class TensorFlow(Backend):
    def __init__(self, model: Any) -> None:
        import tensorflow

        super().__init__(model)
        self._tf = tensorflow

    def read(self, variable: Any) -> Any:
        if is_tf_keras(self.model):
            return keras_of(self.model).backend.get_value(variable)
        return variable.numpy()

    def set_rate(self, rate: float) -> None:
        if is_tf_keras(self.model):
            keras_of(self.model).backend.set_value(self.optimizer.learning_rate, rate)
        else:
            self.optimizer.learning_rate.value.assign(rate, read_value=False)

    def start_recording(self, size: int) -> Recording:
        tf = self._tf
        with self.model.distribute_strategy.scope():  # Each replica has its own; a read adds them.
            rows = tf.Variable(
                tf.zeros((size, 2)),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

        def record(loss: Any, weight: Any) -> None:
            loss, weight = (tf.reduce_mean(tf.cast(each, tf.float32)) for each in (loss, weight))
            row = tf.stack([tf.math.multiply_no_nan(loss, weight), weight])
            rows.assign(tf.concat([tf.identity(rows)[1:], [row]], 0))

        def read() -> list[float | None]:
            return [total / weight if weight else None for total, weight in rows.numpy().tolist()]

        return Recording(record, read)


class Jax(Backend):
    """During `fit` the values live in a state that Keras passes from step to step.

    Copying it to the variables and back costs more than a small model's step, so single values are
    read and replaced in that state.
    """

    def __init__(self, model: Any) -> None:
        import jax

        super().__init__(model)
        self._jax = jax
        self._state: tuple[list[Any], ...] = ()
        self._places: dict[int, tuple[int, int]] = {}

    def logs_from(self, result: Any) -> Any:
        logs, state = result
        self._state = state[2:]  # The optimizer's values and the metrics'.
        return logs

    def result_of_no_update(self, arguments: tuple[Any, ...]) -> Any:
        return {}, arguments[0]

    def _live(self, variable: Any) -> tuple[list[Any], int] | None:
        """The list that holds the variable's value, and where; None if the variable holds it."""
        if not self._state or self.model._jax_state_synced:
            return None
        if id(variable) not in self._places:
            lists = self.model.optimizer.variables, self.model.metrics_variables
            self._places = {
                id(each): (kind, index)
                for kind, variables in enumerate(lists)
                for index, each in enumerate(variables)
            }
        kind, index = self._places[id(variable)]
        return self._state[kind], index

    def read(self, variable: Any) -> Any:
        live = self._live(variable)
        return np.asarray(variable.value if live is None else live[0][live[1]])

    def set_rate(self, rate: float) -> None:
        variable = self.optimizer.learning_rate
        if (live := self._live(variable)) is None:
            variable.assign(rate)
            return
        values, index = live
        old = values[index]
        placed = old.sharding if old.committed else None  # As it was, or `jit` compiles again.
        values[index] = self._jax.device_put(np.asarray(rate, old.dtype), placed)
        # A later callback's look at the model assigns the variables from this copy of the list.
        self.model._jax_state["optimizer_variables"][index] = values[index]

    def start_recording(self, size: int) -> Recording:
        jnp = self._jax.numpy
        # Only metrics' variables come out of a step. This one is not reset, logged or saved.
        rows = keras.Variable(np.zeros((size, 2), np.float32), trainable=False)
        # A model may list its own metrics, or none.
        held_in: list[Any] = next((metric._variables for metric in self.model.metrics), [])
        held_in.append(rows)
        has_metrics = bool(self.model.metrics)
        self._note_variables()

        def record(value: Any, weight: Any) -> None:
            row = jnp.array([[jnp.mean(value), 1]], jnp.float32)
            rows.assign(jnp.concatenate([rows.value[1:], row]))

        def read() -> list[float | None]:
            recorded = self.read(rows).tolist() if has_metrics else []
            return [value if is_written else None for value, is_written in recorded]

        def stop() -> None:
            held_in[:] = [each for each in held_in if each is not rows]
            self._note_variables()

        return Recording(record, read, stop)

    def _note_variables(self) -> None:
        self.model.test_function = None
        # Up to Keras 3.11, a fit lists where its variables lie before the callbacks begin.
        if hasattr(self.model, "_enforce_jax_state_sharding"):
            self.model._record_training_state_sharding_spec()


def backend_for(model: Any) -> Backend:
    return {"tensorflow": TensorFlow, "jax": Jax, "torch": Backend}[backend_of(model)](model)
