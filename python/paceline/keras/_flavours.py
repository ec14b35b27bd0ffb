"""Telling Keras 3 from tf-keras, which may both be loaded in one process."""

import importlib
import os
import sys
from typing import Any

import keras


def default_keras() -> Any:
    """The one that `tf.keras` means."""
    legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return importlib.import_module("tf_keras") if legacy else keras


def loaded_kerases() -> list[Any]:
    default_keras()
    return [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]


def is_tf_keras(thing: object) -> bool:
    return any(base.__module__.startswith("tf_keras.") for base in type(thing).__mro__)


def keras_of(thing: object) -> Any:
    return sys.modules["tf_keras"] if is_tf_keras(thing) else keras


def backend_of(thing: object) -> str:
    return "tensorflow" if is_tf_keras(thing) else str(keras.backend.backend())


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, whose own rate is a dummy."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def has_settable_rate(optimizer: Any) -> bool:
    """False for a rate that is a schedule or a function, and for K-FAC in adaptive mode."""
    optimizer = innermost(optimizer)
    if "learning_rate" not in getattr(optimizer, "mutable_hyperparameters", ["learning_rate"]):
        return False
    hypers = getattr(optimizer, "_hyper", None)  # Where Keras 2's optimizers keep it.
    return not callable(hypers["learning_rate"] if hypers else optimizer._learning_rate)
