"""Carrying a Scheduler's state inside a model's own saved files.

Keras saves and loads the parts of a model that it finds as attributes, so every Model is given one,
`_paceline`. It writes nothing unless a Scheduler has run, and a file that holds it still loads
where paceline is not installed.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline._support.callers import calling_instance
from paceline._support.ordering import with_savers_behind
from paceline.keras._flavours import is_tf_keras, keras_of, loaded_kerases


class Slot:
    """The state that a model was loaded with, or else that of the Scheduler that ran it last."""

    def __init__(self) -> None:
        self.name = None  # With a name, Keras would write an empty group into every file.
        self.loaded: str | None = None
        self.live: Callable[[], dict[str, Any]] | None = None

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


def run_before_savers(callback: Any, keras: Any) -> None:
    """Move the checkpoint callbacks behind `callback`, so that they save its latest decisions."""
    if (owner := calling_instance(keras.callbacks.CallbackList, within=5)) is None:
        if calling_instance(keras.Model, within=8) is not None:
            raise RuntimeError(
                f"Keras {keras.__version__} sets its callbacks up in a way that paceline does not "
                "know, so checkpoints might miss its latest decisions. Please report this"
            )
        return
    savers = keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint
    owner.callbacks = with_savers_behind(
        owner.callbacks, lambda each: each is callback, lambda each: isinstance(each, savers)
    )


for _each in loaded_kerases():
    _equip(_each)
