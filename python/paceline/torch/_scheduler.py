"""An LRScheduler that a paceline plan drives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._core import Controller, ControllerHandle
from paceline._driver import (
    ControlPath,
    Driver,
    HostState,
    LoopAdapter,
    OnEvent,
    Plan,
    Rules,
    RunInfo,
    migrations,
    to_controller,
    warn,
)
from paceline._driver.diagnostics import warn_if_patience_is_short
from paceline._driver.losses import DeferredLosses
from paceline._driver.state import OPTIONAL_NUMBER, field
from paceline._support.weak import weakly
from paceline.control_file import ControlFile
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots
from paceline.torch import _wrappers
from paceline.torch._branch import BranchAction, branch
from paceline.torch._checkpoint import is_in_a_save_by_all
from paceline.torch._first_update import FirstUpdate
from paceline.torch._groups import Groups
from paceline.torch._host import LoopHost
from paceline.torch._optimizers import updates_made
from paceline.torch._own_rates import rates_before_load
from paceline.torch._skips import Skips


class Scheduler(LoopAdapter, LRScheduler):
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
            By default it is the optimizer's own rate.
        rules: More rules for the plan: a `Rule`, a list of them, or their text.
        extra: Schedules for other group keys, such as `{"weight_decay": s, "betas[0]": s}`.
        sync_every: How many losses come to the host at a time. A decision takes effect at most two
            such periods late. The default is 32 for accelerator tensors and distributed runs, or
            fewer for a short run of `auto`. Otherwise it is 1, which acts on each loss at once.
        scaler: A `GradScaler`. Call `step` after `scaler.update()`, and a skipped update does not
            advance the schedule.
        process_group: The ranks that average their losses; by default, all.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        total, epoch: The run's and an epoch's length, for a plan that uses these names.
        schedules: A schedule of its own for a group, by its index across the optimizers.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        model: The module that is trained, which a `Rollback` and `branch` need.
        snapshots: How many `Snapshots` to keep for a `Rollback`, and how far apart.
        on_event: A function that is called with each `Event`, on the first rank.
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        plan: Plan | None = None,
        *,
        rules: Rules = None,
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
        on_event: OnEvent = None,
    ) -> None:
        # The base class's constructor takes one optimizer, patches it and steps: it is not called.
        options: dict[str, Any] = {
            "sync_every": sync_every,
            "rewarm": rewarm,
            "snapshots": snapshots,
        }
        own = {
            "rules": rules,
            "control_file": control_file,
            "deadline": deadline,
            "on_event": on_event,
        }
        self._driver, self._plan = Driver(plan, LoopHost, **options, **own), plan
        self._host = LoopHost(process_group, [] if model is None else [model], scaler)
        self._options = options | {"total": total, "epoch": epoch}
        self._options |= {"extra": dict(extra or {}), "schedules": dict(schedules or {})}
        self._run = RunInfo.from_arguments(total=total, epoch=epoch)
        self._step_count = 0  # accelerate adds to this; nothing reads it.
        self._first = FirstUpdate(self._host, has_plan=plan is not None)
        groups = Groups(optimizer, self._driver, self._run, self._options)
        groups.start(self._host, HostState(None if groups.were_driven else 0))
        if not self._is_unpickling:
            groups.rates.check_peak(self.controller)
            warn_if_patience_is_short(self.controller)
        self._follow(groups)

    _is_unpickling = _is_in_branch = False

    def step(self, loss: Tensor | SupportsFloat | None = None, *, by: int = 1) -> None:
        """Say that one update is done, with this loss, and set the rates for the next.

        The plan's step moves by `by`, which may count the update's tokens or samples.
        """
        (self._step or self._first_step)(loss, by)

    def observe(self, metric: str, value: Tensor | SupportsFloat | None) -> None:
        """Feed the rules on `metric` now. Every rank must call this: their values are averaged."""
        if not self._is_in_branch:
            self._observe(metric, value)

    def branch(self, *actions: BranchAction) -> AbstractContextManager[Controller]:
        """Train under these actions in a `with` block, and then go on as if that had not been.

        In the block, `stopped` turns true at their end, and no rule sees a loss or a metric. On
        leaving, after an error too, the weights, the optimizers, the scaler, the plan and the
        random state are as they were. Every rank must enter it. It gives the branch's controller.
        """
        return branch(self, actions)

    def get_last_lr(self) -> list[float | Tensor]:
        """Each group's rate, across all the optimizers, as floats and without a host read."""
        return list(self._groups.last_rates())

    @property
    def optimizer(self) -> Any:
        return self._groups.optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        """Trainers set it to a wrapper round the same groups."""
        self._groups.optimizers[0] = optimizer

    def attach(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Move to other optimizers. The step, the cuts and the rules carry on."""
        self._refuse_in_branch("attach")
        groups = Groups(optimizer, self._driver, self._run, self._options)
        groups.rates.build_schedules()
        before, self._host.optimizers = self._host.optimizers, groups.optimizers
        try:
            self._driver.load_state_dict(self._driver.state_dict())  # For new snapshots.
        except ValueError:
            self._host.optimizers = before
            raise
        self._first.is_placed = True
        self._follow(groups)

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
        is_new = not (self._first.is_placed or self._driver.has_updated or self._groups.were_driven)
        if is_new and "lr" in self._run.used and not self._first.rates_were_loaded:
            self._recover_own_rates(step)
        self.controller.seek(step)
        self._first.is_placed = True
        if not self._driver.has_updated:
            self._await_first_update()

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        self._driver.stepper.write()
        return [each.initial for each in self._groups.groups]

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        if (ranks := self._host.ranks()) is not None and is_in_a_save_by_all(ranks.size):
            self._driver.hook(DeferredLosses).share()
        return self._groups.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state and set the rates, or raise ValueError and change nothing."""
        self._refuse_in_branch("load_state_dict")
        state = migrations.upgraded(state_dict)
        field(state, "loss_scale", *OPTIONAL_NUMBER)
        self._groups.load_state_dict(state)
        self._first.is_placed = True
        self._await_first_update()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without a deadline, which belongs to one job."""
        host, file = self._host, self._driver.options.control_file
        options = self._options | {"scaler": host.scaler, "process_group": host.process_group}
        options["control_file"] = file.path if isinstance(file, ControlFile) else None
        options["model"] = next(iter(host.models), None)
        arguments = (self._groups.optimizers, self.controller, options, self.state_dict())
        return object.__new__, (type(self),), arguments

    def __setstate__(self, arguments: tuple[Any, ...]) -> None:
        optimizers, controller, options, state = arguments
        if options.get("model") is None:  # Format version 2 allowed a Rollback with no model.
            options = {**options, "model": torch.nn.Module()}
        self._is_unpickling = True
        Scheduler.__init__(self, optimizers, controller, **options)
        self.load_state_dict(state)

    def _follow(self, groups: Groups) -> None:
        self._groups, groups.on_load = groups, weakly(self._note_load)
        groups.follow(self._host)
        self._skips = Skips.if_scaled(groups.optimizers, self._host.scaler)
        self._await_first_update()

    def _drive_with(self, driver: Driver) -> None:
        self._driver = driver
        self._groups.drive_with(driver)

    def _refuse_in_branch(self, method: str) -> None:
        if self._is_in_branch:
            raise RuntimeError(f"{method} cannot be undone, so call it outside the branch")

    def _recover_own_rates(self, step: int) -> None:
        def rate_if_lr_were(lr: float) -> float:
            return to_controller(self._plan, self._run.with_lr(lr)).schedule(step)

        if (rates := rates_before_load(self._groups, rate_if_lr_were)) is not None:
            self._groups.rates.set_initial_rates(rates)
            self._groups.start(self._host, HostState(0))
            self._groups.follow(self._host)

    def _note_load(self, changed_rates: bool) -> None:
        if not (self._driver.has_updated or self._is_in_branch):
            self._first.rates_were_loaded |= changed_rates
            self._await_first_update()

    def _await_first_update(self) -> None:
        self._step: Callable[[Any, int], None] | None = None
        self._first.expect(self._driver, self._groups)

    def _first_step(self, loss: Any, by: int) -> None:
        self._first.begin()
        self._first.remove_hooks()
        repeats, skipped = 0, self._skips is not None and self._skips.take()
        if (wrapper := _wrappers.calling_wrapper()) is not None:
            repeats, scaler = _wrappers.step_once_per_update(wrapper)
            self._host.scaler = self._host.scaler or scaler
            self._skips = self._skips or Skips.if_scaled(self._groups.optimizers, scaler)
        elif _wrappers.is_called_by_deepspeed_under_fp16():
            self._refuse_unseen_skips()
        self._driver.step(loss, by, skipped)
        step = self._driver.step if self._skips is None else _with_skips(self._driver, self._skips)
        if loss is not None and not self._driver.watches_loss and self._metrics.never_fed():
            step = self._noting_rare_steps(step)
        self._step = self._ignoring(repeats, step)

    def _refuse_unseen_skips(self) -> None:
        if ControllerHandle(self.controller).watches_for_trouble:
            raise ValueError(
                "under fp16, DeepSpeed does not step its lr_scheduler on a skipped update, so no "
                "rule would see a NaN. Leave lr_scheduler= out, and call scheduler.step(loss) "
                "yourself after each engine.step() at an accumulation boundary"
            )

    def _ignoring(self, calls: int, then: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
        def ignore(loss: Any, by: int) -> None:
            self._step = self._ignoring(calls - 1, then)

        return ignore if calls else then

    def _noting_rare_steps(self, then: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
        """`ReduceLROnPlateau` is stepped once an epoch, with the metric. This one is not."""
        optimizer = self._groups.innermost()[0]
        weights = [each for group in optimizer.param_groups for each in group["params"]]

        def updates() -> float:  # One update changes a weight in place up to three times.
            return (
                updates_made(optimizer) or max((each._version for each in weights), default=0) / 3
            )

        before = updates()

        def step(loss: Any, by: int) -> None:
            self._step = then
            if updates() - before > 1 and (unfed := self._metrics.never_fed()):
                warn(
                    f"A rule watches {unfed[0]!r}, and step() gives it nothing. Call step() after "
                    f"each update, and observe({unfed[0]!r}, value) after each evaluation"
                )
            then(loss, by)

        return step


def _with_skips(driver: Driver, skips: Skips) -> Callable[[Any, int], None]:
    return lambda loss, by: driver.step(loss, by, skips.take())
