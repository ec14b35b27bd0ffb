"""Bringing a period's losses to the host without waiting for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.torch._ranks import Ranks


class Slots:
    """A buffer on the losses' device, and two on the host that take turns.

    All are made once. Work on a CUDA stream is in order, so the device's buffer may be refilled as
    soon as its copy has been started.
    """

    def __init__(self, period: int, ranks: Ranks | None) -> None:
        self._period, self._ranks = period, ranks
        self._turn = 0
        self._allocate(torch.device("cpu"))

    def put(self, slot: int, loss: Tensor) -> None:
        if self._buffer.is_cpu and not loss.is_cpu:
            earlier = self.peek()
            self._allocate(loss.device)
            for index, value in enumerate(earlier):
                if value != 0:
                    self.views[index].fill_(value)  # A kernel: an upload would make the host wait.
        # Always a copy: the caller may change the tensor, as a CUDA graph does on each replay.
        self.views[slot].copy_(loss.detach().reshape(()))

    def send(self, addend: list[float] | None) -> Callable[[], list[float]]:
        source = self._buffer
        if not self._arrivals:
            self._allocate_transfer(len(addend or self.views))
        self._turn ^= 1
        if addend is not None and self._ranks is not None:
            staged, source = self._staged[self._turn], self._sums
            staged.numpy()[:] = addend
            source.copy_(staged, non_blocking=source.is_cuda)
            self._summed_slots.add_(self._buffer.to(source.device))
            self._buffer.zero_()
            self._ranks.add_up_in_place(source)
        arrival, values = self._arrivals[self._turn]
        arrival.copy_(source, non_blocking=source.is_cuda)
        copied = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

        def read() -> list[float]:
            if copied is not None and not copied.query():
                copied.synchronize()  # The host is a whole period ahead: the device stays busy.
            return values()

        return read

    def peek(self) -> list[float]:
        return self._buffer.tolist()

    def _allocate(self, device: torch.device) -> None:
        self._buffer = _zeros(self._period, device)
        self.views = self._buffer.unbind()
        self.is_cpu = self._buffer.is_cpu
        self._arrivals: list[tuple[Tensor, Callable[[], list[float]]]] = []

    def _allocate_transfer(self, size: int) -> None:
        device = self._buffer.device if self._ranks is None else self._ranks.device
        self._sums = _zeros(size, device)
        self._summed_slots = self._sums[: self._period]
        on_host = [_zeros(size, device, pinned=True) for _ in range(4)]
        self._staged = on_host[:2]
        self._arrivals = [(each, each.numpy().tolist) for each in on_host[2:]]


def _zeros(size: int, device: torch.device, *, pinned: bool = False) -> Tensor:
    """With `pinned`, on the host, for copies to and from `device`."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with torch.inference_mode(False):
        if pinned:
            return torch.zeros(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        return torch.zeros(size, dtype=dtype, device=device)
