"""A driver joined to optimizers: what the plain scheduler and the trainers' callbacks all step."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from paceline._core import write_rates
from paceline._driver import Driver, LoopAdapter
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost
from paceline.torch._tensors import single

# `detach` is a tensor operation too, and `torch.no_grad()` costs more than the copy does.
_set_grad_enabled, _is_grad_enabled = torch._C._set_grad_enabled, torch.is_grad_enabled


class Engine(LoopAdapter):
    # An update that needs nothing unusual takes one of two short ways through `step`.
    _reads_at_once = False
    _slots: tuple[Tensor, ...] = ()

    def __init__(self, driver: Driver, host: TorchHost) -> None:
        self._driver, self._host = driver, host

    def step(self, loss: Tensor | SupportsFloat | None = None, *, by: int = 1) -> None:
        """Say that one update is done, with this loss, and set the rates for the next.

        The plan's step moves by `by`, which may count the update's tokens or samples.
        """
        if self._reads_at_once:
            if loss is None or type(loss) is float:
                rate = self._lane.step(loss, by)
            elif type(loss) is not Tensor:
                return self._step(loss, by)
            elif not self._watches_loss:
                rate = self._lane.step(None, by)
            elif loss.is_cpu and not loss.ndim:
                rate = self._lane.step(loss.item(), by)
            else:
                return self._step(loss, by)
        elif type(loss) is Tensor and self._slots and not loss.ndim and loss.is_cpu is self._is_cpu:
            slot = self._slots[self._lane.ticks % self._period]
            if loss.requires_grad and _is_grad_enabled():
                try:
                    _set_grad_enabled(False)
                    slot.copy_(loss)
                finally:
                    _set_grad_enabled(True)
            else:
                slot.copy_(loss)
            rate = self._lane.defer(by, self._period)
        else:
            return self._step(loss, by)
        if rate is None:
            self._driver.after_step()
            rate = self._driver.controller.rate
            if not self._driver.has_clear_lane:
                self._leave_the_short_ways()
        if not (self._are_plain and write_rates(self._optimizers, self._records, rate)):
            self._groups.write()
        return None

    def flush(self) -> None:
        """Wait for the losses on their way, and act on them. It happens by itself at `total`."""
        super().flush()
        self._write()

    def observe(self, metric: str, value: Tensor | SupportsFloat | None) -> None:
        """Feed the rules on `metric` now. Every rank must call this: their values are averaged."""
        self._driver.observe(metric, single(metric, value))
        self._write()

    def get_last_lr(self) -> list[float | Tensor]:
        """Each group's rate, across all the optimizers, as floats and without a host read."""
        return list(self._groups.current().rates())

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return self._groups.current().state_dict()

    def _take(self, groups: Groups) -> None:
        self._groups, self._optimizers, self._records = groups, groups.optimizers, groups.records
        self._host.optimizers, self._are_plain = groups.optimizers, groups.shares.are_plain

    def _start(self, groups: Groups, done: int | None, saved: Mapping[str, Any] | None) -> None:
        self._take(groups)
        groups.shares.start(self._host, done, saved)
        groups.follow()
        self._write()

    def _step(self, loss: Any, by: int, *, skipped: bool = False) -> None:
        driver = self._driver
        try:
            driver.step(single("loss", loss), by, skipped=skipped)
        finally:
            self._leave_the_short_ways()
        self._write()
        if not (driver.has_clear_lane and self._is_every_step_plain()):
            return
        self._lane, self._watches_loss = driver.lane, driver.watches_loss
        if driver.late is not None and driver.late.period > 1:
            slots: Any = driver.late.carrier
            self._slots, self._is_cpu, self._period = slots.views, slots.is_cpu, driver.late.period
        elif driver.late is None:
            self._reads_at_once = driver.reads_at_once

    def _written_rates(self) -> list[float | Tensor]:
        """`get_last_lr`, for a trainer that asks at every update, just after the write."""
        return [record[2] for record in self._records] if self._are_plain else self.get_last_lr()

    def _is_every_step_plain(self) -> bool:
        return True

    def _leave_the_short_ways(self) -> None:
        self._reads_at_once, self._slots = False, ()

    def _write(self) -> None:
        rate = self._driver.controller.rate
        if not (self._are_plain and write_rates(self._optimizers, self._records, rate)):
            self._groups.write()
