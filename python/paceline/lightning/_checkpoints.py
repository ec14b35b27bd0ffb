"""Keeping ruined weights, and scores that other weights earned, out of a trainer's checkpoints.

Every save passes through `trainer.save_checkpoint`, which cannot wait and so is given sound
weights. A `ModelCheckpoint` can wait, and is asked to do so before it changes its own records.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.lightning import _internals
from paceline.lightning._packages import Trainer, callbacks_of
from paceline.torch._callback_base import TrainerUpdates

# These are no scores. Monitoring one is the usual way to keep the last few checkpoints.
_COUNTERS = ("step", "global_step", "epoch")


class GuardedCheckpoints:
    def __init__(self, trainer: Trainer, updates: TrainerUpdates) -> None:
        self._trainer = trainer
        self._session = updates.session
        self._is_approved = False  # While a saver makes a save that the session has allowed.
        self._stale_scores: Mapping[str, object] = {}  # Those logged before the last restore.

        patches = self._session.patches
        updates.host.on_restore(weakly(self._note_restore), patches)
        _internals.around_save_checkpoint(trainer, self._save_checkpoint, patches)
        for saver in callbacks_of(trainer, "ModelCheckpoint"):
            save = _internals.saving_function(
                trainer, saver, with_best=not _scores_stored_by(saver)
            )
            save_later = functools.partial(self._approved, save)
            save_if_allowed = functools.partial(self._save_if_allowed, saver, save_later)
            _internals.around_savers_methods(saver, save_if_allowed, patches)

    def _note_restore(self) -> None:
        self._stale_scores = dict(self._trainer.callback_metrics)

    def _save_if_allowed(
        self, saver: Any, save_later: Callable[[], None], save: Callable[[], None], is_best: bool
    ) -> None:
        """`is_best` is for the saver's top k, and otherwise it is for its last checkpoint."""
        if not _internals.are_all_ranks_saving(self._trainer):
            save()
            return
        is_sound = self._session.request_save(saver, save_later)
        scores = _scores_stored_by(saver)
        if is_best and scores:
            # Weights that beat the best are not ruined, whatever the training loss has done.
            is_allowed = self._are_fresh(scores) and (is_sound or self._beats_the_best(saver))
        else:
            is_allowed = is_sound
        if is_allowed:
            self._approved(save)

    def _approved(self, save: Callable[[], None]) -> None:
        self._is_approved = True
        try:
            save()
        finally:
            self._is_approved = False

    def _are_fresh(self, scores: set[str]) -> bool:
        logged = self._trainer.callback_metrics
        names = scores & logged.keys()
        return self._on_all_ranks(all(logged[n] is not self._stale_scores.get(n) for n in names))

    def _beats_the_best(self, saver: Any) -> bool:
        score = self._trainer.callback_metrics.get(saver.monitor)
        best: Tensor | None = saver.best_model_score
        if saver.monitor in _COUNTERS or score is None or best is None or not math.isfinite(best):
            return self._on_all_ranks(False)
        gain = float(best) - float(score)
        return self._on_all_ranks(gain > 0 if saver.mode == "min" else gain < 0)

    def _on_all_ranks(self, decision: bool) -> bool:
        return self._trainer.strategy.reduce_boolean_decision(decision)

    def _save_checkpoint(self, path: object, save: Callable[[], None]) -> None:
        if self._is_approved:
            save()
            self._session.note_checkpoint(path)
            return
        trainer = self._trainer
        is_alone = trainer.world_size > 1 and not _internals.are_all_ranks_saving(trainer)
        with self._session.urgent_save(str(path), save, is_alone=is_alone) as may_save:
            if may_save:
                save()
                self._session.note_checkpoint(path)
            else:
                trainer.strategy.barrier()  # A save ends with one, and another rank may be saving.


def skip_saves(trainer: Trainer, patches: Patches) -> None:
    """For a trial of `tune`, whose checkpoints would be resumed from. No file is made or deleted.

    A saver still keeps its best score, which `train` may return.
    """

    def rank_but_keep_no_last(save: Callable[[], None], is_best: bool) -> None:
        if is_best:
            save()

    _internals.around_save_checkpoint(trainer, lambda path, save: None, patches)
    _internals.keep_old_checkpoints(trainer, patches)
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        _internals.around_savers_methods(saver, rank_but_keep_no_last, patches)


def save_at_stop(trainer: Trainer) -> None:
    """A plan stops at any step, and so seldom at one that a periodic save falls on."""
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        if not _internals.would_skip_saving(trainer, saver) or _has_saved_only_last(trainer, saver):
            save = _internals.saving_function(trainer, saver, with_best=saver.monitor is None)
            save()


def _has_saved_only_last(trainer: Trainer, saver: Any) -> bool:
    """Lightning 2.5 writes `last.ckpt` at each epoch's end, even between two periodic saves."""
    if saver.monitor is not None or not (saver.save_top_k and saver.last_model_path):
        return False
    return bool(saver.best_model_path != _internals.next_checkpoint_path(trainer, saver))


def _scores_stored_by(saver: Any) -> set[str]:
    """The metrics in its files' names, and the one by which it keeps the best weights."""
    names = re.findall(r"{([^:}]+)", saver.filename or "")
    return {*names, saver.monitor} - {None, *_COUNTERS}
