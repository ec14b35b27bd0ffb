"""The twelve small tasks, each trained under two schedules, with their validation curves.

The curves are cached in build/decisions. Delete that folder after changing a task.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from decisions.cache import task_folder
from decisions.data import Examples
from decisions.methods import tuned_peak
from decisions.tasks import TASKS, Task
from decisions.training import Planned, held_out_loss, train
from numpy.typing import NDArray

import paceline as pace

WARMUP_SHARE = 0.05
EVALUATION_COUNT = 50
VALIDATION_ROWS = 1000


class SmallRun(NamedTuple):
    """One task, trained under one schedule."""

    name: str  # The task's name, a dot, and the schedule's.
    schedule: pace.Schedule
    training: NDArray[np.float64]  # The loss of every update.
    validation_steps: NDArray[np.int64]
    validation: NDArray[np.float64]


def small_runs() -> Iterator[SmallRun]:
    """Yield each run, and train it first if it is not in the cache."""
    for task in TASKS:
        peak = tuned_peak(task)
        warmup = round(WARMUP_SHARE * task.steps)
        schedules = {
            "cosine": pace.cosine(peak, 0, task.steps, warmup=warmup),
            "wsd": pace.wsd(peak, task.steps, warmup=warmup, decay=task.steps // 5),
        }
        for schedule_name, schedule in schedules.items():
            path = task_folder(task) / f"curves-{schedule_name}-{peak:g}.npz"
            if not path.exists():
                _train_and_save(task, schedule, path)
            with np.load(path) as arrays:
                yield SmallRun(f"{task.name}.{schedule_name}", schedule, **arrays)


def _train_and_save(task: Task, schedule: pace.Schedule, path: Path) -> None:
    inputs, targets = task.data().validation
    examples = Examples(inputs[:VALIDATION_ROWS], targets[:VALIDATION_ROWS])
    validation_steps = []
    validation_losses = []
    trained_model = None  # `train` builds the model, and shows it only to these two callbacks.

    def make_pacer(model: torch.nn.Module) -> Planned:
        nonlocal trained_model
        trained_model = model
        optimizer = task.optimizer.build(model.parameters(), lr=task.optimizer.default_rate)
        return Planned(optimizer, pace.Controller(schedule))

    def evaluate_if_due(update: int, model: torch.nn.Module) -> None:
        if update > 0 and update % (task.steps // EVALUATION_COUNT) == 0:
            validation_steps.append(update)
            validation_losses.append(held_out_loss(task, model, examples))

    def before_update(update: int, model: torch.nn.Module, batch: Examples) -> Examples:
        evaluate_if_due(update, model)
        return batch

    result = train(task, make_pacer, 0, before_update)
    assert trained_model is not None
    evaluate_if_due(task.steps, trained_model)

    # The file is renamed when it is whole, so that an interrupted run leaves no broken cache.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".partial.npz")
    np.savez(
        partial_path,
        training=result.losses,
        validation_steps=validation_steps,
        validation=validation_losses,
    )
    partial_path.replace(path)
