"""Telling, with no read of the device, whether a gradient scaler has skipped an update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.torch._optimizers import hookable, layers_of


class Skips:
    """A scaler skips by not stepping, or by giving a fused optimizer a flag on the device.

    A plan takes a flagged step back once the flag has reached the host. A trial of `tune` may have
    ended by then, so it waits for each flag, as a scaler does for an optimizer that is not fused.
    """

    def __init__(self, optimizers: Sequence[Optimizer], *, is_trial: bool) -> None:
        self._is_trial = is_trial
        self._deepspeed_optimizers = _deepspeed_fp16_optimizers(optimizers)
        hooked = [] if self._deepspeed_optimizers else hookable(optimizers)
        # What to say of an update for which no hook ran.
        self._if_unseen: bool | Tensor = bool(hooked)
        self._was_skipped: bool | Tensor = self._if_unseen
        self._hooks = Patches()  # They are removed when this object is freed.
        note_step = torch.compiler.disable(weakly(self._note_step))
        for optimizer in hooked:
            self._hooks.on_undo(optimizer.register_step_post_hook(note_step).remove)

    @classmethod
    def if_scaled(
        cls,
        optimizers: Sequence[Optimizer],
        scaler: "torch.amp.GradScaler | None",
        *,
        is_trial: bool,
    ) -> "Skips | None":
        has_scaler = scaler is not None and scaler.is_enabled()
        if has_scaler or _deepspeed_fp16_optimizers(optimizers):
            return cls(optimizers, is_trial=is_trial)
        return None

    def take(self) -> bool | Tensor:
        """Whether the update since the last call was skipped."""
        if self._deepspeed_optimizers:
            return any(optimizer.overflow for optimizer in self._deepspeed_optimizers)
        was_skipped = self._was_skipped
        self._was_skipped = self._if_unseen
        return bool(was_skipped) if self._is_trial else was_skipped

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        found_inf = getattr(optimizer, "found_inf", None)
        self._was_skipped = found_inf.reshape(()) if isinstance(found_inf, Tensor) else False
        # No hook runs when a CUDA graph is replayed, but each replay writes the same flag again.
        is_cuda = isinstance(found_inf, Tensor) and found_inf.is_cuda
        if is_cuda and torch.cuda.is_current_stream_capturing():
            self._if_unseen = self._was_skipped


def _deepspeed_fp16_optimizers(optimizers: Sequence[Optimizer]) -> list[Any]:
    """They scale the loss themselves."""
    return [
        layer
        for optimizer in optimizers
        for layer in layers_of(optimizer)
        if getattr(layer, "dynamic_loss_scale", False) and hasattr(layer, "overflow")
    ]
