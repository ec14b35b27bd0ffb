"""The norm of a run's weights, which tells whether they are ruined or have blown up."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module

from paceline.torch import _internals
from paceline.torch._state.modules import all_modules, is_running_statistic
from paceline.torch._state.replicas import Replicas
from paceline.torch._state.weights import WeightsById
from paceline.torch._tensors import norm_of, norm_of_norms, read_together, stored_values


class WeightsNorm:
    """It is NaN if any weight or running statistic is not finite.

    What is not finite at the first `read`, such as a mask, is left out, but for NaN weights.
    """

    def __init__(self, models: Sequence[Module]) -> None:
        self._models = models
        self._left_out: set[object] | None = None

    def read(self, weights: WeightsById) -> float:
        """It waits for the device."""
        parts = self._norms_of_buffers()
        parts.update((key, norm_of(weight)) for key, weight in weights.items())
        norms = read_together(parts)
        if self._left_out is None:
            trained = {key for key, weight in weights.items() if weight.requires_grad}
            ruined = {key for key in trained if math.isnan(norms[key])}
            non_finite = {key for key in norms if not math.isfinite(norms[key])}
            self._left_out = non_finite - ruined
        norm = math.hypot(*(norms[key] for key in norms if key not in self._left_out))
        return norm if math.isfinite(norm) else math.nan

    def on_device(self, weights: WeightsById, replicas: Replicas | None) -> Tensor:
        """It does not wait. With `replicas`, every rank must call it."""
        left_out = self._left_out or set()
        values = {key: stored_values(weights[key]) for key in weights if key not in left_out}
        norms = [norm for key, norm in self._norms_of_buffers().items() if key not in left_out]
        if replicas is None:
            norms += map(norm_of, values.values())
        else:
            norms += replicas.norms_of(values)
        accelerators = (norm.device for norm in norms if not norm.is_cpu)
        norm = norm_of_norms(norms, next(accelerators, torch.device("cpu")))
        return norm.nan_to_num(math.nan, posinf=math.nan)

    def _norms_of_buffers(self) -> dict[object, Tensor]:
        """A buffer adds nothing to the norm, unless it is ruined."""
        return {
            (id(module), name): torch.where(_is_ruined(name, buffer), math.inf, 0)
            for module in all_modules(self._models)
            for name, buffer in _internals.buffers_of(module).items()
            if buffer is not None and buffer.is_floating_point()
        }


def _is_ruined(name: str, buffer: Tensor) -> Tensor:
    """Other buffers than running statistics may rightly be infinite, as masks are."""
    values = stored_values(buffer)
    return ~values.isfinite().all() if is_running_statistic(name) else values.isnan().any()
