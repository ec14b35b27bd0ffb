"""A driver joined to optimizers: what the plain scheduler and the trainers' callbacks all step."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from paceline._core import take_short_way
from paceline._driver import Driver, LoopAdapter
from paceline._driver.short_way import ShortWay, short_way
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost
from paceline.torch._tensors import single

_TORCH = Tensor, torch.is_grad_enabled, torch._C._set_grad_enabled


class Engine(LoopAdapter):
    _way: ShortWay | None = None

    def __init__(self, driver: Driver, host: TorchHost) -> None:
        self._driver, self._host = driver, host

    def step(self, loss: Tensor | SupportsFloat | None = None, *, by: int = 1) -> None:
        """Say that one update is done, with this loss, and set the rates for the next.

        The plan's step moves by `by`, which may count the update's tokens or samples.
        """
        if (is_done := take_short_way(self._way, loss, by)) is None:
            self._step(loss, by)
        elif not is_done:
            self._driver.after_step()
            self._way = self._way if self._driver.has_clear_lane else None
            self._groups.write()

    def flush(self) -> None:
        """Wait for the losses on their way, and act on them. It happens by itself at `total`."""
        super().flush()
        self._groups.write()

    def observe(self, metric: str, value: Tensor | SupportsFloat | None) -> None:
        """Feed the rules on `metric` now. Every rank must call this: their values are averaged."""
        self._driver.observe(metric, value)
        self._groups.write()

    def get_last_lr(self) -> list[float | Tensor]:
        """Each group's rate, across all the optimizers, as floats and without a host read."""
        return list(self._groups.current().rates())

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return self._groups.current().state_dict()

    def _start(self, groups: Groups, done: int | None, saved: Mapping[str, Any] | None) -> None:
        self._groups, self._host.optimizers = groups, groups.optimizers
        groups.shares.start(self._host, done, saved)
        groups.follow()

    def _step(self, loss: Any, by: int, *, skipped: bool = False) -> None:
        groups, self._way = self._groups, None
        self._driver.step(single("loss", loss), by, skipped=skipped)
        groups.write()
        if self._may_take_short_way():
            self._way = short_way(self._driver, groups.optimizers, groups.plain_records, *_TORCH)

    def _may_take_short_way(self) -> bool:
        return True
