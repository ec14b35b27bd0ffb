"""Finished runs, kept on disk. Delete build/decisions after changing a model or a data set."""

import re
from collections.abc import Callable

import numpy as np

from decisions.data import FOLDER
from decisions.tasks import Task
from decisions.training import Result


def cached(task: Task, method: str, seed: int, run: Callable[[], Result]) -> Result:
    """The result of `run`. `method` must name every setting that the run depends on."""
    setting = f"{task.name} {task.optimizer.name} {task.steps}x{task.batch}"
    folder, name = (re.sub(r"[^\w.]+", "-", each) for each in (setting, f"{method} seed {seed}"))
    path = FOLDER / "runs" / folder / f"{name}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, **run()._asdict())
        partial.replace(path)  # So that an interrupted run leaves nothing to be believed.
    with np.load(path) as saved:
        validation, test, losses, rates = (saved[field] for field in Result._fields)
    return Result(float(validation), float(test), losses, rates)
