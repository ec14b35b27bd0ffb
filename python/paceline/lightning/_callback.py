"""A Lightning callback that drives the optimizers' rates from a plan."""

import functools
from collections.abc import Sequence
from typing import Any

from paceline._driver import migrations
from paceline._driver.dashboards import plan_config
from paceline._driver.diagnostics import check_is_only_scheduler, refuse_other_schedule
from paceline._driver.resume import HostState
from paceline._support.patches import Patches
from paceline._support.reporting import warn
from paceline.lightning import _dashboards, _internals
from paceline.lightning._fit import Caller, Fit
from paceline.lightning._packages import (
    Callback,
    LightningModule,
    Trainer,
    all_callbacks,
    callbacks_of,
)
from paceline.lightning._progress import Progress
from paceline.torch._callback_base import TrainerCallbackBase, modules_held_by
from paceline.torch._host import TorchHost
from paceline.torch._record import rate_before_torch_scheduler


class Scheduler(TrainerCallbackBase, Callback):
    """A callback that sets the rates of a trainer's optimizers from a plan, once per update.

    Rules on the loss get what `training_step` returns, averaged over accumulated batches. Other
    rules get the logged metric of their name, after the update, the validation or the epoch that
    logs it.

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
            The trainer supplies `total` and `epoch`. By default it is the optimizer's own rate.
        rules, extra, sync_every, control_file, process_group: As for `paceline.torch.Scheduler`.
        schedules, rewarm, deadline, snapshots, on_event, skip_non_finite: Likewise.

    >>> callback = Scheduler("cosine(lr, 0, total, warmup=0.05 * total)")
    """

    # A pickle holds none of these.
    _fit: Fit | None = None  # The latest.
    # What a resume has given it before training starts.
    _loaded_state: dict[str, Any] | None = None
    _rates_before_load: Sequence[float] = ()
    _resume_patches: Patches | None = None

    # Saving and loading.

    @property
    def state_key(self) -> str:
        return "paceline.Scheduler"

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state or self._fit is None:
            return self._loaded_state or {}
        return self._fit.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict  # The optimizers do not exist yet.

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = checkpoint.get("callbacks", {})
        if self._fit is not None and self._fit.is_training and self.state_key in states:
            states[self.state_key] = self._fit.state_for_checkpoint()

    # The start and the end of a fit.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded_state = None  # `validate` and `test` restore callbacks too.
        self._leave_trainer()  # An error may have ended the last fit.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            return
        # The checkpoint is about to replace these with the rates that were last used.
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._rates_before_load = [float(rate_before_torch_scheduler(group)) for group in groups]
        # A validation needs every other callback to have started.
        self._resume_patches = Patches()
        last = Caller(on_train_start=self._run_owed_validation)
        _internals.add_callbacks(trainer, [], [last], self._resume_patches)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_is_only_scheduler(all_callbacks(trainer), Scheduler)
        saved = migrations.upgraded(self._loaded_state) if self._loaded_state else None
        progress = Progress(trainer, saved, None if self._fit is None else self._fit.progress)
        groups = self._new_groups(trainer.optimizers, progress.run)
        groups.rates.set_initial_rates(() if groups.were_driven else self._rates_before_load)
        groups.rates.callback_sets_ratios = bool(callbacks_of(trainer, "BaseFinetuning"))
        _check_other_schedules(trainer, has_plan=self._driver.has_plan)
        self._loaded_state = None
        self._rates_before_load = ()

        updates = self._begin(
            groups,
            self._host_for(trainer, pl_module),
            HostState(progress.updates_done, saved, modes=_modes_in(trainer)),
            expects_other_writes=bool(trainer.lr_scheduler_configs),
        )
        uses_length = not groups.names_used(self._driver).isdisjoint(["total", "epoch"])
        self._fit = Fit(trainer, updates, progress, moves_by_share=uses_length)
        _dashboards.log_plan(trainer, plan_config(self._driver))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave_trainer()

    def _host_for(self, trainer: Trainer, module: LightningModule) -> TorchHost:
        averagers = callbacks_of(trainer, "StochasticWeightAveraging")
        return self._new_host(
            models=[module, *modules_held_by(all_callbacks(trainer))],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            announce=functools.partial(_dashboards.announce, trainer, module),
            also=[_internals.SwaCount(averager, module) for averager in averagers],
            show_skipped=functools.partial(_dashboards.show_skipped, trainer),
        )

    def _run_owed_validation(self) -> None:
        if self._fit is not None:
            self._fit.run_owed_validation()

    def _leave_trainer(self) -> None:
        if self._resume_patches is not None:
            self._resume_patches.undo()
        if self._fit is not None:
            self._fit.close()

    # During a fit.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.progress.epochs.epoch = trainer.current_epoch

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        assert self._fit is not None
        self._fit.start_batch(batch_idx)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        assert self._fit is not None
        self._fit.end_batch(outputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.end_epoch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._fit.is_training:
            self._fit.start_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._fit.is_training:
            self._fit.end_validation()


def _check_other_schedules(trainer: Trainer, *, has_plan: bool) -> None:
    if trainer.lr_scheduler_configs:
        if not has_plan:
            refuse_other_schedule("the scheduler from configure_optimizers")
        warn("paceline sets the rate, so the scheduler from configure_optimizers has no effect")
    if callbacks_of(trainer, "StochasticWeightAveraging") and not has_plan:
        refuse_other_schedule("the swa_lrs of StochasticWeightAveraging")


def _modes_in(trainer: Trainer) -> dict[str, str]:
    """The metrics that the program's other callbacks maximise. "min" is their default."""
    monitors = [*callbacks_of(trainer, "ModelCheckpoint"), *callbacks_of(trainer, "EarlyStopping")]
    return {
        callback.monitor: callback.mode
        for callback in monitors
        if callback.monitor and callback.mode == "max"
    }
