"""Keeping a trainer's best model and its early stopping right across held saves and rollbacks."""

import math
from collections.abc import Mapping

from transformers import EarlyStoppingCallback, Trainer

from paceline.transformers._arguments import modes_in


def beats_the_best(trainer: Trainer, metrics: Mapping[str, float]) -> bool:
    """Whether the trainer is about to prefer these weights to those of an earlier evaluation."""
    best = trainer.state.best_metric
    if best is None or not math.isfinite(best):
        return False
    return any(
        metrics[name] > best if mode == "max" else metrics[name] < best
        for name, mode in modes_in(trainer.args).items()
        if name in metrics
    )


def reset_early_stopping(trainer: Trainer, back_to: int) -> None:
    """It must lose no patience while the run repeats the updates that a rollback has undone."""
    names = modes_in(trainer.args).keys()
    undone_evaluations = sum(
        row["step"] > back_to and not names.isdisjoint(row) for row in trainer.state.log_history
    )
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            # One more, since the next evaluation may be of the restored weights themselves.
            callback.early_stopping_patience_counter = -undone_evaluations - 1
