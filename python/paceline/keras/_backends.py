"""Reading and writing a few variables in the middle of `fit`, cheaply, on each backend."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from paceline.keras._flavours import backend_of, innermost, is_tf_keras, keras_of

# Records a batch's loss, with its weight, from inside a training step.
Recorder = Callable[[Any, Any], None]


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

    def start_recording(self, size: int) -> Recorder:
        """Make room for the latest `size` losses."""
        self._latest: list[Any] = []

        def record(loss: Any, weight: Any) -> None:
            self._latest = [*self._latest, keras.ops.stop_gradient(loss)][-size:]

        return record

    def recorded(self) -> list[float | None]:
        """The latest losses, oldest first. None stands for a place that was never written."""
        return [float(keras.ops.mean(loss)) for loss in self._latest]

    def stop_recording(self) -> None:
        """Give back what `start_recording` took."""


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

    def start_recording(self, size: int) -> Recorder:
        tf = self._tf
        with self.model.distribute_strategy.scope():  # Each replica has its own; a read adds them.
            rows = self._rows = tf.Variable(
                tf.zeros((size, 2)),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

        def record(loss: Any, weight: Any) -> None:
            loss, weight = (tf.reduce_mean(tf.cast(each, tf.float32)) for each in (loss, weight))
            row = tf.stack([tf.math.multiply_no_nan(loss, weight), weight])
            rows.assign(tf.concat([tf.identity(rows)[1:], [row]], 0))

        return record

    def recorded(self) -> list[float | None]:
        return [total / weight if weight else None for total, weight in self._rows.numpy().tolist()]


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

    def start_recording(self, size: int) -> Recorder:
        jnp = self._jax.numpy
        # Only metrics' variables come out of a step. This one is not reset, logged or saved.
        rows = self._rows = keras.Variable(np.zeros((size, 2), np.float32), trainable=False)
        # A model may list its own metrics, or none.
        self._held_in: list[Any] = next((metric._variables for metric in self.model.metrics), [])
        self._held_in.append(rows)
        self._has_metrics = bool(self.model.metrics)
        self._note_variables()

        def record(loss: Any, weight: Any) -> None:
            row = jnp.array([[jnp.mean(loss), 1]], jnp.float32)
            rows.assign(jnp.concatenate([rows.value[1:], row]))

        return record

    def recorded(self) -> list[float | None]:
        if not self._has_metrics:
            return []
        return [loss if written else None for loss, written in self.read(self._rows).tolist()]

    def stop_recording(self) -> None:
        self._held_in[:] = [each for each in self._held_in if each is not self._rows]
        self._note_variables()

    def _note_variables(self) -> None:
        self.model.test_function = None
        # Up to Keras 3.11, a fit lists where its variables lie before the callbacks begin.
        if hasattr(self.model, "_enforce_jax_state_sharding"):
            self.model._record_training_state_sharding_spec()


def backend_for(model: Any) -> Backend:
    return {"tensorflow": TensorFlow, "jax": Jax, "torch": Backend}[backend_of(model)](model)
