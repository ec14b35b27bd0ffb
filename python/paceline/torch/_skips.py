"""Telling, with no read of the device, whether a gradient scaler has skipped an update."""

from typing import Any

import torch
from torch import Tensor

from paceline._support.weak import weakly
from paceline.torch._optimizers import hookable, layers_of


class Skips:
    """A scaler skips by not stepping, or by giving a fused optimizer a flag on the device."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._hooked = [each for optimizer in optimizers for each in hookable(optimizer)]
        self._deepspeed = [each for o in optimizers for each in layers_of(o) if _has_scaler(each)]
        self._outcome: bool | Tensor = bool(self._hooked)
        note = torch.compiler.disable(weakly(self._note_step))
        self._hooks = (
            [] if self._deepspeed else [o.register_step_post_hook(note) for o in self._hooked]
        )

    @classmethod
    def if_scaled(cls, optimizers: list[Any], scaler: Any) -> "Skips | None":
        is_scaled = scaler is not None and scaler.is_enabled()
        layers = (each for optimizer in optimizers for each in layers_of(optimizer))
        return cls(optimizers) if is_scaled or any(map(_has_scaler, layers)) else None

    def take(self) -> bool | Tensor:
        """Whether the update since the last call was skipped."""
        if self._deepspeed:
            return any(each.overflow for each in self._deepspeed)
        outcome, self._outcome = self._outcome, bool(self._hooked)
        return outcome

    def __del__(self) -> None:
        for hook in getattr(self, "_hooks", ()):
            hook.remove()

    def _note_step(self, optimizer: Any, *_: object) -> None:
        found_inf = getattr(optimizer, "found_inf", None)
        self._outcome = found_inf.reshape(()) if isinstance(found_inf, Tensor) else False


def _has_scaler(optimizer: Any) -> bool:
    """DeepSpeed's optimizers scale the loss themselves under fp16."""
    return bool(getattr(optimizer, "dynamic_loss_scale", False)) and hasattr(optimizer, "overflow")
