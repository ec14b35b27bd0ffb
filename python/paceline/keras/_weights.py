"""Copying a Keras model's variables to the host, and putting them back."""

import collections
import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Snapshot(NamedTuple):
    values: dict[int, Any]  # By each variable's id.
    others: list[Any]


class KerasWeights:
    def __init__(
        self, model: Callable[[], Any], also: Sequence[Any], on_restore: Callable[[], None]
    ) -> None:
        self._model, self._on_restore = model, on_restore
        self._named = [each for each in also if hasattr(each, "weights") or hasattr(each, "assign")]
        self._others = [each for each in also if not any(each is one for one in self._named)]
        for each in self._others:
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise TypeError(
                    "Snapshots: each of also must be a layer or a variable, or have state_dict and "
                    f"load_state_dict, got {type(each).__name__}"
                )
        self._non_finite_from_start: set[int] | None = None

    def snapshot_bytes(self) -> int:
        sizes = ((math.prod(each.shape), str(each.dtype)) for each in self._variables())
        return sum(
            size * (8 if "64" in dtype else 2 if "16" in dtype else 4) for size, dtype in sizes
        )

    def snapshot(self, reuse: Snapshot | None = None) -> Snapshot:
        if reuse is not None:
            reuse.values.clear()
        values = {id(each): np.array(each.numpy()) for each in self._variables()}
        return Snapshot(values, [copy.deepcopy(each.state_dict()) for each in self._others])

    def restore(self, snapshot: Snapshot) -> None:
        for variable in self._variables():
            held = snapshot.values.get(id(variable))  # A legacy optimizer makes its slots late.
            variable.assign(np.zeros_like(variable.numpy()) if held is None else held)
        for other, state in zip(self._others, snapshot.others, strict=True):
            other.load_state_dict(copy.deepcopy(state))
        self._model().reset_metrics()  # Or the epoch's logs would stay NaN.
        self._on_restore()

    def norm(self) -> float:
        """A variable that is not finite from the start, such as a mask, is left out."""
        model = self._model()
        trained = {id(each) for each in model.trainable_weights}
        with np.errstate(all="ignore"):
            floats = (each for each in self._weights() if "float" in str(each.dtype))
            norms = {id(each): float(np.linalg.norm(np.float64(each.numpy()))) for each in floats}
        if self._non_finite_from_start is None:
            self._non_finite_from_start = {n for n, v in norms.items() if not math.isfinite(v)}
        counted = {name: v for name, v in norms.items() if name not in self._non_finite_from_start}
        if not all(map(math.isfinite, counted.values())):
            return math.nan
        return math.hypot(*(norm for name, norm in counted.items() if name in trained))

    def norm_in(self, snapshot: Snapshot) -> float:
        held = (snapshot.values.get(id(each), 0) for each in self._model().trainable_weights)
        return math.hypot(*(float(np.linalg.norm(np.float64(each))) for each in held))

    def _weights(self) -> list[Any]:
        """Without the frozen layers', unless those may be an average of the trained ones."""
        model = self._model()
        layers = (each for each in model._flatten_layers() if not each.trainable)
        frozen = {id(weight): weight for each in layers for weight in each.non_trainable_weights}
        trained = collections.Counter(tuple(each.shape) for each in model.trainable_weights)
        shapes = collections.Counter(tuple(each.shape) for each in frozen.values())
        left_out = {
            n for n, w in frozen.items() if shapes[tuple(w.shape)] > 2 * trained[tuple(w.shape)]
        }
        # Batch norm's statistics have one dimension, and may move in a frozen layer too.
        own = [each for each in model.weights if id(each) not in left_out or len(each.shape) < 2]
        return [*own, *(w for each in self._named for w in getattr(each, "weights", [each]))]

    def _variables(self) -> list[Any]:
        model = self._model()
        if not getattr(model.optimizer, "built", False):  # Its state must be in the first snapshot.
            strategy = getattr(model, "distribute_strategy", None)
            with contextlib.nullcontext() if strategy is None else strategy.scope():
                getattr(model.optimizer, "build", len)(model.trainable_variables)
        own = model.optimizer.variables
        return [*self._weights(), *(own() if callable(own) else own)]
