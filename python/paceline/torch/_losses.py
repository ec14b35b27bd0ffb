"""Adding losses up, and bringing them to the host, without waiting for the device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline._driver.losses import LossBuffer
from paceline.torch._ranks import TorchRanks
from paceline.torch._tensors import LAZY_DEVICES


class AccumulatedLoss:
    """The losses of the batches that make up the next update."""

    def __init__(self) -> None:
        self.total: Tensor | float | None = None
        self.batches = 0

    def add(self, loss: Tensor | float) -> None:
        if isinstance(loss, Tensor):
            loss = loss.detach()
            if loss.element_size() < 4:  # Half precision would round the differences away.
                loss = loss.float()
            elif self.total is None:  # The caller may change its tensor in place.
                loss = loss.clone()
        self.total = loss if self.total is None else self.total + loss
        self.batches += 1

    def take_total(self) -> Tensor | float | None:
        total = self.total
        self.total = None
        self.batches = 0
        return total

    def take_mean(self) -> Tensor | float | None:
        batches = self.batches
        total = self.take_total()
        return None if total is None else total / batches


class _Transfer(NamedTuple):
    """The memory that a period's values pass through."""

    staged: Tensor  # The host's part of a message to the other ranks.
    sums: Tensor  # The message, on the device of the collective.
    summed_slots: Tensor  # The part of `sums` that the slots are added to.
    arrival: Tensor  # On the host.
    read_arrival: Callable[[], list[float]]


class TensorBuffer(LossBuffer):
    """A buffer on the losses' device, and a pinned one on the host. Both are made once.

    Work on a CUDA stream is in order, so the device's buffer may be refilled as soon as its copy
    has been started. What `send` returns must be read before the next `send`.
    """

    def __init__(self, size: int, ranks: TorchRanks | None, device: torch.device) -> None:
        self.is_on_cpu = device.type == "cpu"
        self._torch_ranks = ranks
        self._transfer: _Transfer | None = None
        self._traced: dict[int, Tensor] = {}  # By slot, on a lazy device.
        # A slot always takes a copy, since a CUDA graph changes the same tensor on each replay.
        if device.type in LAZY_DEVICES:  # A trace that writes to another slot would be compiled.
            self._buffer = _zeros(size, torch.device("cpu"))
            self.slots = tuple(functools.partial(self._keep_traced, slot) for slot in range(size))
        else:
            self._buffer = _zeros(size, device)
            self.slots = tuple(view.copy_ for view in self._buffer.unbind())

    def send(self, message: list[float] | None = None) -> Callable[[], list[float]]:
        if self._traced:
            self._gather_traced()
        if self._transfer is None:
            self._transfer = self._allocate_transfer(len(message or self.slots))
        transfer = self._transfer
        source = self._buffer
        if message is not None and self._torch_ranks is not None:
            source = self._sum_over_ranks(message, self._torch_ranks, transfer)
        if not source.is_cuda:
            transfer.arrival.copy_(source)
            return transfer.read_arrival
        transfer.arrival.copy_(source, non_blocking=True)
        copied = torch.cuda.current_stream(source.device).record_event()

        def read() -> list[float]:
            if not copied.query():
                copied.synchronize()  # The host is a whole period ahead, so the device stays busy.
            return transfer.read_arrival()

        return read

    def drain(self) -> list[float]:
        if self._traced:
            self._gather_traced()
        values: list[float] = self._buffer.tolist()
        self._buffer.zero_()
        return values

    def _sum_over_ranks(
        self, message: list[float], ranks: TorchRanks, transfer: _Transfer
    ) -> Tensor:
        transfer.staged.numpy()[:] = message
        if self._buffer.is_cpu:  # A copy of it to the device would wait.
            transfer.staged[: len(self.slots)].add_(self._buffer)
        transfer.sums.copy_(transfer.staged, non_blocking=transfer.sums.is_cuda)
        if not self._buffer.is_cpu:
            transfer.summed_slots.add_(self._buffer.to(transfer.sums.device))
        self._buffer.zero_()
        ranks.all_reduce_in_place(transfer.sums)
        return transfer.sums

    def _keep_traced(self, slot: int, loss: Tensor) -> None:
        self._traced[slot] = loss.detach().clone()

    def _gather_traced(self) -> None:
        slots = list(self._traced)
        losses = list(self._traced.values())
        self._traced = {}
        self._buffer[slots] = torch.stack(losses).cpu().double()

    def _allocate_transfer(self, size: int) -> _Transfer:
        device = self._buffer.device if self._torch_ranks is None else self._torch_ranks.device
        staged = _zeros(size, device, on_host=True)
        sums = _zeros(size, device)
        arrival = _zeros(size, device, on_host=True)
        return _Transfer(staged, sums, sums[: len(self.slots)], arrival, arrival.numpy().tolist)


def _zeros(size: int, device: torch.device, *, on_host: bool = False) -> Tensor:
    """With `on_host`, it is for copies to and from `device`, and is pinned if they need that."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with torch.inference_mode(False):
        if on_host:
            return torch.zeros(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        return torch.zeros(size, dtype=dtype, device=device)
