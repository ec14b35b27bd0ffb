"""An LRScheduler that a paceline plan drives."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._driver import ControlPath, Driver, Plan, Run, logger, stored
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots
from paceline.torch._engine import Engine
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost
from paceline.torch._ranks import calls_per_update, is_under_accelerate


class Scheduler(Engine, LRScheduler):
    """Set optimizers' rates from a plan. Call `step(loss)` once after each update.

    >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    >>> scheduler = Scheduler(optimizer, "linear(lr, 0, total)", total=4)
    >>> scheduler.step(1.0)
    >>> scheduler.get_last_lr()
    [0.375]

    Args:
        optimizer: An optimizer, or a list of them. The plan gives the rate of the group whose
            initial rate is the largest, which is `lr`. The others keep their ratio to that one.
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
        extra: Schedules for other group keys, such as `{"weight_decay": s, "betas[0]": s}`.
        sync_every: How many losses come to the host at a time. A decision takes effect at most two
            such periods late. The default is 32 for accelerator tensors and distributed runs, or
            fewer for a short run of `auto`. Otherwise it is 1, which acts on each loss at once.
        scaler: A `GradScaler`. Call `step` after `scaler.update()`, and a skipped update does not
            advance the schedule. This reads the scale on the host at each step.
        process_group: The ranks that average their losses; by default, all.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        total, epoch: The run's and an epoch's length, for a plan that uses these names.
        schedules: A schedule of its own for a group, by its index across the optimizers.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        model: The module whose buffers a `Rollback` restores, besides the optimizers' weights.
        snapshots: How many `Snapshots` to keep for a `Rollback`, and how far apart.
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        plan: Plan,
        *,
        extra: Mapping[str, Plan] | None = None,
        sync_every: int | None = None,
        scaler: "torch.amp.GradScaler | None" = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        control_file: ControlPath = None,
        total: int | None = None,
        epoch: int | None = None,
        schedules: Mapping[int, Plan] | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        model: torch.nn.Module | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        # The base class's constructor takes one optimizer, patches it and steps: it is not called.
        shared: dict[str, Any] = {
            "sync_every": sync_every,
            "rewarm": rewarm,
            "snapshots": snapshots,
        }
        driver = Driver(plan, TorchHost, control_file=control_file, deadline=deadline, **shared)
        Engine.__init__(self, driver, TorchHost(process_group, model, scaler))
        self._options = shared | {"total": total, "epoch": epoch}
        self._options |= {"extra": dict(extra or {}), "schedules": dict(schedules or {})}
        self._run = Run.from_arguments(total=total, epoch=epoch)
        groups = Groups(optimizer, driver, self._run, self._options)
        self._loss_scale = None if scaler is None else scaler.get_scale()
        self._step_count = 0  # accelerate adds to this; nothing reads it.
        self._repeats_to_ignore = 0
        self._first_update_hooks: list[Any] = []
        self._start(groups, None if groups.were_driven else 0, None)
        self._await_first_update()
        if driver.keeps_snapshots and model is None:
            logger.warning("With no model=, a Rollback restores no buffers, such as batch norm's")

    @property
    def optimizer(self) -> Any:
        return self._groups.optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        """Trainers set it to a wrapper round the same groups."""
        self._groups.optimizers[0] = optimizer

    def attach(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Move to other optimizers. The step, the cuts and the rules carry on."""
        groups = Groups(optimizer, self._driver, self._run, self._options)
        groups.shares.build_schedules()
        self._groups, self._host.optimizers = groups, groups.optimizers
        groups.follow()
        self._driver.forget_snapshots()
        self._await_first_update()

    def get_lr(self) -> list[float | torch.Tensor]:
        return self.get_last_lr()

    get_last_host_lrs = get_lr  # What torchtitan logs.

    @property
    def last_epoch(self) -> int:
        return self.controller.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        if step < 0:  # As SequentialLR makes it, to undo the first step of torch's own schedulers.
            raise TypeError(
                "a paceline Scheduler cannot be part of SequentialLR. Join the stages in one plan "
                "with paceline.chain"
            )
        self.controller.seek(step)
        self._groups.write()

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        return [share.initial for share in self._groups.current().of_groups]

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return {**Engine.state_dict(self), "loss_scale": self._loss_scale}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state and set the rates, or raise ValueError and change nothing."""
        state = stored.upgraded(state_dict)
        loss_scale = stored.field(state, "loss_scale", float, int, type(None))
        self._groups.current().load_state_dict(state)
        if self._host.scaler is not None and loss_scale is not None:
            self._loss_scale = loss_scale
        self._await_first_update()
        self._groups.write()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without a deadline, which belongs to one job."""
        host, file = self._host, self._driver.control_file
        options = self._options | {"scaler": host.scaler, "process_group": host.process_group}
        options |= {"model": host.model, "control_file": file and file.path}
        arguments = (self._groups.optimizers, self.controller, options, self.state_dict())
        return object.__new__, (type(self),), arguments

    def __setstate__(self, arguments: tuple[Any, ...]) -> None:
        optimizers, controller, options, state = arguments
        Scheduler.__init__(self, optimizers, controller, **options)
        self.load_state_dict(state)

    def _await_first_update(self) -> None:
        """The first snapshot waits until then, since the model may yet be loaded."""
        self._way = None
        if self._driver.keeps_snapshots and not self._first_update_hooks:
            begin = torch.compiler.disable(lambda *_: self._driver.begin())
            self._first_update_hooks = [
                o.register_step_pre_hook(begin) for o in self._groups.innermost()
            ]

    def _step(self, loss: Any, by: int, *, skipped: bool = False) -> None:
        while self._first_update_hooks:
            self._first_update_hooks.pop().remove()
        if self._host.ranks() is not None:
            is_repeat = self._repeats_to_ignore > 0
            self._repeats_to_ignore = (self._repeats_to_ignore or calls_per_update()) - 1
            if is_repeat:
                return
        Engine._step(self, loss, by, skipped=self._was_skipped())
        if self._loss_scale is not None and self._driver.keeps_snapshots:
            self._loss_scale = self._host.scaler.get_scale()  # A rollback sets it.

    def _may_take_short_way(self) -> bool:
        may_repeat = self._host.ranks() is not None and is_under_accelerate()
        return self._host.scaler is None and not may_repeat

    def _was_skipped(self) -> bool:
        """A skip lowers the scale. Step hooks cannot tell: fused Adam runs them anyway."""
        if (scaler := self._host.scaler) is None or self._loss_scale is None:
            return False
        previous, self._loss_scale = self._loss_scale, scaler.get_scale()
        fell = self._loss_scale < previous or self._loss_scale == 0
        # A scale that was loaded or set by hand may fall too, but leaves the count of good steps.
        return bool(fell and scaler.state_dict()["_growth_tracker"] == 0)
