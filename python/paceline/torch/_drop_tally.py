"""Counting the updates that were dropped since a session's last step, with no read of a device."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline._core import Controller, ControllerHandle, Stepper


class _Count(NamedTuple):
    checked: int = 0
    dropped: Tensor | int = 0  # A tensor is on an accelerator.


class DropTally:
    """An optimizer may step more often than the plan. Several optimizers, such as Muon and AdamW,
    make one update together, so the count is the highest of theirs.
    """

    def __init__(self, controller: Controller) -> None:
        self._handle = ControllerHandle(controller)
        self._tick = -1
        self._is_captured = False
        self._by_optimizer: dict[int, _Count] = {}
        self._highest = _Count()

    def add(self, optimizer_id: int, flag: Tensor | bool, stepper: Stepper) -> None:
        """Count one step of an optimizer, and tell the compiled step."""
        dropped = flag.int() if isinstance(flag, Tensor) and not flag.is_cpu else int(flag)
        # No hook runs when a CUDA graph is replayed, but each replay writes the same count again.
        is_cuda = isinstance(dropped, Tensor) and dropped.is_cuda
        is_captured = is_cuda and torch.cuda.is_current_stream_capturing()
        if (self._tick, self._is_captured) != (self._handle.ticks, is_captured):
            self._tick = self._handle.ticks
            self._is_captured = is_captured
            self._by_optimizer = {}

        earlier = self._by_optimizer.get(optimizer_id)
        if earlier is None:
            count = _Count(1, dropped)
        else:
            count = _Count(earlier.checked + 1, earlier.dropped + dropped)
        self._highest = _higher(self._highest, count) if self._by_optimizer else count
        self._by_optimizer[optimizer_id] = count
        stepper.note_gradients(self._highest.checked, self._highest.dropped, is_captured)


def _higher(one: _Count, other: _Count) -> _Count:
    checked = max(one.checked, other.checked)
    if isinstance(one.dropped, Tensor):
        return _Count(checked, _at_least(one.dropped, other.dropped))
    if isinstance(other.dropped, Tensor):
        return _Count(checked, _at_least(other.dropped, one.dropped))
    return _Count(checked, max(one.dropped, other.dropped))


def _at_least(count: Tensor, least: Tensor | int) -> Tensor:
    if isinstance(least, Tensor):
        return torch.maximum(count, least.to(count.device))
    return count.clamp(min=least)
