"""One call of `trainer.fit`: what the callback passes between the trainer and its session."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from paceline._support.patches import Patches
from paceline.lightning import _checkpoints, _internals
from paceline.lightning._metrics import LoggedMetrics
from paceline.lightning._packages import Callback, Trainer, callbacks_of
from paceline.lightning._progress import Progress
from paceline.torch._callback_base import TrainerUpdates


class Caller(Callback):
    """Calls functions at another place among the callbacks than the scheduler's own."""

    def __init__(self, **hooks: Callable[[], object]) -> None:
        for name, function in hooks.items():
            setattr(self, name, _ignoring_arguments(function))


def _ignoring_arguments(function: Callable[[], object]) -> Callable[..., object]:
    return lambda *_, **__: function()


class Fit:
    def __init__(
        self, trainer: Trainer, updates: TrainerUpdates, progress: Progress, *, moves_by_share: bool
    ) -> None:
        """`moves_by_share` is for a plan that uses the run's length, as `Progress` explains."""
        self.progress = progress
        self.is_training = True
        self._trainer = trainer
        self._updates = updates
        self._session = updates.session
        self._moves_by_share = moves_by_share
        self._logged = LoggedMetrics(trainer, self._session.metrics)
        self._global_step = trainer.global_step
        self._is_just_after_batch = False
        self._join_trainer(self._session.patches)
        self._pass_on_stop()

    def close(self) -> None:
        self.is_training = False
        self._updates.close()

    def _join_trainer(self, patches: Patches) -> None:
        trainer = self._trainer
        session = self._session
        # The first ones act before a callback copies an average of the weights over the model.
        first = [Caller(on_train_end=self._finish)]
        last = []
        if session.is_guarded:
            _checkpoints.GuardedCheckpoints(trainer, self._updates)  # Its patches keep it.
            for stopper in callbacks_of(trainer, "EarlyStopping"):
                _internals.excuse_early_stopping(stopper, session.is_rescuing, patches)
            # A rollback comes before the validation, or `EarlyStopping` would end the run on a NaN.
            first.append(Caller(on_validation_start=session.check_weights))
            last.append(Caller(on_train_batch_end=session.make_held_saves))
        if session.is_trial:
            _checkpoints.skip_saves(trainer, patches)
        if session.metrics.watched:
            _internals.after_modules_epoch_end(trainer, self._after_modules_epoch_end, patches)
        _internals.add_callbacks(trainer, first, last, patches)

    # Training.

    def start_batch(self, index: int) -> None:
        self.progress.epochs.batches_done = index + 1
        self._is_just_after_batch = False
        self._session.stepper.write()

    def end_batch(self, outputs: object) -> None:
        """`outputs` is what `training_step` returned."""
        trainer = self._trainer
        updates = self._updates
        self._is_just_after_batch = True
        global_step = trainer.global_step
        is_update = global_step != self._global_step
        accumulation = trainer.accumulate_grad_batches
        loss = outputs.get("loss") if isinstance(outputs, dict | Mapping) else outputs
        if isinstance(loss, Tensor):
            updates.add_loss(loss, is_whole_update=is_update and accumulation == 1)
        if not is_update:
            return
        self._global_step = global_step
        if updates.batches or not trainer.lightning_module.automatic_optimization:
            # Lightning has divided each loss by the accumulation, even in a short last group.
            weight = accumulation / (updates.batches or 1)
            by = self.progress.advance(global_step) if self._moves_by_share else 1
            updates.end_update(weight, by)
        else:
            updates.end_batch_without_loss()
        if self._logged.watched_at_each_update:
            self._session.log(self._logged.after_update())
        self._pass_on_stop()

    def end_epoch(self) -> None:
        self._is_just_after_batch = False

    def _after_modules_epoch_end(self) -> None:
        self._session.log(self._logged.after_epoch())
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if self._session.controller.stopped:
            _internals.stop_now(self._trainer, self._session.patches)

    def _finish(self) -> None:
        self._session.finish()
        self._session.make_held_saves()
        if self._session.controller.stopped and self._session.has_updated:
            _checkpoints.save_at_stop(self._trainer)

    # Validation.

    def start_validation(self) -> None:
        self._is_just_after_batch = False
        self._logged.before_validation()

    def end_validation(self) -> None:
        if self._trainer.state.fn == "fit" and not self._trainer.sanity_checking:
            self._session.log(self._logged.after_validation(), is_evaluation=True)
            self._pass_on_stop()

    def run_owed_validation(self) -> None:
        """The checkpoint that the run resumed from was saved just before a validation."""
        saved = self._session.resumed_from
        if saved and saved.get("owes_validation") and self._trainer.enable_validation:
            _internals.validate_now(self._trainer)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        return self._updates.writer.state_dict() | self.progress.state()

    def state_for_checkpoint(self) -> dict[str, Any]:
        """Unlike `state_dict`, it is asked for only in a save, and so may use the other ranks."""
        trainer = self._trainer
        if trainer.world_size > 1 and _internals.are_all_ranks_saving(trainer):
            self._session.share_losses()
        state = self.state_dict()
        if self._session.metrics.watched and self._is_just_after_batch:
            state["owes_validation"] = _internals.is_validation_next(trainer)
        return state
