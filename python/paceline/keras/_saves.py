"""Keeping ruined weights, and scores that other weights earned, out of a fit's checkpoints.

`model.save` and `model.save_weights` cannot wait, and so are given sound weights. Keras's own
savers can wait, and are asked to do so before they change their records.
"""

import functools
import string
from collections.abc import Callable, Sequence

from paceline._driver.hooks.held_saves import Save
from paceline._driver.session import Session
from paceline.keras import _internals
from paceline.keras._flavours import Callback, Model


class GuardedSaves:
    def __init__(
        self,
        session: Session,
        model: Model,
        savers: Sequence[Callback],
        *,
        run_hooks: Callable[[], None],
        skips_savers: bool,
    ) -> None:
        """`skips_savers` is for a fit that will make no update, and for a trial of `tune`."""
        # Whether the weights have been restored since those logs were computed.
        self.are_training_logs_stale = False
        self.are_validation_logs_stale = False
        self._savers_that_saved: set[Callback] = set()
        self._session = session
        self._run_hooks = run_hooks
        self._skips_savers = skips_savers
        self._is_approved = False  # While a save is made that the session has allowed.
        _internals.around_model_saves(model, self._save_model, session.patches)
        for saver in savers:
            _internals.around_savers_save(
                saver, functools.partial(self._save_if_allowed, saver), session.patches
            )

    def _save_if_allowed(self, saver: Callback, save: Save) -> bool:
        if self._skips_savers:
            return False
        self._run_hooks()
        scores = _scores_stored_by(saver)
        if scores:
            # Weights that beat the best are not ruined, whatever the training loss has done.
            must_beat_best = saver.save_best_only and saver in self._savers_that_saved
            is_sound = self._session.safe_to_save() or must_beat_best
            is_allowed = is_sound and not any(map(self._is_stale, scores))
        else:
            is_allowed = self._session.request_save(saver, functools.partial(self._approved, save))
        if is_allowed:
            self._savers_that_saved.add(saver)
            self._approved(save)
        return is_allowed

    def _is_stale(self, metric: str) -> bool:
        if metric.startswith("val_"):
            return self.are_validation_logs_stale
        return self.are_training_logs_stale

    def _save_model(self, path: object, save: Callable[[], object]) -> object:
        if not self._is_approved:
            self._run_hooks()
            is_alone = self._session.host.ranks() is not None  # Often only the first host saves.
            with self._session.urgent_save(str(path), save, is_alone=is_alone) as may_save:
                return self._approved(lambda: self._save_model(path, save)) if may_save else None
        result = save()
        self._session.note_checkpoint(path)
        return result

    def _approved(self, save: Save) -> object:
        self._is_approved = True
        try:
            return save()
        finally:
            self._is_approved = False


def _scores_stored_by(saver: Callback) -> set[str]:
    """The metrics in its files' names, and the one by which it keeps the best weights."""
    fields = string.Formatter().parse(str(getattr(saver, "filepath", "")))
    names = {name for _, name, _, _ in fields if name}
    if getattr(saver, "save_best_only", False):
        names.add(saver.monitor)
    return names - {"epoch", "batch"}
