"""Letting the session decide whether each of a trainer's checkpoint callbacks may save."""

import functools
from typing import Any

from paceline._driver.hooks.held_saves import Save
from paceline._driver.session import Session
from paceline.lightning import _internals
from paceline.lightning._packages import Trainer, callbacks_of


def guard_checkpoints(trainer: Trainer, session: Session) -> None:
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        save_later = _internals.saving_function(trainer, saver, with_best=True)
        may_save = functools.partial(_may_save, trainer, session, saver, save_later)
        _internals.guard_saves(saver, may_save, session.patches)
    # After an exception, one rank cannot ask the others whether the run is sound.
    if trainer.world_size == 1:
        for saver in _savers_on_exception(trainer):
            may_save = functools.partial(_may_save, trainer, session, saver, lambda: None)
            _internals.guard_save_on_exception(saver, may_save, session.patches)


def save_at_stop(trainer: Trainer) -> None:
    """A plan stops at any step, and so seldom at one that a periodic save falls on."""
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        if not _internals.would_skip_saving(trainer, saver):
            save = _internals.saving_function(trainer, saver, with_best=saver.monitor is None)
            save()


def _may_save(trainer: Trainer, session: Session, saver: object, save_later: Save) -> bool:
    if trainer.world_size > 1 and not _internals.are_all_ranks_saving(trainer):
        return True
    return session.request_save(saver, save_later)


def _savers_on_exception(trainer: Trainer) -> list[Any]:
    only_on_exception = callbacks_of(trainer, "OnExceptionCheckpoint")
    return [
        saver
        for saver in callbacks_of(trainer, "Checkpoint")
        if saver in only_on_exception or getattr(saver, "save_on_exception", False)
    ]
