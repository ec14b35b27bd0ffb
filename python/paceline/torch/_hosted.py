"""What the Lightning and transformers callbacks share: a Scheduler that a trainer starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline._core import Controller
from paceline._driver import ControlPath, Driver, Plan, ScheduleLike
from paceline._stored import check_version, field
from paceline.torch._scheduler import Scheduler

_VERSION = 1


class Hosted:
    def __init__(
        self,
        plan: Plan,
        *,
        extra: Mapping[str, ScheduleLike] | None = None,
        sync_every: int | None = None,
        control_file: ControlPath = None,
    ) -> None:
        self._driver = Driver(plan, control_file)
        self._options: dict[str, Any] = {"extra": extra, "sync_every": sync_every}
        self._unused = self.controller.state_dict()
        self._scheduler: Scheduler | None = None
        self._observed_at: dict[str, int] = {}
        self._losses: list[Tensor] = []

    @property
    def controller(self) -> Controller:
        return self._driver.controller

    @property
    def _running(self) -> Scheduler:
        if self._scheduler is None:
            raise RuntimeError("training has not started")
        return self._scheduler

    def _start(
        self,
        optimizers: Sequence[Optimizer],
        scaler: Any,
        updates_done: int,
        saved: Mapping[str, Any] | None,
    ) -> None:
        """Resume from `saved`; or else start afresh, carry on or join in, as the trainer does."""
        if saved is None and updates_done == 0:
            if self._scheduler is not None:
                self.controller.load_state_dict(self._unused)
                self._observed_at = {}
        elif saved is None and self._scheduler is not None:
            saved = self._state()
        elif saved is None:
            self.controller.seek(updates_done)
        self._losses = []
        self._scheduler = Scheduler(
            list(optimizers),
            self.controller,
            scaler=scaler,
            control_file=self._driver.control_file,
            **self._options,
        )
        if saved is not None:
            check_version(saved, _VERSION)
            observed_at = field(saved, "observed_at", dict)
            observed_at = {name: field(observed_at, name, int) for name in observed_at}
            self._scheduler.load_state_dict(field(saved, "scheduler", dict))
            self._observed_at = observed_at

    def _state(self) -> dict[str, Any]:
        scheduler, observed_at = self._running.state_dict(), dict(self._observed_at)
        return {"version": _VERSION, "scheduler": scheduler, "observed_at": observed_at}

    def _collect(self, loss: Tensor) -> None:
        """Take the loss of one of the batches that make up the next update."""
        self._losses.append(loss.detach().clone())

    def _finish_update(self, weight: float = 1) -> None:
        """Step, with `weight` times the sum of the collected losses."""
        losses, self._losses = self._losses, []
        if losses and self._driver.watches_loss:
            # Summed in float32 at least, since half precision would round the differences away.
            wide = [loss if loss.element_size() >= 4 else loss.float() for loss in losses]
            self._running.step(sum(wide[1:], wide[0]) * weight)
        else:
            self._running.step()

    def _evaluated(self, metrics: Mapping[str, Any]) -> None:
        """Each metric counts once per step, so an evaluation repeated on resuming does not."""
        for name, value in self._driver.watched(metrics).items():
            if self._observed_at.get(name) != self.controller.step:
                self._running.observe(name, value)
                self._observed_at[name] = self.controller.step
