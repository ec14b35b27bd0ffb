"""Keeping a trainer's best model and its early stopping right across held saves and rollbacks."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import EarlyStoppingCallback

from paceline.transformers._arguments import modes_in


def beats_the_best(args: Any, state: Any, metrics: Mapping[str, float]) -> bool:
    """Whether the trainer is about to prefer these weights to those of an earlier evaluation."""
    best = state.best_metric
    return (best is not None and math.isfinite(best)) and any(
        metrics[name] > best if mode == "max" else metrics[name] < best
        for name, mode in modes_in(args).items()
        if name in metrics
    )


def excuse_lost_updates(trainer: Any, back_to: int) -> None:
    """Early stopping loses no patience while the run repeats what a rollback has undone."""
    names = modes_in(trainer.args).keys()
    undone = sum(
        row["step"] > back_to and not names.isdisjoint(row) for row in trainer.state.log_history
    )
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            # One more, since the next evaluation may be of the restored weights themselves.
            callback.early_stopping_patience_counter = -undone - 1
