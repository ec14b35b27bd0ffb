"""One call of `trainer.train()`: what the callback passes between the trainer and its session."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import (
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import ExportableState

from paceline._core import ControllerHandle
from paceline._driver.host import SKIPPED_METRIC
from paceline._driver.stored import State
from paceline.torch._callback_base import TrainerUpdates
from paceline.transformers import _internals
from paceline.transformers._checkpoints import GuardedCheckpoints, skip_saves
from paceline.transformers._dashboards import UnloggedDecisions, log_plan


class Training:
    def __init__(
        self,
        trainer: Trainer,
        updates: TrainerUpdates,
        decisions: UnloggedDecisions,
        config: dict[str, str],
        *,
        has_plan: bool,
        resumes_at_epoch_end: bool,
    ) -> None:
        """`config` is what the loggers are told of the plan."""
        self.is_open = True
        self._trainer = trainer
        self._args = trainer.args
        self._updates = updates
        self._session = updates.session
        self._decisions = decisions
        self._unlogged_config = config
        self._has_plan = has_plan
        self._learning_rate = trainer.args.learning_rate
        self._has_one_batch_per_update = trainer.args.gradient_accumulation_steps == 1
        self._generates = hasattr(trainer, "generation_config") or hasattr(trainer, "use_vllm")

        self._may_owe_evaluation = resumes_at_epoch_end
        self._is_halted = False  # The plan had stopped before an epoch began.
        self._last_step = trainer.state.global_step  # The latest that the session was told of.
        self._has_just_evaluated = False
        self._has_evaluated = False
        self._has_logged_loss = False

        self._checkpoints: GuardedCheckpoints | None = None
        if self._session.is_guarded:
            self._checkpoints = GuardedCheckpoints(trainer, updates, self._end_update)
        patches = self._session.patches
        if self._session.is_trial:
            skip_saves(trainer, patches)
        _internals.after_training_step(trainer, self._take_loss, patches)
        _internals.replace_lr_scheduler(trainer, lambda: updates.writer.written_rates, patches)
        self._lr_scheduler = trainer.lr_scheduler
        _internals.add_callbacks(trainer, _First(self), _PacelineState(self), patches)

    def close(self) -> None:
        self.is_open = False
        self._updates.close()

    def state(self) -> dict[str, Any]:
        # After an error, transformers 4 asks for this once its next `train()` has set a new rate.
        if self._trainer.lr_scheduler is not self._lr_scheduler:
            self._updates.writer.expect_other_writes()
        own = {"learning_rate": self._learning_rate, "decisions": self._decisions.state()}
        return self._updates.writer.state_dict() | own

    # Training.

    def begin_epoch(self, control: TrainerControl) -> None:
        if self._unlogged_config:  # By now every logger has started its run, whatever its place.
            log_plan(self._trainer, self._unlogged_config, replaces_schedule=self._has_plan)
            self._unlogged_config = {}
        if self._may_owe_evaluation:
            self._may_owe_evaluation = False
            self._run_owed_evaluation()
        if self._session.controller.stopped:
            _internals.give_no_more_batches(self._trainer, self._session.patches)
            control.should_training_stop = True
            self._is_halted = True

    def begin_step(self) -> None:
        if self._has_just_evaluated:  # Only now has each evaluation set been reported.
            self._has_just_evaluated = False
            self._warn_of_missing_metrics()
        self._session.stepper.write()

    def _take_loss(self, loss: Tensor) -> None:
        self._updates.add_loss(loss, is_whole_update=self._has_one_batch_per_update)

    def end_step(self, control: TrainerControl) -> None:
        self._end_update()
        if self._generates:  # Sampling from NaN weights raises, before any loss can show them.
            self._session.check_weights()
        if self._session.controller.stopped:
            self._end_as_at_max_steps(control)

    def _end_update(self) -> None:
        """Once for each update. A callback before the scheduler's may have saved already."""
        step = self._trainer.state.global_step
        if step != self._last_step:
            self._last_step = step
            self._updates.end_update()  # `training_step` has already divided by the accumulation.

    def finish(self) -> None:
        state = self._trainer.state
        has_loaded_best = self._args.load_best_model_at_end and state.best_model_checkpoint
        if not has_loaded_best:
            self._session.finish()
        self.close()
        while self._decisions:  # No more rows will come for them to be added to.
            self._trainer.log(self._decisions.take_row())
        self._has_logged_loss = True  # Or it never will.
        self._warn_of_missing_metrics()

    def _end_as_at_max_steps(self, control: TrainerControl) -> None:
        args = self._args
        control.should_training_stop = True
        if args.eval_strategy == "steps" and args.eval_delay <= self._trainer.state.global_step:
            control.should_evaluate = True
        if args.save_strategy == "steps":
            control.should_save = True

    # Metrics.

    def take_row(self, row: dict[str, Any], control: TrainerControl) -> None:
        """The trainer is about to log this row. Feed the rules with it, and add decisions to it."""
        controller = self._session.controller
        if "loss" in row:
            self._has_logged_loss = True
            was_stopped = controller.stopped
            self._session.log(self._without_overflow(row))
            if controller.stopped and not was_stopped:
                self._end_as_at_max_steps(control)
            if self._session.metrics.watched:
                self.before_saving(control)
        if "loss" in row or "train_runtime" in row:
            added = self._decisions.take_row()
            skipped = ControllerHandle(controller).dropped
            if skipped:
                added[SKIPPED_METRIC] = skipped
            row.update(added)
            self._trainer.state.log_history[-1].update(added)

    def before_early_stopping(self) -> None:
        """An evaluation has just ended, and no other callback has seen it."""
        if self._checkpoints is not None:
            self._checkpoints.note_evaluation()
        callbacks = self._trainer.callback_handler.callbacks
        stoppers = [other for other in callbacks if isinstance(other, EarlyStoppingCallback)]
        if stoppers and self._session.is_rescuing():
            for stopper in stoppers:
                stopper.early_stopping_patience_counter = -1  # It is about to add 1.

    def take_evaluation(self, metrics: Mapping[str, float], control: TrainerControl) -> None:
        self._has_just_evaluated = True
        self._has_evaluated = True
        self._session.log(metrics, is_evaluation=True)
        if self._session.controller.stopped:
            control.should_training_stop = True
            if self._args.save_strategy == "steps":
                control.should_save = True
        if self._args.save_strategy == "best":  # The trainer decides on that after its callbacks.
            self._session.share_losses()

    def _run_owed_evaluation(self) -> None:
        """A checkpoint that was saved by its step comes before the evaluation of its epoch."""
        args = self._args
        metrics = self._session.metrics
        is_due = args.eval_strategy == "epoch" and args.eval_delay <= (
            self._trainer.state.epoch or 0
        )
        watched = [name for name in metrics.watched if name.startswith("eval_")]
        if is_due and watched and not any(map(metrics.is_up_to_date, watched)):
            self._trainer.evaluate()

    def _without_overflow(self, row: dict[str, Any]) -> dict[str, Any]:
        """A gradient that is not finite is no trouble by itself, if its update did not land."""
        is_watched = "grad_norm" in self._session.metrics.watched
        if not is_watched or math.isfinite(row.get("grad_norm") or 0):
            return row
        # Under fp16 the scaler overflows the gradients on purpose, to find its largest scale.
        scaler = self._trainer.accelerator.scaler
        is_on_purpose = scaler is not None and scaler.get_scale() > 1
        return row | {"grad_norm": None} if is_on_purpose or self._session.drops_updates else row

    def _warn_of_missing_metrics(self) -> None:
        """Only of a kind of row that the trainer has already logged."""
        metrics = self._session.metrics
        still_to_come = [
            name
            for name in metrics.watched
            if not (self._has_evaluated if name.startswith("eval_") else self._has_logged_loss)
        ]
        metrics.warn_if_missing(still_to_come=still_to_come)

    # Checkpoints.

    def before_saving(self, control: TrainerControl) -> None:
        """Every other callback has had its say."""
        session = self._session
        if self._is_halted:
            control.should_save = False
            control.should_evaluate = False
            return
        if control.should_training_stop:
            session.finish()
            control.should_evaluate = control.should_evaluate and session.has_time_to_evaluate()
        if self._checkpoints is not None:
            self._checkpoints.decide_on_save(control)
        elif control.should_save:
            session.share_losses()


class _First(TrainerCallback):
    """Stands before the other callbacks, so that the rows that they log have the decisions."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training.take_row(kwargs["logs"], control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training.before_early_stopping()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training.finish()  # Before the loggers close their runs.


class _PacelineState(TrainerCallback, ExportableState):
    """Stands behind the other callbacks, which may ask for a save or a stop.

    It also puts the state in trainer_state.json, under this class's name, which must not change.
    The Scheduler cannot be the ExportableState itself: a trainer that restores callbacks replaces
    them with new ones built from JSON, which would lose the rules.
    """

    def __init__(self, training: Training | None = None) -> None:
        self._training = training

    def state(self) -> dict[str, Any]:
        own = {} if self._training is None else self._training.state()
        return {"args": {}, "attributes": {}, "paceline": own}

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._training is not None:
            self._training.before_saving(control)

    on_evaluate = on_step_end
    on_epoch_end = on_step_end


def stored_state_in(state: TrainerState) -> State | None:
    """What a checkpoint held. This also makes the entry that the trainer updates at each save."""
    callbacks: Any = state.stateful_callbacks
    stored: State | None = callbacks.setdefault(_PacelineState.__name__, {}).get("paceline")
    return stored if state.global_step else None
