"""Restoring an optimizer from an HDF5 model file, whichever Keras wrote it.

After a counter, and in Keras 3 the rate, come the slots: one per trainable weight for each role,
such as Adam's m and v. Keras 2 and the legacy optimizers list them role by role. The newer ones
alternate between some of the roles.
"""

import re
import warnings
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.keras import _hdf5, _internals
from paceline.keras._flavours import Model, Optimizer, Variable, innermost, is_tf_keras, keras_of
from paceline.keras._saved_state import noting_loaded_rate

_Slot = TypeVar("_Slot")
_Array = NDArray[Any]

# The optimizers whose slots mean the same in every version, and how many of their first roles the
# newer versions alternate between.
_ALTERNATING = {
    "SGD": 1,
    "RMSprop": 1,
    "Adagrad": 1,
    "Adam": 2,
    "AdamW": 2,
    "Adamax": 2,
    "Adadelta": 2,
}


class _MismatchError(Exception):
    """The saved state does not fit the optimizer. The message completes "because ..."."""


def load_optimizer_weights(model: Model, path: _hdf5.Source) -> None:
    """Restore a compiled model's optimizer, and its rate, from an HDF5 model file.

    The next update is then the one that the saved run would have made. With no saved state this
    does nothing. If the state does not fit, it warns and leaves the optimizer as it was.

    SGD, RMSprop, Adagrad, Adadelta, Adam, AdamW and Adamax carry over between all versions from
    Keras 2.0 to 3, and other optimizers within one generation. It is tested on files that Keras 3,
    tf-keras and Keras 2.4 wrote, and on files rearranged as Keras 2.0 to 2.2 order them.

    Args:
        model: A compiled model with the same weights and the same kind of optimizer.
        path: A path, or an open `h5py.File`, which stays open.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile("adam", "mse")
    >>> _ = model.train_on_batch(*[keras.ops.ones((1, 1))] * 2)
    >>> model.save("model.h5")
    >>> model.compile("adam", "mse")
    >>> load_optimizer_weights(model, "model.h5")
    >>> int(model.optimizer.iterations)
    1
    """
    with _hdf5.opened(path) as file:
        group = file.get("optimizer_weights")
        names = [] if group is None else _hdf5.names_in(group, "weight_names")
        if not names:
            return
        if getattr(model, "optimizer", None) is None:
            raise ValueError("the model has no optimizer to restore: compile it first")
        config = _hdf5.training_config(file)
        try:
            _check_class(model.optimizer, config)
            pairs = _match(model, file, names, [np.asarray(group[name]) for name in names])
        except _MismatchError as mismatch:
            message = f"The saved optimizer state was not loaded, because {mismatch}"
            warnings.warn(message, stacklevel=2)
            return
    for variable, value in pairs:
        _assign(model, variable, value)
    settings = config["optimizer_config"]["config"] if config else {}
    rate = settings.get("learning_rate", settings.get("lr"))
    if isinstance(rate, float) and _internals.has_settable_rate(model.optimizer):
        with noting_loaded_rate(model):
            _assign(model, innermost(model.optimizer).learning_rate, np.asarray(rate))


def _assign(model: Model, variable: Variable, value: _Array) -> None:
    if is_tf_keras(model):
        keras_of(model).backend.set_value(variable, value)
    else:
        variable.assign(value.astype(variable.dtype))


def _check_class(optimizer: Optimizer, config: dict[str, Any] | None) -> None:
    if config is None:
        return
    saved = _hdf5.optimizer_class(config)
    own_classes = [*type(optimizer).__mro__, type(innermost(optimizer))]
    if saved not in [own.__name__ for own in own_classes]:
        raise _MismatchError(f"it is {saved}'s, and the model has {type(optimizer).__name__}")


def _built_variables(model: Model) -> list[Variable]:
    optimizer = model.optimizer
    if _internals.is_legacy_optimizer(optimizer):
        _internals.make_legacy_slots(model)
        return list(optimizer.weights)
    if not getattr(optimizer, "built", False):
        optimizer.build(model.trainable_variables)
    return list(optimizer.variables)


