"""Keeping batch normalisation's statistics finite, which no dropped update does by itself."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module

from paceline.torch import _internals
from paceline.torch._state.modules import all_modules, is_running_statistic
from paceline.torch._tensors import local


class RunningStatistics:
    """It keeps a copy of them on their device, and never reads from that."""

    def __init__(self, models: Sequence[Module]) -> None:
        self._places = [
            (_internals.buffers_of(module), name)
            for module in all_modules(models)
            for name, _ in module.named_buffers(recurse=False)
            if is_running_statistic(name)
        ]
        self._buffer_ids: list[int] = []
        self._copies: list[_Copy] = []
        self.copy_again()

    def copy_again(self) -> None:
        """Take them to be sound as they are."""
        buffers = self._buffers()
        self._buffer_ids = [id(buffer) for buffer in buffers]
        by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for buffer in buffers:
            by_kind.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        self._copies = [_Copy(alike) for alike in by_kind.values()]

    def put_back_if_ruined(self) -> None:
        """Undo all that has changed them since the last call, if any of that was not finite."""
        if not self._places:
            return
        buffers = self._buffers()
        if [id(buffer) for buffer in buffers] != self._buffer_ids:
            self._follow_replaced()
        for copy in self._copies:
            copy.put_back_if_ruined()

    def _follow_replaced(self) -> None:
        """A module may assign a new tensor at each batch, and `to` replaces them all."""
        earlier = self._copies
        self.copy_again()
        for copy, earlier_copy in zip(self._copies, earlier, strict=False):
            copy.take_values_of(earlier_copy)

    def _buffers(self) -> list[Tensor]:
        buffers = (table[name] for table, name in self._places)
        return [buffer for buffer in buffers if buffer is not None and _holds_reals(buffer)]


def _holds_reals(buffer: Tensor) -> bool:
    has_values = not (buffer.is_meta or torch.nn.parameter.is_lazy(buffer))
    return has_values and buffer.is_floating_point()


class _Copy:
    """Of buffers of one device and one dtype, in one flat tensor."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._buffers = buffers  # Kept, so that no other tensor can take one's id.
        with torch.inference_mode(False):
            self._sound = self._gather()
            parts = self._sound.split([buffer.numel() for buffer in self._locals()])
            self._parts = [
                part.view(buffer.shape) for part, buffer in zip(parts, self._locals(), strict=True)
            ]

    def take_values_of(self, other: "_Copy") -> None:
        if other._sound.shape == self._sound.shape:
            self._sound.copy_(other._sound)

    def put_back_if_ruined(self) -> None:
        current = self._gather()
        is_ruined = (self._sound.isfinite() > current.isfinite()).any()
        self._sound.copy_(torch.where(is_ruined, self._sound, current))
        if not is_ruined.is_cpu or is_ruined:
            # Through `data`, since a backward pass that is still to come may have saved them.
            _internals.copy_all([buffer.data for buffer in self._locals()], self._parts)

    def _gather(self) -> Tensor:
        return torch.cat([buffer.detach().reshape(-1) for buffer in self._locals()])

    def _locals(self) -> list[Tensor]:
        return [local(buffer) for buffer in self._buffers]
