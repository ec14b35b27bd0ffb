"""Does a rollback save a run? From bench/, run `python -m decisions.rescues`."""

import argparse
import logging
import math
import warnings
from collections.abc import Iterator
from functools import partial
from statistics import mean, median

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import paceline as pace
from decisions import methods
from decisions.cache import cached
from decisions.data import Examples
from decisions.tasks import TASKS, Task
from decisions.training import Fault, Pacer, Result, Scheduled, train

CORRUPT_SHARE = 0.03  # Of the run, from its middle.


def is_corrupt(task: Task, update: int) -> bool:
    return 0 <= update / task.steps - 0.5 < CORRUPT_SHARE


def shuffled_targets(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    """Each example has its neighbour's target."""
    return Examples(batch.inputs, batch.targets.roll(1, 0)) if is_corrupt(task, update) else batch


def constant_targets(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    """Every label is class 0, or every target is 10."""
    if not is_corrupt(task, update):
        return batch
    return Examples(
        batch.inputs, torch.full_like(batch.targets, 10 * batch.targets.is_floating_point())
    )


def nan_weights(task: Task, update: int, model: nn.Module, batch: Examples) -> Examples:
    if update == task.steps // 2:
        next(weight for weight in model.parameters() if weight.requires_grad).data.fill_(math.nan)
    return batch


TROUBLES = {
    "NaN weights": (1, nan_weights),
    "Shuffled targets": (1, shuffled_targets),
    "Constant targets": (1, constant_targets),
    "Peak 10x": (10, None),
    "Peak 30x": (30, None),
}


def run(task: Task, trouble: str | None, seed: int, cut: float | pace.Rollback | None) -> Result:
    """`cut` is the rollback, or its factor. With none, the run is unprotected."""
    factor, harm = TROUBLES[trouble] if trouble else (1, None)
    fault: Fault | None = harm and partial(harm, task)
    peak = factor * methods.tuned_peak(task)
    schedule = methods.cosine_schedule(task, peak)
    action = cut if cut is None or isinstance(cut, pace.Rollback) else pace.Rollback(cut)
    rules = [] if action is None else [pace.Rule(pace.Divergence(), action)]

    def make_pacer(model: nn.Module) -> Pacer:
        optimizer = task.optimizer.build(model.parameters(), lr=peak)
        return Scheduled(optimizer, pace.Controller(schedule, *rules), model=model)

    name = f"{trouble} at {peak:g} " + (f"{methods.build()} {action}" if rules else "unguarded")
    return cached(task, name, seed, partial(train, task, make_pacer, seed, fault))


def shown(excess: float) -> str:
    return f"{excess:+.1%}" if excess < 10 else "diverged"


def cells(pairs: list[list[float]]) -> str:
    return " | ".join(f"{shown(saved)} ({shown(alone)})" for saved, alone in pairs)


def rows(tasks: list[Task], seeds: range, cut: float | None) -> Iterator[str]:
    """`cut` is the factor of the rollback, or None for its default."""
    yield f"| Task | {' | '.join(TROUBLES)} | Clean runs unchanged |"
    yield "|---" * (len(TROUBLES) + 2) + "|"
    excesses = []
    for task in tasks:
        peak = methods.tuned_peak(task)
        clean = methods.cosine(task, peak, seeds)
        best = mean(each.test for each in clean)
        excesses.append(
            [
                [
                    mean(run(task, trouble, s, each).test for s in seeds) / best - 1
                    for each in (pace.Rollback(cut), None)
                ]
                for trouble in TROUBLES
            ]
        )
        guarded = (run(task, None, seed, pace.Rollback(cut)) for seed in seeds)
        same = sum(
            np.array_equal(a.losses, b.losses) and a.test == b.test
            for a, b in zip(guarded, clean, strict=True)
        )
        yield f"| {task.name} | {cells(excesses[-1])} | {same} of {len(seeds)} |"
    medians = [
        [median(side) for side in zip(*cell, strict=True)] for cell in zip(*excesses, strict=True)
    ]
    yield f"| Median | {cells(medians)} | |"


def draw(task: Task, trouble: str, path: str) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    for cut, name, colour in (
        (None, "Unprotected", "tab:red"),
        (pace.Rollback(), "With Rollback", "tab:blue"),
    ):
        result = run(task, trouble, 0, cut)
        label = f"{name}: held-out loss {result.test:.3g}"
        top.semilogy(result.losses, color=colour, linewidth=0.5, label=label)
        bottom.plot(result.rates, color=colour)
    top.set(ylabel=f"loss ({task.name})")
    bottom.set(xlabel="step", ylabel="learning rate")
    for line in figure.legend(loc="outside upper center", ncols=2, frameon=False).get_lines():
        line.set_linewidth(2)
    figure.savefig(path, dpi=100)


def main() -> None:
    known = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(prog="python -m decisions.rescues", description=__doc__)
    parser.add_argument("--task", action="append", choices=known, help="default: all of them")
    parser.add_argument("--seeds", type=int, default=len(methods.SEEDS))
    parser.add_argument("--factor", type=float, help="of the rollback")
    parser.add_argument("--picture", metavar="FILE", help="draw the first task's shuffled targets")
    arguments = parser.parse_args()
    tasks = [known[name] for name in arguments.task or known]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    logging.getLogger("paceline").disabled = True
    if arguments.picture:
        return draw(tasks[0], "Shuffled targets", arguments.picture)
    for row in rows(tasks, range(arguments.seeds), arguments.factor):
        print(row, flush=True)
    return None


if __name__ == "__main__":
    main()
