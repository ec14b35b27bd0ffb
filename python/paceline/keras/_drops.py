"""Dropping each update whose gradient is not finite, inside the compiled training step.

The optimizer gets gradients of 0, so only its momentum and its weight decay move the weights.
Batch normalisation keeps its statistics where the new ones are not finite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from paceline._support.patches import Patches
from paceline.keras import _internals
from paceline.keras._backends import Backend
from paceline.keras._flavours import Model, backend_of, is_tf_keras

Tensor = Any  # Of whichever backend.


class Drops:
    """Make it before the training step is traced."""

    def __init__(
        self, backend: Backend, size: int, is_training: Callable[[], bool], patches: Patches
    ) -> None:
        """It keeps the flags of the last `size` batches. The step acts only while `is_training`."""
        model = backend.model
        self._is_training = is_training
        self._ops = _ops_for(model)
        self._recording = backend.start_recording(size, patches)
        self._traced_flag: Tensor | None = None  # On JAX, until the end of the step.
        self._is_jax = backend_of(model) == "jax"

        # A loss scale has to see the overflows, and skips those updates itself.
        self.checks_gradients = model.optimizer is backend.optimizer
        if self.checks_gradients:
            _internals.filter_gradients(model.optimizer, self._zero_if_non_finite, patches)
        if self.checks_gradients and self._is_jax:
            _internals.after_jax_step(model, self._record_traced_flag, patches)
        for layer in _internals.all_layers(model):
            _internals.filter_moving_statistics(layer, self._keep_if_non_finite, patches)

    def latest(self) -> list[bool]:
        """Whether each of the last batches was dropped, oldest first."""
        return [bool(flag) for flag in self._recording.read() if flag is not None]

    def _zero_if_non_finite(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        present = [gradient for gradient in gradients if gradient is not None]
        if not present or not self._is_training():
            return gradients
        ops = self._ops
        # The squared norm, which must fit in Adam's moments.
        squares = [ops.sum(ops.square(ops.cast(_values_of(part), "float32"))) for part in present]
        is_finite = ops.isfinite(functools.reduce(ops.add, squares))
        flag = 1 - ops.cast(is_finite, "float32")
        if self._is_jax:  # The optimizer's scope would lose what is assigned here.
            self._traced_flag = flag
        else:
            self._recording.record(flag, 1)
        return [None if part is None else self._zero_unless(is_finite, part) for part in gradients]

    def _zero_unless(self, is_kept: Tensor, gradient: Tensor) -> Tensor:
        values = _values_of(gradient)
        kept = self._ops.where(is_kept, values, self._ops.zeros_like(values))
        if values is gradient:
            return kept
        return type(gradient)(kept, gradient.indices, gradient.dense_shape)

    def _record_traced_flag(self) -> None:
        if self._traced_flag is not None:
            self._recording.record(self._traced_flag, 1)
        self._traced_flag = None

    def _keep_if_non_finite(self, old: Tensor, new: Tensor) -> Tensor:
        if not self._is_training():
            return new
        ops = self._ops
        return ops.where(ops.isfinite(new), new, ops.cast(old, new.dtype))


def _values_of(gradient: Tensor) -> Tensor:
    """On TensorFlow, an embedding's gradient has only some rows."""
    return gradient.values if hasattr(gradient, "dense_shape") else gradient


def _ops_for(model: Model) -> Any:
    return _TensorFlowOps() if is_tf_keras(model) else keras.ops


class _TensorFlowOps:
    """Those of `keras.ops` that are used here. tf-keras may run beside any backend of Keras 3."""

    def __init__(self) -> None:
        import tensorflow as tf

        self.add = tf.add
        self.cast = tf.cast
        self.isfinite = tf.math.is_finite
        self.square = tf.square
        self.sum = tf.reduce_sum
        self.where = tf.where
        self.zeros_like = tf.zeros_like
