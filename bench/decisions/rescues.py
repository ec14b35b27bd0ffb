"""Does a rollback save a run? From bench/, run `python -m decisions.rescues`."""

import argparse
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import numpy as np
import torch
from markdown_tables import heading, row
from matplotlib.figure import Figure
from torch import nn

import paceline as pace
from decisions import methods
from decisions.cache import cached
from decisions.data import Examples
from decisions.tasks import TASKS, Task
from decisions.training import RateSetter, Result, Scheduled, train

# The corrupt batches begin at this share of the run, and last for this share of it.
CORRUPT_START = 0.5
CORRUPT_SHARE = 0.03
# What replaces every real target under "Constant targets". It is far outside their range.
CONSTANT_REAL_TARGET = 10
NAN_BATCH_PERIOD = 200
# A test loss that exceeds a clean run's by this many times that loss is shown as "diverged".
DIVERGED_EXCESS = 10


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
    "Peak 10x": Trouble(peak_factor=10),
    "Peak 30x": Trouble(peak_factor=30),
}


class Excess(NamedTuple):
    """How far a troubled run's test loss is above a clean run's, as a share of the latter."""

    with_rollback: float
    unprotected: float


def run(task: Task, trouble_name: str | None, seed: int, rollback: pace.Rollback | None) -> Result:
    """One run under the tuned cosine.

    Args:
        task: What to train.
        trouble_name: A key of `TROUBLES`, or None for a clean run.
        seed: The seed of the run.
        rollback: What to do when `Divergence` fires, or None for an unprotected run.
    """
    trouble = Trouble() if trouble_name is None else TROUBLES[trouble_name]
    fault = None if trouble.fault is None else partial(trouble.fault, task)
    peak = trouble.peak_factor * methods.tuned_peak(task)
    schedule = methods.cosine_schedule(task, peak)

    if rollback is None:
        rules = []
        protection = "unguarded"
    else:
        rules = [pace.Rule(pace.Divergence(), rollback)]
        protection = f"{methods.core_hash()} {rollback}"

    def make_rate_setter(model: nn.Module) -> RateSetter:
        optimizer = task.optimizer.build(model.parameters(), lr=peak)
        return Scheduled(optimizer, pace.Controller(schedule, *rules), model=model)

    name = f"{trouble_name} at {peak:g} {protection}"
    return cached(task, name, seed, partial(train, task, make_rate_setter, seed, fault))


def clean_runs(task: Task, seeds: range) -> methods.Runs:
    """The runs with no trouble and no rule."""
    return methods.cosine(task, methods.tuned_peak(task), seeds)


def measure_excess(task: Task, trouble_name: str, seeds: range, rollback: pace.Rollback) -> Excess:
    clean_loss = mean(result.test for result in clean_runs(task, seeds))
    loss_with_rollback = mean(run(task, trouble_name, seed, rollback).test for seed in seeds)
    unprotected_loss = mean(run(task, trouble_name, seed, None).test for seed in seeds)
    return Excess(loss_with_rollback / clean_loss - 1, unprotected_loss / clean_loss - 1)


def count_unchanged(task: Task, seeds: range, rollback: pace.Rollback) -> int:
    """How many runs with no trouble are exactly the same with the rule as without it."""
    count = 0
    for seed, clean in zip(seeds, clean_runs(task, seeds), strict=True):
        protected = run(task, None, seed, rollback)
        if np.array_equal(protected.losses, clean.losses) and protected.test == clean.test:
            count += 1
    return count


def median_excess(excesses: Sequence[Excess]) -> Excess:
    return Excess(
        with_rollback=median(excess.with_rollback for excess in excesses),
        unprotected=median(excess.unprotected for excess in excesses),
    )


def percentage(excess: float) -> str:
    return f"{excess:+.1%}" if excess < DIVERGED_EXCESS else "diverged"


def excess_cell(excess: Excess) -> str:
    return f"{percentage(excess.with_rollback)} ({percentage(excess.unprotected)})"


def rescues_table(tasks: Sequence[Task], seeds: range, rollback: pace.Rollback) -> Iterator[str]:
    """The excess loss of each task under each trouble, with the rollback and without it."""
    yield heading("Task", *TROUBLES, "Clean runs unchanged")
    excess_rows = []
    for task in tasks:
        excesses = [measure_excess(task, name, seeds, rollback) for name in TROUBLES]
        excess_rows.append(excesses)
        unchanged = count_unchanged(task, seeds, rollback)
        yield row(task.name, *map(excess_cell, excesses), f"{unchanged} of {len(seeds)}")

    medians = [median_excess(column) for column in zip(*excess_rows, strict=True)]
    yield row("Median", *map(excess_cell, medians)) + " |"  # The last cell is empty.


def draw(task: Task, trouble_name: str, path: str) -> None:
    """Save a picture of the losses and the rates of one seed, with a rollback and without."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    loss_axes, rate_axes = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    curves = [(None, "Unprotected", "tab:red"), (pace.Rollback(), "With Rollback", "tab:blue")]
    for rollback, name, colour in curves:
        result = run(task, trouble_name, seed=0, rollback=rollback)
        label = f"{name}: held-out loss {result.test:.3g}"
        loss_axes.semilogy(result.losses, color=colour, linewidth=0.5, label=label)
        rate_axes.plot(result.rates, color=colour)
    loss_axes.set(ylabel=f"loss ({task.name})")
    rate_axes.set(xlabel="step", ylabel="learning rate")

    legend = figure.legend(loc="outside upper center", ncols=2, frameon=False)
    for line in legend.get_lines():
        line.set_linewidth(2)
    figure.savefig(path, dpi=100)


def main() -> None:
    tasks_by_name = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(prog="python -m decisions.rescues", description=__doc__)
    parser.add_argument(
        "--task", action="append", choices=tasks_by_name, help="default: all of them"
    )
    parser.add_argument("--seeds", type=int, default=len(methods.SEEDS))
    parser.add_argument("--factor", type=float, help="of the rollback")
    parser.add_argument("--picture", metavar="FILE", help="draw the first task's shuffled targets")
    arguments = parser.parse_args()
    tasks = [tasks_by_name[name] for name in arguments.task or tasks_by_name]

    torch.set_num_threads(1)
    # These runs are meant to go wrong, so paceline's warnings and events would only hide the table.
    warnings.simplefilter("ignore", UserWarning)
    logging.getLogger("paceline").disabled = True

    if arguments.picture:
        draw(tasks[0], "Shuffled targets", arguments.picture)
        return
    for line in rescues_table(tasks, range(arguments.seeds), pace.Rollback(arguments.factor)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
