"""An LRScheduler that a paceline plan drives."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._core import Controller, ControllerHandle
from paceline._driver import migrations, stored
from paceline._driver.adapter import LoopAdapter
from paceline._driver.branch import BranchAction
from paceline._driver.diagnostics import warn_if_patience_is_short
from paceline._driver.driver import Driver
from paceline._driver.options import ControlPath, OnEvent, Options, unpickled_options
from paceline._driver.plans import LOSS, Plan, Rules, RunInfo, RunView, to_controller
from paceline._driver.resume import HostState
from paceline._driver.session import Session
from paceline._driver.tuned import total_of_loop, tuned_of
from paceline._support.reporting import warn
from paceline._support.weak import weakly
from paceline.control_file import ControlFile
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots
from paceline.torch import _internals
from paceline.torch._first_update import FirstUpdate
from paceline.torch._group_writer import GroupWriter
from paceline.torch._groups import Groups
from paceline.torch._host import LoopHost
from paceline.torch._losses import AccumulatedLoss
from paceline.torch._optimizers import estimate_updates
from paceline.torch._own_rates import rates_before_load
from paceline.torch._skips import Skips
from paceline.torch._tensors import to_scalar

Loss = Tensor | SupportsFloat | None


class Scheduler(LoopAdapter, _internals.SteppedByAccelerate, LRScheduler):
    """Set optimizers' rates from a plan. Call `step(loss)` once after each update.

    A group that is added later has the ratio of its initial rate too. If all groups start at 0, all
    follow the plan. Cuts, rewarms and deadlines act in proportion on a group that has a schedule of
    its own. Under a pin or an anneal, the groups keep the proportions that they had when it began.

    A tensor rate is filled in place, and stays the same tensor when the optimizer is loaded. It
    holds 1e-30 for 0, where torch's Adam would give NaN. No key is added to a group.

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
        extra: Schedules for other group keys, such as `{"weight_decay": s, "betas[0]": s}`. Every
            group that has the key gets the value itself, with no ratio and no cuts. But a group
            that was built with no weight decay, while others have some, keeps none.
        sync_every: How many losses come to the host at a time. A decision takes effect at most two
            such periods late. The default is 32 for accelerator tensors and distributed runs, or
            fewer for a short run of `auto`. Otherwise it is 1, which acts on each loss at once.
        scaler: A `GradScaler`. Call `step` after `scaler.update()`, and a skipped update does not
            advance the schedule.
        process_group: The ranks that average their losses; by default, all.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        total, epoch: The run's and an epoch's length, for a plan that uses these names. In a
            trial of `tune`, `total` is the trial's length, whatever is given here.
        schedules: A schedule of its own for a group, by its index across the optimizers.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        model: The module that is trained, which a `Rollback` and `branch` need. With it, a dropped
            update also leaves batch normalisation's statistics as they were.
        snapshots: How many `Snapshots` to keep for a `Rollback`, and how far apart.
        on_event: A function that is called with each `Event`, on the first rank.
        skip_non_finite: Whether to drop each update whose gradient is not finite, and count it in
            `skipped`. By default it does if the plan has a `Rollback`. It needs no snapshot.
    """

    _is_unpickling = False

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
        skip_non_finite: bool | None = None,
    ) -> None:
        # The base class's constructor takes one optimizer, patches it and steps: it is not called.
        options = Options(
            rules=rules,
            sync_every=sync_every,
            control_file=control_file,
            deadline=deadline,
            rewarm=rewarm,
            snapshots=snapshots,
            on_event=on_event,
            skip_non_finite=skip_non_finite,
        )
        self._driver = Driver(plan, LoopHost, options)
        self._plan = plan
        self._total = total
        self._epoch = epoch
        self._extra = dict(extra or {})
        self._schedules = dict(schedules or {})
        self._run = RunInfo.from_arguments(total=total_of_loop(plan, total), epoch=epoch)
        self._host = LoopHost(process_group, [] if model is None else [model], scaler)
        self._branch: Session | None = None
        self._accumulated = AccumulatedLoss()  # Only accelerate tells of each batch.

        self._start_step_was_set = False  # By a load, `attach` or `last_epoch`.
        self._rates_were_loaded = False
        self._has_stepped = False  # Since it was built or last loaded.
        self._updates_at_first_step: float | None = None  # Only until the second step.
        # The fast path, `session.step`. It is None until the first steps' checks are done, and
        # whenever a scaler's skips must be read.
        self._compiled_step: Callable[[Loss, int], None] | None = None

        groups = self._new_groups(optimizer)
        groups.start_session(self._driver, self._host, HostState(None if groups.were_driven else 0))
        if not self._is_unpickling:
            groups.check_plan(self._driver)
            warn_if_patience_is_short(self.controller)
        self._writer = self._new_writer(groups)
        self._skips = self._new_skips(groups)
        self._first_update = self._new_first_update()
        _internals.patch_accelerate()

    def step(self, loss: Loss = None, *, by: int = 1) -> None:
        """Say that one update is done, and set the rates for the next.

        Args:
            loss: The update's loss, if a rule watches it. It may stay on its device.
            by: How far the plan's step moves. It may count the update's tokens or samples.
        """
        (self._compiled_step or self._step_with_checks)(loss, by)

    def observe(self, metric: str, value: Loss) -> None:
        """Feed the rules on a metric now. Every rank must call this.

        Args:
            metric: The name that a rule has as its `metric`.
            value: This rank's value, or None if it has none. The ranks' values are averaged.

        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        >>> scheduler = Scheduler(optimizer, rules="Rule(Patience(1), Cut(0.5), metric='val_loss')")
        >>> for val_loss in 1.0, 2.0:
        ...     scheduler.observe("val_loss", val_loss)
        >>> scheduler.get_last_lr()
        [0.25]
        """
        self._session.observe(metric, value)

    @contextlib.contextmanager
    def branch(self, *actions: BranchAction) -> Iterator[Controller]:
        """Train under these actions in a `with` block, and then go on as if that had not been.

        In the block, `stopped` turns true at their end, and no rule sees a loss or a metric. On
        leaving, after an error too, the model, the optimizers, the scaler, the plan and the random
        state are as they were. Every rank must enter it. It gives the branch's controller.

        That covers frozen weights, buffers, gradients, the optimizers' groups and settings,
        `Snapshots(also=...)` and accelerate's count of accumulated batches. It also covers the
        modules' Python attributes: numbers, containers, arrays, dataclasses, namespaces, random
        generators and objects with a `state_dict`, but not the inside of any other object. Another
        optimizer of the model's weights gets back its moments, and its rate only if `also` names it
        and its scheduler.

        A branch reports no events. A control file's `stop` ends it, and other new orders wait. A
        deadline cools it down and ends it. `attach` and `load_state_dict` raise in the block.

        Each rank keeps a whole copy of its own state, so that it can undo the branch alone after an
        error. The guard gives up all but two of its snapshots if need be. A branch is refused if it
        still does not fit, if the run has stopped, for an `Anneal` during another, before `auto`
        has found its peak, and under DeepSpeed.

        Args:
            actions: An `Anneal` or a `Stop`, which ends the branch, and any `Cut` or `Rewarm`.

        >>> model = torch.nn.Linear(1, 1)
        >>> scheduler = Scheduler(torch.optim.SGD(model.parameters(), lr=0.5), model=model)
        >>> with scheduler.branch(Anneal(10)):
        ...     while not scheduler.stopped:
        ...         scheduler.step()
        >>> scheduler.last_epoch, scheduler.get_last_lr()
        (0, [0.5])
        """
        outer = self._session
        outer.check_branch(actions)
        self._begin()  # A run that has made no update takes its first snapshot now.
        accumulated = copy.copy(self._accumulated)
        try:
            with outer.branch(*actions) as branch:
                self._restore_accumulation_on_undo(branch.patches)
                self._switch_to(branch)
                yield branch.controller
        finally:
            self._switch_to(outer)
            self._accumulated = accumulated
            if self._skips is not None:  # An error may have come between an update and its step.
                self._skips.take()

    def attach(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Move to other optimizers. The step, the cuts and the rules carry on.

        Under a rule on blow-ups, every rank must call it. Snapshots are taken anew from here.

        Args:
            optimizer: An optimizer, or a list of them.
        """
        self._refuse_in_branch("attach")
        groups = self._new_groups(optimizer)
        groups.rates.build_schedules()
        if self._session.is_guarded:
            self._session.finish()  # The snapshots are about to be replaced.
        self._host.optimizers = groups.optimizers
        try:
            self._driver.load_state_dict(self._driver.state_dict())  # For new snapshots.
        except ValueError:
            self._host.optimizers = self._groups.optimizers
            raise
        self._writer.close()
        self._writer = self._new_writer(groups)
        self._skips = self._new_skips(groups)
        self._start_step_was_set = True
        self._await_first_update()

    @property
    def controller(self) -> Controller:
        """The plan, with its step, its rate and its events. In a branch, it is the branch's."""
        return self._session.controller

    # What torch's own schedulers have.

    def get_last_lr(self) -> list[float | Tensor]:
        """Each group's rate, across all the optimizers, as floats and without a host read."""
        return list(self._writer.current_rates())

    def get_lr(self) -> list[float | Tensor]:
        """The same as `get_last_lr`."""
        return self.get_last_lr()

    get_last_host_lrs = get_lr  # What torchtitan logs.

    @property
    def optimizer(self) -> Optimizer:
        """The first optimizer. Trainers set it to a wrapper round the same groups."""
        return self._groups.optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._groups.optimizers[0] = optimizer

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        """The rate that the program gave each group."""
        self._session.stepper.write()  # This finds any group that has been added.
        return [group.initial for group in self._groups.groups]

    @property
    def last_epoch(self) -> int:
        """The plan's step. Set it to join a run whose checkpoint has no state of paceline's."""
        return self.controller.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        if step < 0:  # SequentialLR does this, to undo the first step of torch's own schedulers.
            raise TypeError(
                "a paceline Scheduler cannot be part of SequentialLR. Join the stages in one plan "
                "with paceline.chain"
            )
        if self._may_have_taken_loaded_rates_for_lr():
            self._recover_own_rates(step)
        self.controller.seek(step)
        if self._branch is None:
            self._start_step_was_set = True
            if not self._session.has_updated:
                self._await_first_update()

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        ranks = self._host.ranks()
        if ranks is not None and _internals.is_in_a_save_by_all(ranks.size):
            self._session.share_losses()
        return self._writer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state and set the rates, or raise ValueError and change nothing.

        Args:
            state_dict: What `state_dict` gave, in this release or an earlier one.
        """
        self._refuse_in_branch("load_state_dict")
        state = migrations.upgraded(state_dict)
        stored.field(state, "loss_scale", *stored.OPTIONAL_NUMBER)
        self._session.stepper.write()  # This finds any group that has been added.
        rates = self._groups.rates
        session = self._driver.load_state_dict(state, rates.run_after_loading(state))
        rates.load(state)
        self._writer.write_for(session)
        self._start_step_was_set = True
        self._await_first_update()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without a deadline, which belongs to one job."""
        arguments = self._driver.options.to_pickle()
        for name in "rules", "unit", "deadline":  # The controller has the rules.
            del arguments[name]
        file = arguments["control_file"]
        arguments |= {
            "total": self._total,
            "epoch": self._epoch,
            "extra": self._extra,
            "schedules": self._schedules,
            "scaler": self._host.scaler,
            "process_group": self._host.process_group,
            "control_file": file.path if isinstance(file, ControlFile) else None,
            "model": next(iter(self._host.models), None),
            "tuned": tuned_of(self.controller),  # A controller's own pickle leaves it out.
        }
        pickled = (self._groups.optimizers, self.controller, arguments, self.state_dict())
        return object.__new__, (type(self),), pickled

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        optimizers, controller, arguments, state = pickled
        ControllerHandle(controller).set_tuned(arguments.pop("tuned", None))
        if arguments.get("model") is None:  # Format version 2 allowed a Rollback with no model.
            arguments = {**arguments, "model": torch.nn.Module()}
        self._is_unpickling = True
        Scheduler.__init__(self, optimizers, controller, **unpickled_options(arguments))
        self.load_state_dict(state)

    # The session and the groups.

    @property
    def _session(self) -> Session:
        return self._branch or self._driver.session

    @property
    def _groups(self) -> Groups:
        return self._writer.groups

    def _new_groups(self, optimizer: Optimizer | Sequence[Optimizer]) -> Groups:
        return Groups(optimizer, self._run, self._schedules, self._extra, self._plan)

    def _new_skips(self, groups: Groups) -> Skips | None:
        is_trial = self._driver.session.is_trial
        return Skips.if_scaled(groups.optimizers, self._host.scaler, is_trial=is_trial)

    def _new_writer(self, groups: Groups) -> GroupWriter:
        on_load = weakly(self._after_optimizer_load)
        return GroupWriter(groups, self._host, self._session, on_load=on_load)

    def _switch_to(self, session: Session) -> None:
        self._branch = session if session.is_branch else None
        self._compiled_step = None
        self._writer.write_for(session)

    def _refuse_in_branch(self, method: str) -> None:
        if self._branch is not None:
            raise RuntimeError(f"{method} cannot be undone, so call it outside the branch")

    # Until the first update.

    def _new_first_update(self) -> FirstUpdate:
        return FirstUpdate(
            self._session,
            self._host,
            self._groups,
            has_plan=self._plan is not None,
            start_step_was_set=self._start_step_was_set,
            rates_were_loaded=self._rates_were_loaded,
        )

    def _await_first_update(self) -> None:
        self._has_stepped = False
        self._compiled_step = None
        self._first_update.hooks.undo()
        self._first_update = self._new_first_update()

    def _begin(self) -> None:
        self._first_update.begin()
        self._first_update.hooks.undo()

    def _after_optimizer_load(self, changed_rates: bool) -> None:
        if self._branch is None and not self._session.has_updated:
            self._rates_were_loaded |= changed_rates
            self._await_first_update()

    def _may_have_taken_loaded_rates_for_lr(self) -> bool:
        """That happens if the optimizer was loaded before this scheduler was built."""
        if self._start_step_was_set or self._rates_were_loaded or self._groups.were_driven:
            return False
        if self._branch is not None or self._session.has_updated:
            return False
        return "lr" in self._groups.names_used(self._driver)

    def _recover_own_rates(self, step: int) -> None:
        def rate_if_lr_were(lr: float) -> float:
            return to_controller(self._plan, RunView(self._run.with_lr(lr))).schedule(step)

        rates = rates_before_load(self._groups, rate_if_lr_were)
        if rates is not None:
            self._groups.rates.set_initial_rates(rates)
            session = self._groups.start_session(self._driver, self._host, HostState(0))
            self._writer.write_for(session)

    # A step that needs Python.

    def _step_with_checks(self, loss: Loss, by: int) -> None:
        if not self._has_stepped:
            _internals.check_accelerate_is_patched()
            if _internals.is_called_by_deepspeed_under_fp16():
                self._refuse_unseen_skips()
        self._end_update(loss, by, False)

    def _end_update(self, loss: Loss, by: int, was_skipped: bool) -> None:
        session = self._session
        if not self._has_stepped:
            self._begin()
            self._has_stepped = True
            if loss is not None and not session.watches_loss and session.metrics.never_fed():
                self._updates_at_first_step = self._estimate_updates()
        elif self._updates_at_first_step is not None:
            self._warn_if_stepped_by_epoch(self._estimate_updates() - self._updates_at_first_step)
            self._updates_at_first_step = None
        if self._skips is None and self._updates_at_first_step is None:
            self._compiled_step = session.step
        if self._skips is None:
            session.step(loss, by, was_skipped)
        else:
            self._writer.after_scaled_update()
            session.step(loss, by, self._skips.take())

    def _estimate_updates(self) -> float:
        return estimate_updates(self._groups.innermost_optimizers()[0])

    def _warn_if_stepped_by_epoch(self, updates_between_steps: float) -> None:
        """`ReduceLROnPlateau` is stepped once an epoch, with the metric. This one is not."""
        unfed = self._session.metrics.never_fed()
        if updates_between_steps > 1 and unfed:
            warn(
                f"A rule watches {unfed[0]!r}, and step() gives it nothing. Call step() after "
                f"each update, and observe({unfed[0]!r}, value) after each evaluation"
            )

    def _refuse_unseen_skips(self) -> None:
        if ControllerHandle(self.controller).watches_for_trouble:
            raise ValueError(
                "under fp16, DeepSpeed does not step its lr_scheduler on a skipped update, so no "
                "rule would see a NaN. Leave lr_scheduler= out, and call scheduler.step(loss) "
                "yourself after each engine.step() at an accumulation boundary"
            )

    # Under accelerate.

    def _adopt_scaler(self, scaler: "torch.amp.GradScaler") -> None:
        if self._host.scaler is None:
            self._host.scaler = scaler
            self._skips = self._new_skips(self._groups)
            self._compiled_step = None

    def _end_batch(
        self, is_update: bool, was_skipped: bool, /, loss: Loss = None, *, by: int = 1
    ) -> None:
        if by != 1 and not is_update:  # It may be meant as the batch's share, or as the whole.
            raise ValueError(
                "under accelerate's accumulation, give `by` only with the batch that ends an "
                "update, and count all of its batches: "
                "step(loss, by=tokens_of_update if accelerator.sync_gradients else 1)"
            )
        is_only_batch = is_update and not self._accumulated.batches
        if self._session.watches_loss and not is_only_batch:
            scalar = to_scalar(LOSS, loss)
            if scalar is not None:
                self._accumulated.add(scalar)
            if is_update:
                loss = self._accumulated.take_mean()
        if is_update and was_skipped and self._skips is None:  # `prepare` has shown no scaler.
            self._end_update(loss, by, True)
        elif is_update:
            self.step(loss, by=by)
