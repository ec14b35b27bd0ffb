"""Restoring an optimizer from an HDF5 model file, whichever Keras wrote it.

After a counter, and in Keras 3 the rate, come the slots: one per trainable weight for each role,
such as Adam's m and v. Keras 2 and the legacy optimizers list them role by role. The newer ones
alternate between some of the roles.
"""

import re
import warnings
from typing import Any, TypeVar

import numpy as np

from paceline.keras import _hdf5
from paceline.keras._flavours import has_settable_rate, innermost, is_tf_keras, keras_of
from paceline.keras._saved_state import noting_loaded_rate

T = TypeVar("T")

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
    pass


def load_optimizer_weights(model: Any, path: _hdf5.Source) -> None:
    """Restore a compiled model's optimizer, and its rate, from an HDF5 model file.

    The next update is then the one that the saved run would have made. With no saved state this
    does nothing. If the state does not fit, it warns and leaves the optimizer as it was.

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
    if isinstance(rate, float) and has_settable_rate(model.optimizer):
        with noting_loaded_rate(model):
            _assign(model, innermost(model.optimizer).learning_rate, np.asarray(rate))


def _assign(model: Any, variable: Any, value: Any) -> None:
    if is_tf_keras(model):
        keras_of(model).backend.set_value(variable, value)
    else:
        variable.assign(value.astype(variable.dtype))


def _check_class(optimizer: Any, config: dict[str, Any] | None) -> None:
    own = {base.__name__ for base in (*type(optimizer).__mro__, type(innermost(optimizer)))}
    if config is not None and (saved := _hdf5.optimizer_class(config)) not in own:
        raise _MismatchError(f"it is {saved}'s, and the model has {type(optimizer).__name__}")


def _built_variables(model: Any) -> tuple[list[Any], bool]:
    """The optimizer's variables, and whether it is of the newer kind."""
    optimizer = model.optimizer
    if not hasattr(innermost(optimizer), "_hyper"):
        if not getattr(optimizer, "built", False):
            optimizer.build(model.trainable_variables)
        return list(optimizer.variables), True
    if hasattr(model, "_make_train_function"):  # TensorFlow 1 graph mode, which K-FAC needs.
        model._make_train_function()
    else:
        optimizer._create_all_weights(model.trainable_variables)
    return list(optimizer.weights), False


def _match(model: Any, file: Any, names: list[str], values: list[Any]) -> list[tuple[Any, Any]]:
    variables, is_new = _built_variables(model)
    was_new = re.search(r"(^|/)iteration(:0)?$", names[0]) is not None
    alternating = _ALTERNATING.get(type(model.optimizer).__name__)
    # What stands before the slots: a counter (but not in Keras 2.2's RMSprop), and maybe the rate.
    saved_head = int(values[0].ndim == 0) + _has_rate(names)
    own_head = 1 + _has_rate([getattr(each, "path", each.name) for each in variables])
    pairs = [(variables[0], values[0])] if values[0].ndim == 0 else []
    slots, saved = variables[own_head:], values[saved_head:]

    if alternating is not None:
        order = _saved_order(model, file)
        own_roles = _by_role(slots, len(order), alternating if is_new else 1)
        saved_roles = _by_role(saved, len(order), alternating if was_new else 1)
        # Some versions keep momenta for an SGD that has no momentum, or stubs for Adam's amsgrad.
        settings = model.optimizer.get_config()
        if type(model.optimizer).__name__ == "SGD" and not settings["momentum"]:
            own_roles = saved_roles = []
        elif settings.get("amsgrad") is False and all(v.size == 1 for v in saved[2 * len(order) :]):
            saved_roles = saved_roles[:2]
        slots = [role[i] for role in own_roles for i in order]
        saved = [value for role in saved_roles for value in role]
    elif was_new != is_new:
        known = ", ".join(_ALTERNATING)
        raise _MismatchError(f"another generation of Keras wrote it, and only {known} carry over")

    if len(slots) != len(saved):
        raise _MismatchError(f"it has {len(saved)} slots, and the optimizer has {len(slots)}")
    for variable, value in zip(slots, saved, strict=True):
        if tuple(variable.shape) != value.shape:
            raise _MismatchError(
                f"{getattr(variable, 'path', variable.name)} has the shape "
                f"{tuple(variable.shape)}, and its saved value {value.shape}"
            )
    return pairs + list(zip(slots, saved, strict=True))


def _has_rate(names: list[str]) -> bool:
    return len(names) > 1 and names[1].endswith("learning_rate")


def _by_role(slots: list[T], weights: int, alternating: int) -> list[list[T]]:
    """One list per role, each in the order of the weights."""
    if not slots:
        return []
    mixed = weights * alternating
    if weights == 0 or len(slots) % weights or len(slots) < mixed:
        raise _MismatchError(
            f"{len(slots)} slots do not fit the model's {weights} trainable weights"
        )
    roles = [slots[role:mixed:alternating] for role in range(alternating)]
    return roles + [slots[start : start + weights] for start in range(mixed, len(slots), weights)]


def _saved_order(model: Any, file: Any) -> list[int]:
    """For each slot of a saved role, the index of its weight among the trainable ones."""
    index_of = {id(weight): i for i, weight in enumerate(model.trainable_weights)}
    group = file.get("model_weights", file)
    saved = {
        name: _hdf5.names_in(group[name], "weight_names")
        for name in _hdf5.names_in(group, "layer_names")
    }
    saved = {name: weights for name, weights in saved.items() if weights}
    layers = {layer.name: layer for layer in model.layers if layer.weights}
    # As in load_weights, layers go by position unless their names are the saved ones.
    in_order = (
        [layers[name] for name in saved] if layers.keys() == saved.keys() else layers.values()
    )
    named = {
        index_of[id(weight)]: name
        for layer, names in zip(in_order, saved.values(), strict=False)
        for weight, name in zip(
            layer.trainable_weights + layer.non_trainable_weights, names, strict=False
        )
        if id(weight) in index_of
    }
    if len(named) != len(index_of):
        return list(range(len(index_of)))
    version = [
        int(n) for n in re.findall(r"\d+", _hdf5.text_of(file.attrs.get("keras_version", 3)))
    ]
    # Up to 2.0.5, Keras sorted the weights by name before it made their slots.
    return sorted(named, key=named.__getitem__) if version[:3] <= [2, 0, 5] else list(named)
