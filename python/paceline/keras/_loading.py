"""Loading a whole HDF5 model, ready to train on."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import keras

from paceline.keras import _hdf5
from paceline.keras._flavours import default_keras
from paceline.keras._optimizer_state import load_optimizer_weights
from paceline.keras._saved_state import note_rate_from_file


def load_model(
    filepath: _hdf5.Source,
    custom_objects: Mapping[str, Any] | None = None,
    optimizer_name: str | None = None,
) -> Any:
    """Rebuild, compile and restore the model in an HDF5 file, its optimizer's state included.

    `filepath` is a path, or an open `h5py.File`, which stays open. An optimizer that has
    `register_layers`, as K-FAC does, is given the model; `optimizer_name` renames it. The model is
    tf-keras's if TF_USE_LEGACY_KERAS is 1, and otherwise Keras 3's.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile("adam", "mse")
    >>> _ = model.train_on_batch(*[keras.ops.ones((1, 1))] * 2)
    >>> model.save("model.h5")
    >>> int(load_model("model.h5").optimizer.iterations)
    1
    """
    with _hdf5.opened(filepath) as file:
        if (config := _hdf5.training_config(file)) is None:
            raise ValueError(
                "the file has no training config, because the model was saved before it was "
                "compiled, or only its weights were. Load it with Keras, and compile it"
            )
        known = dict(custom_objects or {})
        if _hdf5.optimizer_class(config) == "Kfac" and "Kfac" not in known:
            known["Kfac"] = _kfac_class()
        flavour = default_keras()
        # Neither flavour has a public way to read an open file or a training config.
        if flavour is keras:
            from keras.src.legacy.saving import legacy_h5_format as reader, saving_utils
        else:
            from tf_keras.src.saving.legacy import hdf5_format as reader, saving_utils

        with flavour.utils.custom_object_scope(known):
            model = reader.load_model_from_hdf5(file, known, compile=False)
            stand_in = {"optimizer_config": {"class_name": "SGD", "config": {}}}
            try:
                arguments = saving_utils.compile_args_from_training_config(
                    {"loss_weights": None, **config, **stand_in}, known
                )
                _resolve_names(flavour, arguments, known)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    "cannot rebuild the saved loss or metrics. Pass any of your own in "
                    f"custom_objects. Keras said: {error}"
                ) from error
            arguments["optimizer"] = _build_optimizer(flavour, config, known, optimizer_name)
            if _hdf5.optimizer_class(config) == "Kfac":
                arguments["loss"] = config["loss"]  # It tells losses apart by their names.
            model.compile(**arguments)
        if hasattr(model.optimizer, "register_layers"):
            model.optimizer.register_layers(model)
        load_optimizer_weights(model, file)
    note_rate_from_file(model)
    return model


def _resolve_names(flavour: Any, arguments: dict[str, Any], known: dict[str, Any]) -> None:
    """Keras leaves some functions as names, which would fail only at the first update."""
    for loss in keras.tree.flatten(arguments["loss"]):
        if isinstance(loss, str):
            flavour.losses.get(loss)
    for metric in keras.tree.flatten([arguments["metrics"], arguments["weighted_metrics"]]):
        if isinstance(name := getattr(metric, "_fn", None), str):  # From Keras 2, in Keras 3.
            registered = {**vars(keras.metrics), **keras.utils.get_custom_objects(), **known}
            if not callable(registered.get(name)):
                raise ValueError(f"unknown metric function {name!r}")
            metric._fn = registered[name]


def _build_optimizer(
    flavour: Any, config: dict[str, Any], known: dict[str, Any], name: str | None
) -> Any:
    saved = config["optimizer_config"]
    class_name, settings = _hdf5.optimizer_class(config), dict(saved["config"])
    # Keras 2's own optimizers have `decay`, and tf-keras keeps them as the legacy ones.
    is_old = "decay" in settings or "schedule_decay" in settings
    family = flavour.optimizers.legacy if is_old and flavour is not keras else flavour.optimizers
    registered = {**flavour.utils.get_custom_objects(), **known}
    kind: Any = registered.get(saved["class_name"]) or registered.get(class_name)
    if kind is None:
        kind = getattr(family, class_name, None) or getattr(
            flavour.mixed_precision, class_name, None
        )
    if not hasattr(kind, "from_config"):
        raise ValueError(f"unknown optimizer {class_name!r}: pass its class in custom_objects")
    if "lr" in settings:
        settings["learning_rate"] = settings.pop("lr")
    if issubclass(kind, keras.optimizers.Optimizer):
        _modernise(settings)
    if name is not None:
        settings["name"] = name
    return kind.from_config(settings)


def _modernise(settings: dict[str, Any]) -> None:
    """Rewrite older optimizers' settings as Keras 3 takes them."""
    for key in "jit_compile", "is_legacy_optimizer", "schedule_decay":
        settings.pop(key, None)
    if decay := settings.pop("decay", 0):
        schedule = keras.optimizers.schedules.InverseTimeDecay(settings["learning_rate"], 1, decay)
        settings["learning_rate"] = schedule


def _kfac_class() -> Any:
    if default_keras() is keras:
        raise ValueError("K-FAC needs tf-keras: set TF_USE_LEGACY_KERAS=1 before starting Python")
    try:
        optimizers: Any = importlib.import_module("kfac.python.keras.optimizers")
    except ImportError as error:
        raise ImportError(f"the model's optimizer needs the kfac package: {error}") from error
    optimizers.backend = sys.modules["tf_keras.src.backend"]  # It imports a copy that is unused.
    return optimizers.Kfac
