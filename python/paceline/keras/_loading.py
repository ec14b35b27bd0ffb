"""Loading a whole HDF5 model, ready to train on."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import keras

from paceline.keras import _hdf5, _internals
from paceline.keras._flavours import Model, Optimizer, default_keras
from paceline.keras._optimizer_state import load_optimizer_weights
from paceline.keras._saved_state import note_rate_from_file

_CustomObjects = Mapping[str, Any]


def load_model(
    filepath: _hdf5.Source,
    custom_objects: _CustomObjects | None = None,
    optimizer_name: str | None = None,
) -> Model:
    """Rebuild, compile and restore the model in an HDF5 file, its optimizer's state included.

    The model is tf-keras's if TF_USE_LEGACY_KERAS is 1, and otherwise Keras 3's. An optimizer that
    has `register_layers`, as K-FAC does, is given the model. As with Keras's own loader, open only
    files that you trust.

    K-FAC models load without `custom_objects`. kfac 0.2.4 needs `pip install --no-deps kfac` beside
    `tensorflow-probability==0.25.0 decorator dm-tree attrs`, with TF_USE_LEGACY_KERAS=1 and eager
    execution turned off. To train a new one, first set `kfac.keras.optimizers.backend` to
    `tf_keras.src.backend`. With `adaptive=True` it has no rate to set.

    Args:
        filepath: A path, or an open `h5py.File`, which stays open.
        custom_objects: The classes and functions of your own that the file names, by name.
        optimizer_name: A new name for the optimizer.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile("adam", "mse")
    >>> _ = model.train_on_batch(*[keras.ops.ones((1, 1))] * 2)
    >>> model.save("model.h5")
    >>> int(load_model("model.h5").optimizer.iterations)
    1
    """
    with _hdf5.opened(filepath) as file:
        config = _hdf5.training_config(file)
        if config is None:
            raise ValueError(
                "the file has no training config, because the model was saved before it was "
                "compiled, or only its weights were. Load it with Keras, and compile it"
            )
        known = dict(custom_objects or {})
        if _hdf5.optimizer_class(config) == "Kfac" and "Kfac" not in known:
            known["Kfac"] = _kfac_class()
        flavour = default_keras()
        with flavour.utils.custom_object_scope(known):
            model = _internals.read_hdf5_model(flavour, file, known)
            arguments = _losses_and_metrics(flavour, config, known)
            arguments["optimizer"] = _build_optimizer(flavour, config, known, optimizer_name)
            model.compile(**arguments)
        if hasattr(model.optimizer, "register_layers"):
            model.optimizer.register_layers(model)
        load_optimizer_weights(model, file)
    note_rate_from_file(model)
    return model


def _losses_and_metrics(
    flavour: ModuleType, config: dict[str, Any], known: _CustomObjects
) -> dict[str, Any]:
    """As arguments of `compile`."""
    # Keras might fail on the saved optimizer, so it is shown a plain one.
    readable = {"loss_weights": None, **config}
    readable["loss"] = _with_full_names(config.get("loss"))
    readable["optimizer_config"] = {"class_name": "SGD", "config": {}}
    try:
        arguments = _internals.read_compile_arguments(flavour, readable, known)
        _resolve_names(flavour, arguments, known)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "cannot rebuild the saved loss or metrics. Pass any of your own in "
            f"custom_objects. Keras said: {error}"
        ) from error
    for name in "metrics", "weighted_metrics":
        # Keras 2 saves a list for each output, which Keras 3.6 refuses if there is only one.
        by_output = arguments[name]
        if isinstance(by_output, list) and len(by_output) == 1 and isinstance(by_output[0], list):
            arguments[name] = by_output[0]
    if _hdf5.optimizer_class(config) == "Kfac":
        arguments["loss"] = config["loss"]  # It tells losses apart by their names.
    return arguments


def _with_full_names(loss: object) -> object:
    """Keras 3.12 cannot read a loss's short name from a file. Each output may have its own."""
    if isinstance(loss, list):
        return [_with_full_names(item) for item in loss]
    if isinstance(loss, dict) and "class_name" not in loss:
        return {output: _with_full_names(item) for output, item in loss.items()}
    is_short = isinstance(loss, str) and loss.lower() in ("mse", "mae", "mape", "msle", "kld")
    return keras.losses.get(loss).__name__ if is_short else loss


def _resolve_names(flavour: ModuleType, arguments: dict[str, Any], known: _CustomObjects) -> None:
    """Keras leaves some functions as names, which would fail only at the first update."""
    for loss in keras.tree.flatten(arguments["loss"]):
        if isinstance(loss, str):
            flavour.losses.get(loss)
    functions = {**vars(keras.metrics), **keras.utils.get_custom_objects(), **known}
    for metric in keras.tree.flatten([arguments["metrics"], arguments["weighted_metrics"]]):
        _internals.resolve_metric_function(metric, functions)


def _build_optimizer(
    flavour: ModuleType, config: dict[str, Any], known: _CustomObjects, name: str | None
) -> Optimizer:
    optimizer_class = _find_optimizer_class(flavour, config, known)
    settings = dict(config["optimizer_config"]["config"])
    if "lr" in settings:
        settings["learning_rate"] = settings.pop("lr")
    if issubclass(optimizer_class, keras.optimizers.Optimizer):
        _convert_to_keras_3(settings)
    if name is not None:
        settings["name"] = name
    return optimizer_class.from_config(settings)


def _find_optimizer_class(
    flavour: ModuleType, config: dict[str, Any], known: _CustomObjects
) -> type[Optimizer]:
    saved = config["optimizer_config"]
    class_name = _hdf5.optimizer_class(config)
    # Keras 2's own optimizers have `decay`, and tf-keras keeps them as the legacy ones.
    is_old = "decay" in saved["config"] or "schedule_decay" in saved["config"]
    family = flavour.optimizers.legacy if is_old and flavour is not keras else flavour.optimizers
    registered = {**flavour.utils.get_custom_objects(), **known}
    found: Any = (
        registered.get(saved["class_name"])
        or registered.get(class_name)
        or getattr(family, class_name, None)
        or getattr(flavour.mixed_precision, class_name, None)
    )
    if not hasattr(found, "from_config"):
        raise ValueError(f"unknown optimizer {class_name!r}: pass its class in custom_objects")
    optimizer_class: type[Optimizer] = found
    return optimizer_class


def _convert_to_keras_3(settings: dict[str, Any]) -> None:
    """Rewrite an older optimizer's settings as Keras 3 takes them."""
    for key in "jit_compile", "is_legacy_optimizer", "schedule_decay":
        settings.pop(key, None)
    decay = settings.pop("decay", 0)
    if decay:
        schedule = keras.optimizers.schedules.InverseTimeDecay(settings["learning_rate"], 1, decay)
        settings["learning_rate"] = schedule


def _kfac_class() -> object:
    if default_keras() is keras:
        raise ValueError("K-FAC needs tf-keras: set TF_USE_LEGACY_KERAS=1 before starting Python")
    try:
        optimizers = importlib.import_module("kfac.python.keras.optimizers")
    except ImportError as error:
        raise ImportError(f"the model's optimizer needs the kfac package: {error}") from error
    _internals.give_kfac_its_backend(optimizers)
    return optimizers.Kfac
