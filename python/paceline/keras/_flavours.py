"""Telling Keras 3 from tf-keras, which may both be loaded in one process."""

import importlib
import os
import sys
from types import ModuleType
from typing import TypeAlias

import keras

# Each also stands for tf-keras's class of the same name.
Model: TypeAlias = keras.Model
Layer: TypeAlias = keras.layers.Layer
Variable: TypeAlias = keras.Variable
Optimizer: TypeAlias = keras.optimizers.Optimizer
Metric: TypeAlias = keras.metrics.Metric
Callback: TypeAlias = keras.callbacks.Callback


def default_keras() -> ModuleType:
    """The one that `tf.keras` means."""
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return importlib.import_module("tf_keras" if is_legacy else "keras")


def loaded_kerases() -> list[ModuleType]:
    default_keras()  # This loads it.
    return [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]


def is_tf_keras(value: object) -> bool:
    return any(base.__module__.startswith("tf_keras.") for base in type(value).__mro__)


def keras_of(value: object) -> ModuleType:
    return sys.modules["tf_keras" if is_tf_keras(value) else "keras"]


def backend_of(value: object) -> str:
    return "tensorflow" if is_tf_keras(value) else str(keras.backend.backend())


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a LossScaleOptimizer, whose own rate is a dummy."""
    return getattr(optimizer, "inner_optimizer", optimizer)
