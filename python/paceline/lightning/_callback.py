"""A Lightning callback that drives the optimizers' rates from a plan."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline._driver import HostState, migrations, warn
from paceline._driver.dashboards import plan_config, telling
from paceline._driver.diagnostics import check_is_only_scheduler, refuse_other_schedule
from paceline._driver.host import Decision
from paceline._driver.losses import DeferredLosses
from paceline.lightning import _checkpoints
from paceline.lightning._metrics import LoggedMetrics
from paceline.lightning._packages import (
    Callback,
    Caller,
    LateCaller,
    add_callers,
    callbacks_of,
    remove_callers,
)
from paceline.lightning._progress import Progress
from paceline.lightning._swa import SwaCount
from paceline.torch._callback_base import TrainerCallbackBase, modules_held_by
from paceline.torch._groups import own_rate

_MOST_BATCHES_WITHOUT_LOSS = 100


class Scheduler(TrainerCallbackBase, Callback):
    """A callback that sets the rates of a trainer's optimizers from a plan, once per update.

    Rules on the loss get what `training_step` returns, averaged over accumulated batches. Other
    rules get the logged metric of their name, after the update, the validation or the epoch that
    logs it. The arguments are those of `paceline.torch.Scheduler`; the trainer supplies the others.

    >>> callback = Scheduler("cosine(lr, 0, total, warmup=0.05 * total)")
    """

    _loaded: dict[str, Any] | None = None
    _own_rates: tuple[float, ...] = ()
    _progress: Progress | None = None
    _is_training = _is_after_batch = _owes_validation = False

    @property
    def state_key(self) -> str:
        return "paceline.Scheduler"

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self._groups is None or self._progress is None:
            return self._loaded or {}
        return {**self._groups.state_dict(), **self._progress.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # The optimizers do not exist yet.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks", {})
        if not self._is_training or self.state_key not in states:
            return
        if trainer.world_size > 1 and _checkpoints.are_all_ranks_saving(trainer):
            self._driver.hook(DeferredLosses).share()
            states[self.state_key] = self.state_dict()
        if self._metrics.watched and self._is_after_batch:
            states[self.state_key]["owes_validation"] = _checkpoints.is_validation_next(trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = None  # `validate` and `test` restore callbacks too.
        self._leave(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.ckpt_path is not None:  # It is about to replace them with the rates last used.
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            self._own_rates = tuple(float(own_rate(group)) for group in groups)
            add_callers(trainer, [], [Caller(on_train_start=self._make_up_for_validation)])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        check_is_only_scheduler(trainer.callbacks, Scheduler)
        saved = migrations.upgraded(self._loaded) if self._loaded else None
        self._progress = progress = Progress(trainer, saved, self._progress)
        groups = self._groups_of(trainer.optimizers, progress.run)
        groups.rates.set_initial_rates(() if groups.were_driven else self._own_rates)
        groups.rates.derives_new_groups = bool(callbacks_of(trainer, "BaseFinetuning"))
        if trainer.lr_scheduler_configs:
            _check_own_schedulers(self._driver.has_plan)
            groups.ignore_external_writes = True
        averagers = callbacks_of(trainer, "StochasticWeightAveraging")
        if averagers and not self._driver.has_plan:
            refuse_other_schedule("the swa_lrs of StochasticWeightAveraging")
        self._loaded, self._own_rates = None, ()
        models = [pl_module, *modules_held_by(trainer.callbacks, torch.nn.Module)]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._host = self._new_host(
            models, scaler, functools.partial(_announce, trainer, pl_module)
        )
        self._host.also = [SwaCount(each, pl_module) for each in averagers]
        self._start(groups, self._host, HostState(progress.updates_done, saved), _modes_in(trainer))
        self._global_step, self._logged = trainer.global_step, LoggedMetrics(self._metrics)
        self._is_training, self._is_after_batch, self._batches_without_loss = True, False, 0
        self._owes_validation = bool(saved and saved.get("owes_validation"))
        self._join_callbacks(trainer)
        _log_plan(trainer, plan_config(self._driver))
        trainer.should_stop |= self.controller.stopped

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._progress is not None
        self._progress.epochs.epoch = trainer.current_epoch

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._progress is not None
        self._progress.epochs.batches_done, self._is_after_batch = batch_idx + 1, False
        self._driver.stepper.write()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._is_after_batch = True
        is_dict = type(outputs) is dict or isinstance(outputs, Mapping)  # The first is quicker.
        loss = outputs.get("loss") if is_dict else outputs
        accumulation = trainer.accumulate_grad_batches
        is_update = (global_step := trainer.global_step) != self._global_step
        if isinstance(loss, Tensor):
            self._collect(loss, is_alone=is_update and accumulation == 1)
        if not is_update:
            return
        self._global_step = global_step
        if self._batches or not pl_module.automatic_optimization:
            assert self._progress is not None
            self._batches_without_loss = 0
            # Lightning has divided each loss by the accumulation, even in a short last group.
            weight = accumulation / (self._batches or 1)
            self._finish_update(weight, self._progress.steps_since_last_update(global_step))
        else:
            self._note_missing_update()
        if self._logged.takes_each_update:
            self._take_logged(self._logged.after_update(trainer))
        if self._driver.controller.stopped:
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._is_after_batch = False

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_training:
            self._is_after_batch = False
            self._logged.before_validation(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._is_training and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._driver.evaluated()
            self._take_logged(self._logged.after_validation(trainer.callback_metrics))
            trainer.should_stop |= self.controller.stopped

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._leave(trainer)

    def _join_callbacks(self, trainer: Any) -> None:
        """The first ones act before a callback copies an average of the weights over the model."""
        remove_callers(trainer)
        first = [Caller(on_train_end=self._finish)]
        last: list[Caller] = []
        if self._held_saves.can_hold:
            _checkpoints.hold_saves(trainer, self._held_saves)
            # A rollback comes before the validation, or `EarlyStopping` would end the run on a NaN.
            first.append(Caller(on_validation_start=lambda _: self.safe_to_save()))
            last.append(Caller(on_train_batch_end=lambda _: self._held_saves.catch_up()))
        if self._metrics.watched:
            last.append(LateCaller(on_train_epoch_end=self._after_the_modules_epoch_end))
        add_callers(trainer, first, last)

    def _make_up_for_validation(self, trainer: Any) -> None:
        if self._owes_validation and trainer.enable_validation:
            _checkpoints.validate_now(trainer)

    def _note_missing_update(self) -> None:
        """`training_step` returned None, which is also what modules do with a NaN loss."""
        if self._skips is not None:
            self._skips.take()
        if not self._held_saves.can_hold:
            return
        self._batches_without_loss += 1
        if self._batches_without_loss == 1:
            self._is_ruined = math.isnan(self._host.weights().norm())
        if self._is_ruined or self._batches_without_loss > _MOST_BATCHES_WITHOUT_LOSS:
            self._driver.step(math.nan, 0, True)
            if self._held_saves.was_just_restored:
                self._batches_without_loss = 0

    def _after_the_modules_epoch_end(self, trainer: Any) -> None:
        table, validates = trainer.callback_metrics, trainer.enable_validation
        self._take_logged(self._logged.after_epoch(table, validates=validates))
        trainer.should_stop |= self.controller.stopped

    def _finish(self, trainer: Any) -> None:
        self._driver.finish()
        self._held_saves.catch_up()
        if self.controller.stopped and self._driver.has_updated:
            _checkpoints.save_at_stop(trainer)

    def _leave(self, trainer: Any) -> None:
        self._is_training = False
        self._leave_optimizers()
        _checkpoints.release_saves(trainer)
        remove_callers(trainer)


def _check_own_schedulers(has_plan: bool) -> None:
    if not has_plan:
        refuse_other_schedule("the scheduler from configure_optimizers")
    warn("paceline sets the rate, so the scheduler from configure_optimizers has no effect")


def _modes_in(trainer: Any) -> dict[str, str]:
    monitors = [*callbacks_of(trainer, "ModelCheckpoint"), *callbacks_of(trainer, "EarlyStopping")]
    return {each.monitor: each.mode for each in monitors if each.monitor and each.mode == "max"}


def _log_plan(trainer: Any, config: dict[str, str]) -> None:
    for logger in trainer.loggers:
        with telling(logger):
            # TensorBoard shows only a run's first hyperparameters, which are the module's.
            if "TensorBoard" in type(logger).__name__:
                for name, text in config.items():
                    logger.experiment.add_text(name, text, trainer.global_step)
            else:
                logger.log_hyperparams(config)


def _announce(trainer: Any, module: Any, decision: Decision) -> None:
    if decision.line is not None:
        module.print(decision.line)
    for logger in trainer.loggers:
        with telling(logger):
            logger.log_metrics(decision.as_metrics(), trainer.global_step)
