"""What every adapter shows of its driver, so that all show it alike."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from paceline._core import Controller
from paceline._driver.driver import Driver


class Adapter:
    _driver: Driver

    @property
    def controller(self) -> Controller:
        return self._driver.controller


class EpochAdapter(Adapter):
    """For a trainer under which the plan's step may count updates or epochs."""

    _loss_sum, _losses = 0.0, 0  # Of this epoch.

    @property
    def _by_step(self) -> bool:
        return self._driver.unit == "step"

    def _update_done(self, loss: float | None, skipped: bool = False) -> None:
        if self._driver.unit == "step":
            self._driver.step(loss, skipped=skipped)
        elif loss is not None:
            self._loss_sum, self._losses = self._loss_sum + loss, self._losses + 1

    def _epoch_done(self, mean: SupportsFloat | None = None) -> None:
        """`mean` is its loss, if the trainer has worked that out."""
        if self._losses:
            mean, self._loss_sum, self._losses = self._loss_sum / self._losses, 0.0, 0
        if not self._by_step:
            self._driver.step(None if mean is None else float(mean))


class LoopAdapter(Adapter):
    """For a loop that calls it by hand."""

    @property
    def stopped(self) -> bool:
        """Whether the run has been told to stop. It turns true at the same step on every rank."""
        return self._driver.stopped

    def flush(self) -> None:
        """Wait for the losses on their way, and act on them. It happens by itself at `total`."""
        self._driver.flush()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state, or raise ValueError and change nothing."""
        self._driver.load_state_dict(state_dict)
