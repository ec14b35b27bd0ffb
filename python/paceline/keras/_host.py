"""What the driver may ask of a Keras model."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline._core import Event
from paceline._driver import Host
from paceline._driver.host import Ranks
from paceline.keras._flavours import backend_of


class KerasHost(Host):
    rolls_back = "itself"
    resume_advice = "Save the model as .keras, and import paceline.keras before loading it"

    def __init__(self, model: Callable[[], Any], on_restore: Callable[[], None]) -> None:
        """`model` gives the model with its variables current, which on JAX takes a copy."""
        self._model, self._on_restore = model, on_restore
        self._hosts = None
        if backend_of(model()) == "jax":
            from paceline._driver.jax_hosts import several_hosts

            self._hosts = several_hosts()

    def ranks(self) -> Ranks | None:
        return self._hosts

    def announce(self, event: Event, line: str | None) -> None:
        if line is not None and not (self._hosts and self._hosts.index):
            print(f"\n{line}")  # The progress bar's line is not finished.

    def snapshot_bytes(self) -> int:
        return sum(4 * math.prod(variable.shape) for variable in self._variables())

    def snapshot(self, old: Any) -> Any:
        model = self._model()
        if model.built and not getattr(model.optimizer, "built", False):
            with _scope_of(model):  # Its state has to be in the first snapshot too.
                getattr(model.optimizer, "build", len)(model.trainable_variables)
        return {id(variable): np.array(variable.numpy()) for variable in self._variables()}

    def restore(self, snapshot: Any) -> None:
        for variable in self._variables():
            held = snapshot.get(id(variable))  # A legacy optimizer makes its slots, as zeros, late.
            variable.assign(np.zeros_like(variable.numpy()) if held is None else held)
        self._on_restore()

    def _variables(self) -> list[Any]:
        model = self._model()
        own = model.optimizer.variables
        return [*model.weights, *(own() if callable(own) else own)]


def _scope_of(model: Any) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None else strategy.scope()
