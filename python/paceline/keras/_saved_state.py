"""Carrying a Scheduler's state inside a model's own saved files.

Keras saves and loads the parts of a model that it finds as attributes, so every Model is given one,
a `Slot`. It writes nothing unless a Scheduler has run, and a file that holds it still loads where
paceline is not installed.
"""

import contextlib
import json
from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

import numpy as np

from paceline._driver.own_rate import Overwrite
from paceline.keras import _internals
from paceline.keras._backends import backend_for
from paceline.keras._flavours import Model, keras_of, loaded_kerases


class LatestFit(Protocol):
    def state(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Slot:
    """The state that a model was loaded with, or else that of the Scheduler that ran it last."""

    def __init__(self) -> None:
        self.name = None  # With a name, Keras would write an empty group into every file.
        self.loaded: str | None = None  # As JSON.
        self.latest_fit: LatestFit | None = None
        self.loaded_rate: Overwrite | None = None  # If a load has replaced the optimizer's rate.

    def serialize(self) -> str:
        if self.loaded or self.latest_fit is None:
            return self.loaded or ""
        return json.dumps(self.latest_fit.state())

    def deserialize(self, text: str | bytes) -> None:
        self.loaded = (text.decode() if isinstance(text, bytes) else text) or None

    def save_own_variables(self, store: MutableMapping[str, object]) -> None:
        text = self.serialize()
        if text:
            store["0"] = np.frombuffer(text.encode(), np.uint8)

    def load_own_variables(self, store: MutableMapping[str, object]) -> None:
        has_state = "0" in list(store.keys())
        self.deserialize(np.asarray(store["0"]).tobytes() if has_state else "")


def slot_of(model: Model) -> Slot:
    _internals.equip_models(keras_of(model), Slot, noting_loaded_rate)  # tf-keras may be new.
    slot: Slot = _internals.slot_in(model)
    return slot


@contextlib.contextmanager
def noting_loaded_rate(model: Model) -> Iterator[None]:
    """A plan's `lr` is the rate that the model was compiled with, whatever is loaded into it."""
    before = _rate_of(model)
    yield
    after = _rate_of(model)
    if before is None or after is None or after == before:
        return
    slot = slot_of(model)
    earlier = slot.loaded_rate
    if earlier is not None and earlier.written == before:  # This is a second load.
        slot.loaded_rate = Overwrite(earlier.own, after)
    else:
        slot.loaded_rate = Overwrite(before, after)


def note_rate_from_file(model: Model) -> None:
    """For an optimizer that was built from a file, which holds only the last rate that was used."""
    rate = _rate_of(model)
    if rate is not None:
        slot_of(model).loaded_rate = Overwrite(None, rate)


def _rate_of(model: Model) -> float | None:
    """None wherever it cannot be read: this must never keep a model from loading."""
    try:
        if _internals.has_settable_rate(model.optimizer):
            return backend_for(model).read_rate()
    except Exception:
        return None
    return None


for _flavour in loaded_kerases():
    _internals.equip_models(_flavour, Slot, noting_loaded_rate)
