"""Keeping ruined weights, and scores that other weights earned, out of a trainer's checkpoints.

A save that the trainer asks its callbacks about can wait. Any other, as on SIGTERM, cannot, and so
is given sound weights.
"""

import math
import shutil
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

from transformers import Trainer, TrainerControl

from paceline._driver.hooks.held_saves import Save
from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.torch._callback_base import TrainerUpdates
from paceline.transformers import _internals
from paceline.transformers._arguments import modes_in

_INCOMPLETE_MARK = "checkpoint-is-incomplete.txt"  # The save on SIGTERM writes it first.


class GuardedCheckpoints:
    def __init__(
        self, trainer: Trainer, updates: TrainerUpdates, end_update: Callable[[], None]
    ) -> None:
        """`end_update` tells the session of the latest update, if nothing has yet."""
        self._trainer = trainer
        self._session = updates.session
        self._end_update = end_update
        # The steps at which the session last allowed a save, and last held one back.
        self._approved_step: int | None = None
        self._held_step: int | None = None
        self._is_saving = False
        self._is_score_stale = False  # Whether a restore has come since the last evaluation.

        patches = self._session.patches
        updates.host.on_restore(weakly(self._note_restore), patches)
        _internals.around_saves(trainer, self._save_checkpoint, self._save_model, patches)
        _internals.around_best_metric(trainer, self._record_if_best, patches)

    def decide_on_save(self, control: TrainerControl) -> None:
        if control.should_evaluate:  # Or it would be spent on NaN weights.
            self._session.check_weights()
        if not control.should_save:
            self._session.make_held_saves()
        elif self._session.request_save(Trainer, self._ask_for_save):
            self._ask_for_save()
        else:
            control.should_save = False
            self._approved_step = None
            self._held_step = self._step

    def note_evaluation(self) -> None:
        self._is_score_stale = False

    @property
    def _step(self) -> int:
        return self._trainer.state.global_step

    def _ask_for_save(self) -> None:
        self._trainer.control.should_save = True
        self._approved_step = self._step
        self._held_step = None

    def _note_restore(self) -> None:
        self._is_score_stale = True

    def _record_if_best(self, metrics: Mapping[str, float], record: Callable[[], bool]) -> bool:
        """The trainer will take this step's checkpoint for the weights that earned the score."""
        if self._is_score_stale:
            return False
        is_held = self._held_step == self._step
        # Weights that beat the best are not ruined, whatever the training loss has done.
        if is_held and not self._beats_the_best(metrics):
            return False
        is_best = record()
        if is_best and (is_held or self._trainer.args.save_strategy == "best"):
            self._ask_for_save()
        return is_best

    def _beats_the_best(self, metrics: Mapping[str, float]) -> bool:
        best = self._trainer.state.best_metric
        if best is None or not math.isfinite(best):
            return False
        return any(
            metrics[name] > best if mode == "max" else metrics[name] < best
            for name, mode in modes_in(self._trainer.args).items()
            if name in metrics
        )

    def _save_checkpoint(self, save: Save) -> None:
        folder = Path(self._trainer.args.output_dir or "", f"checkpoint-{self._step}")
        is_approved = self._approved_step == self._step
        self._approved_step = None
        if is_approved:
            self._make(save)
        elif not self._save_at_once(Trainer, save, self._ask_for_save):
            # A resume would take this folder for the latest checkpoint.
            if [file.name for file in folder.glob("*")] == [_INCOMPLETE_MARK]:
                shutil.rmtree(folder, ignore_errors=True)
            return
        self._session.note_checkpoint(folder)

    def _save_model(self, save: Save) -> None:
        if self._is_saving:  # It is a part of a checkpoint.
            save()
        else:
            self._save_at_once(Trainer.save_model, save, save)

    def _save_at_once(self, saver: Hashable, save: Save, save_later: Save) -> bool:
        self._end_update()
        is_alone = self._trainer.args.world_size > 1  # A timer starts each rank's save on SIGTERM.
        with self._session.urgent_save(saver, save_later, is_alone=is_alone) as may_save:
            if may_save:
                self._make(save)
        return may_save

    def _make(self, save: Save) -> None:
        self._is_saving = True
        try:
            save()
        finally:
            self._is_saving = False


def skip_saves(trainer: Trainer, patches: Patches) -> None:
    """For a trial of `tune`. Its checkpoints would push out a real run's, and be resumed from."""
    _internals.around_saves(trainer, lambda save: None, lambda save: None, patches)
