"""What every adapter shows of its driver, so that all show it alike."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from paceline._core import Controller
from paceline._driver.driver import Driver
from paceline._driver.hooks.metrics import Metrics
from paceline._driver.hooks.saves import Saves
from paceline._driver.losses import DeferredLosses


class Adapter:
    _driver: Driver

    @property
    def controller(self) -> Controller:
        return self._driver.controller

    def safe_to_save(self) -> bool:
        """Whether a checkpoint made now would hold sound weights. Call it on every rank.

        It is false while a rule on blow-ups suspects trouble, and all ranks get the same answer. It
        waits for the device, as a save does. It also averages the losses that are on their way
        over the ranks, so that a resume from any rank's state is exact.
        """
        saves = self._driver.hook(Saves)
        self._driver.hook(DeferredLosses).share()
        is_safe = saves.check()
        self._driver.run_hooks()
        return is_safe or saves.was_just_restored

    @property
    def _metrics(self) -> Metrics:
        return self._driver.hook(Metrics)

    def _observe(self, metric: str, value: Any) -> None:
        self._metrics.observe(metric, value)
        self._driver.evaluated()

    def _take_logged(self, logged: Mapping[str, Any]) -> None:
        self._metrics.take(logged)
        self._driver.run_hooks()


class EpochAdapter(Adapter):
    """For a trainer under which the plan's step may count updates or epochs."""

    _loss_sum, _losses = 0.0, 0  # Of this epoch.

    @property
    def _by_step(self) -> bool:
        return self._driver.options.unit == "step"

    def _update_done(self, loss: float | None, skipped: bool = False) -> None:
        if self._by_step:
            self._driver.step(loss, 1, skipped)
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
        return self._driver.controller.stopped

    def flush(self) -> None:
        """End the run: act on the losses on their way, and under `Rollback` leave sound weights.

        It happens by itself at `total` and at a stop. Every rank must call it.
        """
        self._driver.finish()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state, or raise ValueError and change nothing."""
        self._driver.load_state_dict(state_dict)
