"""Does the guard save a run? Each is compared with the clean run under the tuned cosine."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tables import Row
from torch import nn

import paceline as pace
from decisions import methods, scores
from decisions.cache import cached
from decisions.data import Examples
from decisions.scores import Score
from decisions.tasks import TASKS, Task
from decisions.training import RateSetter, Result, Scheduled, train

# The corrupt batches begin at this share of the run, and last for this share of it.
CORRUPT_START = 0.5
CORRUPT_SHARE = 0.03
# What replaces every real target under "Constant targets". It is far outside their range.
CONSTANT_REAL_TARGET = 10
NAN_BATCH_PERIOD = 200


def is_corrupt(task: Task, update: int) -> bool:
    return 0 <= update / task.steps - CORRUPT_START < CORRUPT_SHARE


def shuffled_targets(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    """In the corrupt batches, each example has its neighbour's target."""
    if not is_corrupt(task, update):
        return batch
    return Examples(batch.inputs, batch.targets.roll(1, 0))


def constant_targets(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    """In the corrupt batches, every label is class 0, or every real target is 10."""
    if not is_corrupt(task, update):
        return batch
    target = CONSTANT_REAL_TARGET if batch.targets.is_floating_point() else 0
    return Examples(batch.inputs, torch.full_like(batch.targets, target))


def nan_weights(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    """Halfway through the run, the model's first trainable tensor becomes NaN."""
    if update == task.steps // 2:
        first_weight = next(weight for weight in model.parameters() if weight.requires_grad)
        first_weight.data.fill_(math.nan)
    return batch


def nan_batches(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    """One batch in 200 has NaN inputs. Tokens cannot be NaN, so there the outputs are."""
    if (update + 1) % NAN_BATCH_PERIOD:
        return batch
    if batch.inputs.is_floating_point():
        return Examples(batch.inputs * math.nan, batch.targets)

    def spoil_once(module: nn.Module, inputs: object, outputs: torch.Tensor) -> torch.Tensor:
        hook.remove()
        return outputs * math.nan

    hook = model.register_forward_hook(spoil_once)
    return batch


class Trouble(NamedTuple):
    """What goes wrong in a run."""

    peak_factor: float = 1  # What the tuned peak is multiplied by.
    fault: Callable[[Task, int, nn.Module, Examples], Examples] | None = None


TROUBLES = {
    "NaN batches": Trouble(fault=nan_batches),
    "NaN weights": Trouble(fault=nan_weights),
    "Shuffled targets": Trouble(fault=shuffled_targets),
    "Constant targets": Trouble(fault=constant_targets),
    "A peak 10 times too high": Trouble(peak_factor=10),
    "A peak 30 times too high": Trouble(peak_factor=30),
}


def run(task: Task, trouble_name: str | None, seed: int, *, is_guarded: bool) -> Result:
    """One run under the tuned cosine.

    Args:
        task: What to train.
        trouble_name: A key of `TROUBLES`, or None for a clean run.
        seed: The seed of the run.
        is_guarded: Whether the plan has `Rule(Divergence(), Rollback())`.
    """
    trouble = Trouble() if trouble_name is None else TROUBLES[trouble_name]
    fault = None if trouble.fault is None else partial(trouble.fault, task)
    peak = trouble.peak_factor * methods.tuned_peak(task)
    schedule = methods.cosine_schedule(task, peak)

    rules = [pace.Rule(pace.Divergence(), pace.Rollback())] if is_guarded else []

    def make_rate_setter(model: nn.Module) -> RateSetter:
        optimizer = task.optimizer.build(model.parameters(), lr=peak)
        return Scheduled(optimizer, pace.Controller(schedule, *rules), model=model)

    protection = f"guarded {methods.core_hash()}" if is_guarded else "unguarded"
    name = f"{trouble_name} at {peak:g} {protection}"
    return cached(task, name, seed, partial(train, task, make_rate_setter, seed, fault))


def _score(task: Task, trouble_name: str | None, *, is_guarded: bool) -> Score:
    runs = [run(task, trouble_name, seed, is_guarded=is_guarded) for seed in methods.SEEDS]
    return scores.against_the_grid(task, runs)


def summary_table() -> Iterator[Row]:
    yield "Trouble", "Unguarded median", *scores.SUMMARY_TITLES
    for name in TROUBLES:
        unguarded = [_score(task, name, is_guarded=False) for task in TASKS]
        guarded = [_score(task, name, is_guarded=True) for task in TASKS]
        yield name, scores.median_cell(unguarded), *scores.summary_cells(guarded)


def by_task_table() -> Iterator[Row]:
    yield "Trouble", "Task", "Unguarded", "Guarded", "Seeds"
    for name in TROUBLES:
        for task in TASKS:
            unguarded = _score(task, name, is_guarded=False)
            guarded = _score(task, name, is_guarded=True)
            yield name, task.name, unguarded.cell, guarded.cell, guarded.seeds_cell


def clean_runs_table() -> Iterator[Row]:
    """How many runs with no trouble are exactly the same with the guard as without it."""
    yield "Runs", "Unchanged"
    are_unchanged = []
    for task in TASKS:
        score = _score(task, None, is_guarded=True)
        for guarded, clean in zip(score.runs, score.baseline, strict=True):
            has_same_losses = np.array_equal(guarded.losses, clean.losses)
            are_unchanged.append(has_same_losses and guarded.test == clean.test)
    yield "Clean", scores.count_cell(are_unchanged)
