"""Bringing a period's losses to the host without waiting for the device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from paceline._driver.host import LossBuffer
from paceline.torch._ranks import Ranks

# Their operations are traced, and a trace that writes to another slot would be compiled anew.
_LAZY_DEVICES = ("xla", "lazy")


class TensorBuffer(LossBuffer):
    """A buffer on the losses' device, and a pinned one on the host. Both are made once.

    Work on a CUDA stream is in order, so the device's buffer may be refilled as soon as its copy
    has been started. What `send` returns must be read before the next `send`.
    """

    def __init__(self, size: int, ranks: Ranks | None, device: torch.device) -> None:
        self._torch_ranks, self.is_on_cpu = ranks, device.type == "cpu"
        self._traced: dict[int, Tensor] = {}
        self._arrival: Tensor | None = None
        is_lazy = device.type in _LAZY_DEVICES
        self._buffer = _zeros(size, torch.device("cpu") if is_lazy else device)
        # Always a copy: the caller may change the tensor, as a CUDA graph does on each replay.
        self.slots = tuple(
            functools.partial(self._keep, slot) if is_lazy else view.copy_
            for slot, view in enumerate(self._buffer.unbind())
        )

    def send(self, addend: list[float] | None = None) -> Callable[[], list[float]]:
        source = self._buffer
        if self._traced:
            self._gather_traced()
        if self._arrival is None:
            self._arrival = self._allocate_transfer(len(addend or self.slots))
        if addend is not None and self._torch_ranks is not None:
            source = self._sums
            self._staged.numpy()[:] = addend
            source.copy_(self._staged, non_blocking=source.is_cuda)
            self._summed_slots.add_(self._buffer.to(source.device))
            self._buffer.zero_()
            self._torch_ranks.all_reduce_in_place(source)
        if not source.is_cuda:
            self._arrival.copy_(source)
            return self._read_arrival
        self._arrival.copy_(source, non_blocking=True)
        copied = torch.cuda.current_stream(source.device).record_event()

        def read() -> list[float]:
            if not copied.query():
                copied.synchronize()  # The host is a whole period ahead: the device stays busy.
            return self._read_arrival()

        return read

    def drain(self) -> list[float]:
        if self._traced:
            self._gather_traced()
        values: list[float] = self._buffer.tolist()
        self._buffer.zero_()
        return values

    def _keep(self, slot: int, loss: Tensor) -> None:
        self._traced[slot] = loss.detach().clone()

    def _gather_traced(self) -> None:
        traced, self._traced = self._traced, {}
        self._buffer[list(traced)] = torch.stack(list(traced.values())).cpu().double()

    def _allocate_transfer(self, size: int) -> Tensor:
        device = self._buffer.device if self._torch_ranks is None else self._torch_ranks.device
        self._sums = _zeros(size, device)
        self._summed_slots = self._sums[: len(self.slots)]
        self._staged, arrival = (_zeros(size, device, pinned=True) for _ in range(2))
        self._read_arrival: Callable[[], list[float]] = arrival.numpy().tolist
        return arrival


def _zeros(size: int, device: torch.device, *, pinned: bool = False) -> Tensor:
    """With `pinned`, on the host, for copies to and from `device`."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with torch.inference_mode(False):
        if pinned:
            return torch.zeros(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        return torch.zeros(size, dtype=dtype, device=device)
