"""Finished runs, kept on disk. Delete build/decisions after changing a model or a data set."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from machine import processor

from decisions.data import FOLDER
from decisions.tasks import Task
from decisions.training import Result


def task_folder(task: Task) -> Path:
    """Another processor or another torch rounds differently, so each has runs of its own."""
    machine = _file_name(f"{processor()} torch {torch.__version__}")
    name = _file_name(f"{task.name} {task.optimizer.name} {task.steps}x{task.batch}")
    return FOLDER / machine / name


def cached(task: Task, method: str, seed: int, run: Callable[[], Result]) -> Result:
    """The result of `run`, from the disk if it has been computed before.

    Args:
        task: The task that is trained.
        method: A name for the run. It must include every other setting that the run depends on.
        seed: The seed of the run.
        run: Trains, and returns the result.
    """
    run_name = _file_name(f"{method} seed {seed}")
    path = task_folder(task) / f"{run_name}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        result = run()
        # The file is renamed once it is whole, so an interruption leaves no broken result.
        partial_path = path.with_suffix(".partial.npz")
        np.savez(partial_path, **result._asdict())
        partial_path.replace(path)
    with np.load(path) as saved:
        return Result(
            validation=float(saved["validation"]),
            test=float(saved["test"]),
            losses=saved["losses"],
            rates=saved["rates"],
            lost_updates=int(saved.get("lost_updates", 0)),
        )


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)