def _match(
    model: Model, file: _hdf5.File, names: list[str], values: list[_Array]
) -> list[tuple[Variable, _Array]]:
    """Each of the optimizer's variables, with its saved value."""
    variables = _built_variables(model)
    is_new = not _internals.is_legacy_optimizer(model.optimizer)
    was_new = re.search(r"(^|/)iteration(:0)?$", names[0]) is not None
    has_counter = values[0].ndim == 0  # Keras 2.2's RMSprop has none.
    slots = variables[1 + _has_rate([_name_of(variable) for variable in variables]) :]
    saved = values[has_counter + _has_rate(names) :]

    if type(model.optimizer).__name__ in _ALTERNATING:
        slots, saved = _in_same_order(model, file, slots, saved, is_new=is_new, was_new=was_new)
    elif was_new != is_new:
        known = ", ".join(_ALTERNATING)
        raise _MismatchError(f"another generation of Keras wrote it, and only {known} carry over")
    _check_shapes(slots, saved)
    counter = [(variables[0], values[0])] if has_counter else []
    return counter + list(zip(slots, saved, strict=True))


def _in_same_order(
    model: Model,
    file: _hdf5.File,
    slots: list[Variable],
    saved: list[_Array],
    *,
    is_new: bool,
    was_new: bool,
) -> tuple[list[Variable], list[_Array]]:
    """Both role by role, and in the saved order of the weights."""
    class_name = type(model.optimizer).__name__
    alternating = _ALTERNATING[class_name]
    order = _saved_order(model, file)
    own_roles = _by_role(slots, len(order), alternating if is_new else 1)
    saved_roles = _by_role(saved, len(order), alternating if was_new else 1)
    # Some versions keep momenta for an SGD that has no momentum, or stubs for Adam's amsgrad.
    settings = model.optimizer.get_config()
    if class_name == "SGD" and not settings["momentum"]:
        return [], []
    has_only_stubs = all(value.size == 1 for value in saved[2 * len(order) :])
    if settings.get("amsgrad") is False and has_only_stubs:
        saved_roles = saved_roles[:2]
    ordered_slots = [role[index] for role in own_roles for index in order]
    return ordered_slots, [value for role in saved_roles for value in role]


def _check_shapes(slots: list[Variable], saved: list[_Array]) -> None:
    if len(slots) != len(saved):
        raise _MismatchError(f"it has {len(saved)} slots, and the optimizer has {len(slots)}")
    for variable, value in zip(slots, saved, strict=True):
        if tuple(variable.shape) != value.shape:
            raise _MismatchError(
                f"{_name_of(variable)} has the shape {tuple(variable.shape)}, and its saved value "
                f"{value.shape}"
            )


def _name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))


def _has_rate(names: list[str]) -> bool:
    return len(names) > 1 and names[1].endswith("learning_rate")


def _by_role(slots: list[_Slot], weight_count: int, alternating: int) -> list[list[_Slot]]:
    """One list per role, each in the order of the weights."""
    if not slots:
        return []
    mixed_count = weight_count * alternating
    if weight_count == 0 or len(slots) % weight_count or len(slots) < mixed_count:
        raise _MismatchError(
            f"{len(slots)} slots do not fit the model's {weight_count} trainable weights"
        )
    roles = [slots[role:mixed_count:alternating] for role in range(alternating)]
    for start in range(mixed_count, len(slots), weight_count):
        roles.append(slots[start : start + weight_count])
    return roles


def _saved_order(model: Model, file: _hdf5.File) -> list[int]:
    """For each slot of a saved role, the index of its weight among the trainable ones."""
    saved_names = _saved_weight_names(model, file)
    if len(saved_names) != len(model.trainable_weights):
        return list(range(len(model.trainable_weights)))
    version_text = _hdf5.text_of(file.attrs.get("keras_version", 3))
    version = [int(number) for number in re.findall(r"\d+", version_text)]
    if version[:3] <= [2, 0, 5]:  # These sorted the weights by name before they made their slots.
        return sorted(saved_names, key=saved_names.__getitem__)
    return list(saved_names)


def _saved_weight_names(model: Model, file: _hdf5.File) -> dict[int, str]:
    """By each weight's index among the trainable ones, in the order of the file."""
    group = file.get("model_weights", file)
    names_by_layer = {}
    for layer_name in _hdf5.names_in(group, "layer_names"):
        names = _hdf5.names_in(group[layer_name], "weight_names")
        if names:
            names_by_layer[layer_name] = names

    layers = {layer.name: layer for layer in model.layers if layer.weights}
    # As in `load_weights`, layers go by position unless their names are the saved ones.
    if layers.keys() == names_by_layer.keys():
        layers = {name: layers[name] for name in names_by_layer}

    index_of = {id(weight): index for index, weight in enumerate(model.trainable_weights)}
    saved_names = {}
    for layer, names in zip(layers.values(), names_by_layer.values(), strict=False):
        weights = layer.trainable_weights + layer.non_trainable_weights
        for weight, name in zip(weights, names, strict=False):
            if id(weight) in index_of:
                saved_names[index_of[id(weight)]] = name
    return saved_names
