"""Keeping `ModelCheckpoint` from saving ruined weights, and knowing what a save came before."""

import sys
from typing import Any

from paceline._driver.held_saves import HeldSaves
from paceline._support.callers import calling_instance
from paceline.lightning._packages import callbacks_of

_SAVES = "_save_topk_checkpoint", "_save_last_checkpoint"


def hold_saves(trainer: Any, held: HeldSaves) -> None:
    """These two methods each save, and then delete the checkpoint before."""
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        _hold(saver, trainer, held)
    for saver in callbacks_of(trainer, "Checkpoint"):
        is_only_for_that = saver in callbacks_of(trainer, "OnExceptionCheckpoint")
        # After an exception, one rank cannot ask the others whether the run is sound.
        if trainer.world_size == 1 and (is_only_for_that or getattr(saver, "save_on_exception", 0)):
            _hold_on_exception(saver, held)


def release_saves(trainer: Any) -> None:
    for saver in callbacks_of(trainer, "Checkpoint"):
        for name in (*_SAVES, "on_exception"):
            vars(saver).pop(name, None)


def save_at_stop(trainer: Any) -> None:
    """A plan stops at any step, and so seldom at one that a periodic save falls on."""
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        if not saver._should_skip_saving_checkpoint(trainer):
            metrics = saver._monitor_candidates(trainer)
            if saver.monitor is None:
                saver._save_topk_checkpoint(trainer, metrics)
            saver._save_last_checkpoint(trainer, metrics)


def are_all_ranks_saving(trainer: Any) -> bool:
    """After an exception or a signal, the others may be anywhere."""
    is_signal = calling_instance(type(trainer._signal_connector), within=8) is not None
    return not (trainer.interrupted or is_signal or sys.exc_info()[0])


def is_validation_next(trainer: Any) -> bool:
    """Asked at the end of a training batch."""
    return bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def validate_now(trainer: Any) -> None:
    """As the training loop does, which leaves out the one that a checkpoint came just before."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating, loop.restarting = True, False
    loop.run()
    trainer.training = True


def _hold_on_exception(saver: Any, held: HeldSaves) -> None:
    save = saver.on_exception

    def save_if_sound(*arguments: Any) -> None:
        if held.allows(saver, lambda: None):
            save(*arguments)

    vars(saver)["on_exception"] = save_if_sound


def _hold(saver: Any, trainer: Any, held: HeldSaves) -> None:
    saves = [getattr(saver, name) for name in _SAVES]

    def save_later() -> None:
        for save in saves:
            save(trainer, saver._monitor_candidates(trainer))

    def guarded(save: Any, is_used: bool) -> Any:
        def save_if_sound(*arguments: Any) -> None:
            is_alone = trainer.world_size > 1 and not are_all_ranks_saving(trainer)
            if is_used and (is_alone or held.allows(saver, save_later)):
                save(*arguments)

        return save_if_sound

    for name, save, is_used in zip(_SAVES, saves, (saver.save_top_k, saver.save_last), strict=True):
        vars(saver)[name] = guarded(save, bool(is_used))
