"""Carrying a Scheduler's state inside a model's own saved files.

Keras saves and loads the parts of a model that it finds as attributes, so every Model is given one,
`_paceline`. It writes nothing unless a Scheduler has run, and a file that holds it still loads
where paceline is not installed.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._support.callers import calling_instance
from paceline._support.ordering import with_savers_behind
from paceline.keras._backends import backend_for
from paceline.keras._flavours import has_settable_rate, is_tf_keras, keras_of, loaded_kerases


class LoadedRate(NamedTuple):
    """A load has replaced the optimizer's rate."""

    before: float | None  # None if the optimizer was built from the same file.
    after: float


class Slot:
    """The state that a model was loaded with, or else that of the Scheduler that ran it last."""

    def __init__(self) -> None:
        self.name = None  # With a name, Keras would write an empty group into every file.
        self.loaded: str | None = None
        self.live: Callable[[], dict[str, Any]] | None = None
        self.loaded_rate: LoadedRate | None = None

    def serialize(self) -> str:
        return self.loaded or ("" if self.live is None else json.dumps(self.live()))

    def deserialize(self, text: str | bytes) -> None:
        self.loaded = (text.decode() if isinstance(text, bytes) else text) or None

    def save_own_variables(self, store: Any) -> None:
        if text := self.serialize():
            store["0"] = np.frombuffer(text.encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        self.deserialize(np.asarray(store["0"]).tobytes() if "0" in list(store.keys()) else "")


@functools.cache
def _equip(keras: Any) -> None:
    # Only a few kinds of object are saved. A Loss is the one that a layer does not also track.
    saveable = type("Slot", (Slot, keras.losses.Loss), {})

    def slot(model: Any) -> Any:
        return vars(model).setdefault("_paceline", saveable())

    keras.Model._paceline = property(slot)
    load_weights = keras.Model.load_weights

    @functools.wraps(load_weights)
    def load_weights_noting_the_rate(model: Any, *args: Any, **kwargs: Any) -> Any:
        with noting_loaded_rate(model):
            return load_weights(model, *args, **kwargs)

    keras.Model.load_weights = load_weights_noting_the_rate


@contextlib.contextmanager
def noting_loaded_rate(model: Any) -> Iterator[None]:
    """A plan's `lr` is the rate that the model was compiled with, whatever is loaded into it."""
    before = _rate_of(model)
    yield
    if before is not None and (after := _rate_of(model)) not in (None, before):
        earlier = (slot := slot_of(model)).loaded_rate
        is_second = earlier is not None and earlier.after == before
        slot.loaded_rate = LoadedRate(
            earlier.before if earlier and is_second else before, after or 0
        )


def note_rate_from_file(model: Any) -> None:
    if (rate := _rate_of(model)) is not None:
        slot_of(model).loaded_rate = LoadedRate(None, rate)


def _rate_of(model: Any) -> float | None:
    """None wherever it cannot be read: this must never keep a model from loading."""
    try:
        return backend_for(model).read_rate() if has_settable_rate(model.optimizer) else None
    except Exception:
        return None


def slot_of(model: Any) -> Slot:
    _equip(keras_of(model))
    slot: Slot = model._paceline
    if is_tf_keras(model) and model._lookup_dependency("_paceline") is None:
        import tensorflow as tf

        class InCheckpoints(tf.train.experimental.PythonState):
            def serialize(self) -> str:
                return slot.serialize()

            def deserialize(self, string_value: str) -> None:
                slot.deserialize(string_value)

        model._track_trackable(InCheckpoints(), "_paceline")
    return slot


def run_before_savers(callback: Any, keras: Any) -> Any:
    """Move the checkpoint callbacks behind `callback`, so that they save its latest decisions.

    Returns the fit's `CallbackList`, or None outside a fit.
    """
    if (owner := calling_instance(keras.callbacks.CallbackList, within=5)) is None:
        if calling_instance(keras.Model, within=8) is not None:
            raise RuntimeError(
                f"Keras {keras.__version__} sets its callbacks up in a way that paceline does not "
                "know, so checkpoints might miss its latest decisions. Please report this"
            )
        return None
    savers = keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint
    owner.callbacks = with_savers_behind(
        owner.callbacks, lambda each: each is callback, lambda each: isinstance(each, savers)
    )
    return owner


for _each in loaded_kerases():
    _equip(_each)
