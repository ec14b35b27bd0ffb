"""Bringing losses to the host without waiting for the device.

A period's losses collect in a Batch on their device. At the period's end it is summed across the
ranks and a copy to the host is started; it is read a period later, when that copy is long done.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline._stored import field, list_field
from paceline.control_file import Orders
from paceline.torch._ranks import Ranks

_ORDER_SLOTS = 5


class Batch:
    """The losses of consecutive steps. Its buffer is [losses, how many ranks gave each, orders]."""

    def __init__(self, first_step: int, size: int, device: torch.device) -> None:
        self.first_step = first_step
        self._size = size
        self._given: list[bool] = []
        self._buffer = _zeros(2 * size + _ORDER_SLOTS, device)
        self._sent = False
        self._copied: torch.cuda.Event | None = None

    @classmethod
    def holding(
        cls, first_step: int, losses: Sequence[float | None], size: int, device: torch.device
    ) -> "Batch":
        batch = cls(first_step, size, device)
        for loss in losses:
            batch.add(loss)
        return batch

    @property
    def next_step(self) -> int:
        return self.first_step + len(self._given)

    @property
    def is_full(self) -> bool:
        return len(self._given) == self._size

    def add(self, loss: Tensor | float | None) -> None:
        if isinstance(loss, Tensor):
            if self._buffer.is_cpu and not loss.is_cpu:
                self._move_to(loss.device)
            # Always a copy: the caller may change the tensor, as a CUDA graph does on each replay.
            non_blocking = not self._buffer.is_cpu and not loss.is_cpu
            self._buffer[len(self._given)].copy_(loss.detach().reshape(()), non_blocking)
        elif loss is not None:
            self._buffer[len(self._given)].fill_(loss)
        self._given.append(loss is not None)

    def send(self, ranks: Ranks | None, orders: Orders | None = None) -> None:
        """Only kernels are launched here. Uploading a list would make the host wait."""
        counts, size = self._buffer[self._size : 2 * self._size], self._size
        counts.fill_(1)
        for i, given in enumerate(self._given):
            if not given:
                counts[i].fill_(0)
        if orders is not None:
            rate, anneal, stop = orders
            for i, value in enumerate([1, rate is not None, rate or 0, anneal or 0, stop]):
                self._buffer[2 * size + i].fill_(value)
        if ranks is not None:
            if self._buffer.device.type != ranks.device.type:
                self._move_to(ranks.device)
            ranks.add_up(self._buffer)
        source = self._buffer
        self._buffer = torch.empty_like(source, device="cpu", pin_memory=source.is_cuda)
        self._buffer.copy_(source, non_blocking=source.is_cuda)
        if source.is_cuda:
            self._copied = torch.cuda.current_stream(source.device).record_event()
        self._sent = True

    def read(self) -> tuple[list[float | None], Orders | None]:
        """The mean losses, or this rank's own before `send`; and the first rank's orders."""
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()  # The host is a whole period ahead: the device stays busy.
        values, size = self._buffer.tolist(), self._size
        counts = values[size : 2 * size] if self._sent else self._given
        losses = [total / n if n else None for total, n in zip(values, counts, strict=False)]
        has_orders, has_rate, rate, anneal, stop = values[2 * size :]
        orders = Orders(rate if has_rate else None, int(anneal) or None, bool(stop))
        return losses, orders if has_orders else None

    def _move_to(self, device: torch.device) -> None:
        moved = _zeros(len(self._buffer), device)
        if self._buffer.is_cpu:
            for i, value in enumerate(self._buffer.tolist()):
                if value != 0:
                    moved[i].fill_(value)
        else:
            moved.copy_(self._buffer)
        self._buffer = moved


class LossQueue:
    """The two batches that the rules have yet to see: the one on its way, and the one filling."""

    def __init__(self) -> None:
        self.sent: Batch | None = None
        self.filling: Batch | None = None

    @property
    def is_empty(self) -> bool:
        return self.sent is None and self.filling is None

    def add(self, step: int, loss: Tensor | float | None, period: int) -> Batch | None:
        """Take the loss of `step`, and return the batch if that ends a period."""
        latest = self.filling or self.sent
        if latest is not None and latest.next_step != step:  # The controller was moved by hand.
            self.sent = self.filling = None
        if self.filling is None:
            device = loss.device if isinstance(loss, Tensor) else _CPU
            self.filling = Batch(step, period - step % period, device)
        self.filling.add(loss)
        if not self.filling.is_full:
            return None
        full, self.filling = self.filling, None
        return full

    def state_dict(self, step: int) -> dict[str, Any]:
        latest = self.filling or self.sent
        current = latest is not None and latest.next_step == step
        return {
            name: batch.read()[0] if batch is not None and current else []
            for name, batch in [("sent", self.sent), ("filling", self.filling)]
        }

    @classmethod
    def from_state(cls, state: object, step: int, period: int) -> "LossQueue":
        sent, filling = (
            list_field(field(state, "losses", dict), name, float, int, type(None))
            for name in ("sent", "filling")
        )
        if len(sent) + len(filling) > step:
            raise ValueError(f"state is damaged: it holds more losses than its {step} steps gave")
        queue, first = cls(), step - len(filling)
        if filling:
            size = len(filling) + period - step % period
            queue.filling = Batch.holding(first, filling, size, _CPU)
        if sent:
            queue.sent = Batch.holding(first - len(sent), sent, len(sent), _CPU)
        return queue


_CPU = torch.device("cpu")


def _zeros(size: int, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with torch.inference_mode(False):
        return torch.zeros(size, dtype=dtype, device=device)
