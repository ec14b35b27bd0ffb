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


def release_saves(trainer: Any) -> None:
    for saver in callbacks_of(trainer, "ModelCheckpoint"):
        for name in _SAVES:
            vars(saver).pop(name, None)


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
