"""The twelve small tasks, each trained under two schedules, with their validation curves."""

import re

import numpy as np
import torch
from decisions.data import FOLDER, Examples
from decisions.tasks import TASKS, Task
from decisions.training import Planned, held_out_loss, train

import paceline as pace

# In the order of TASKS, from the table in docs/evaluation.md.
TUNED_PEAKS = (0.004, 0.08, 0.064, 0.08, 0.0008, 0.016, 0.004, 0.0008, 0.016, 0.032, 0.04, 0.016)
EVALUATIONS = 50
VALIDATION_ROWS = 1000


def curves():
    """Each run's task, schedule, and arrays. Delete build/decisions after changing a task."""
    for task, peak in zip(TASKS, TUNED_PEAKS, strict=True):
        warmup = round(0.05 * task.steps)
        schedules = {
            "cosine": pace.cosine(peak, 0, task.steps, warmup=warmup),
            "wsd": pace.wsd(peak, task.steps, warmup=warmup, decay=task.steps // 5),
        }
        for name, schedule in schedules.items():
            path = FOLDER / "forecasts" / (re.sub(r"\W+", "-", f"{task.name} {name}") + ".npz")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                unfinished = path.with_suffix(".partial.npz")
                np.savez(unfinished, **_trained(task, schedule))
                unfinished.replace(path)
            with np.load(path) as saved:
                yield task.name, name, schedule, dict(saved)


def _trained(task: Task, schedule: pace.Schedule):
    held_out = Examples(*(part[:VALIDATION_ROWS] for part in task.data().validation))
    steps, losses, models = [], [], []

    def make_pacer(model):
        models.append(model)
        optimizer = task.optimizer.build(model.parameters(), lr=task.optimizer.default_rate)
        return Planned(optimizer, pace.Controller(schedule))

    def evaluate(update, model, batch):
        if update and update % (task.steps // EVALUATIONS) == 0:
            steps.append(update)
            losses.append(held_out_loss(task, model, held_out))
        return batch

    torch.set_num_threads(1)
    result = train(task, make_pacer, 0, evaluate)
    evaluate(task.steps, models[0], None)
    return {"training": result.losses, "validation_steps": steps, "validation": losses}
