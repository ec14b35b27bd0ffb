"""Print `tune`'s tables in docs/evaluation.md. From bench/, run `python -m decisions.tuning`."""

import argparse
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from statistics import geometric_mean, mean, median, stdev
from typing import NamedTuple

import torch
from torch import nn

import paceline as pace
from decisions import methods, table
from decisions.cache import cached
from decisions.data import Data, Examples
from decisions.tasks import FINE_TUNINGS, KEPT_OUT, TASKS, TUNING, Task
from decisions.training import Pacer, Planned, Result, train
from paceline.tuning._trials import trial_plan

HELD_OUT = 512  # The validation examples that judge a trial.
OPTUNA_TRIALS, OPTUNA_RANDOM_TRIALS, OPTUNA_REACH = 10, 4, 100


class Tuned(NamedTuple):
    """One seed's whole run. The cost is in runs, and includes that one."""

    result: Result
    cost: float
    has_doubts: bool = False


def _run(task: Task, name: str, plan: pace.Controller, seed: int) -> Result:
    def make_pacer(model: nn.Module) -> Pacer:
        optimizer = task.optimizer.build(model.parameters(), lr=task.optimizer.default_rate)
        return Planned(optimizer, plan)

    return cached(task, name, seed, partial(train, task, make_pacer, seed))


def _trial(task: Task, seed: int, plan: pace.Controller) -> float:
    """If the trial is in the cache, the plan is given its losses from there."""
    training, (inputs, targets), _ = task.data()
    part, unused = (Examples(inputs[:count], targets[:count]) for count in (HELD_OUT, 1))
    smaller = dataclasses.replace(task, data=lambda: Data(training, part, unused))
    result = _run(smaller, f"trial {plan.schedule} on {HELD_OUT}", plan, seed)
    for loss in result.losses[plan.step :]:
        plan.advance(loss)
    return result.validation


def _whole_run(task: Task, tuning: pace.Tuning, seed: int) -> Tuned:
    result = _run(task, tuning.plan, pace.parse_plan(tuning.plan, total=task.steps), seed)
    return Tuned(result, 1 + tuning.cost, bool(tuning.doubts))


@cache
def tune(task: Task, seed: int, budget: float = 1) -> Tuned:
    """From the optimizer's default rate."""
    options = {"start": task.optimizer.default_rate, "budget": budget, "progress": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tune: ")  # The table counts them.
        tuning = pace.tune(partial(_trial, task, seed), task.steps, **options)
    return _whole_run(task, tuning, seed)


def optuna(task: Task, seed: int) -> Tuned:
    """One run's updates would be a single whole trial, so it gets short ones, as `tune` does."""
    from optuna import create_study, logging, samplers

    start, plans = task.optimizer.default_rate, []

    def objective(trial):
        rate = trial.suggest_float("rate", start / OPTUNA_REACH, start * OPTUNA_REACH, log=True)
        plans.append(trial_plan(rate, task.steps // OPTUNA_TRIALS))
        return _trial(task, seed, plans[-1])

    logging.set_verbosity(logging.WARNING)
    sampler = samplers.TPESampler(n_startup_trials=OPTUNA_RANDOM_TRIALS, seed=seed)
    study = create_study(sampler=sampler)
    study.optimize(objective, OPTUNA_TRIALS)
    cost = sum(plan.step for plan in plans) / task.steps
    return _whole_run(task, pace.Tuning(study.best_params["rate"], [], cost), seed)


def auto(task: Task, seed: int) -> Tuned:
    return Tuned(methods.auto(task)[seed], 1)


COLUMNS: Mapping[str, Callable[[Task, int], Tuned]] = {
    "`tune`": tune,
    "`tune`, `budget=0.3`": partial(tune, budget=0.3),
    "Optuna": optuna,
    "`auto`": auto,
}
GROUPS = {
    "tuning tasks": TUNING,
    "kept-out tasks": KEPT_OUT,
    "the twelve": TASKS,
    "all fourteen": TASKS + FINE_TUNINGS,
}


def _excess(task: Task, runs: Sequence[Tuned]) -> float:
    best = table.mean_loss(methods.tuned_cosine(task))
    return table.mean_loss([run.result for run in runs]) / best - 1


def comparison(tasks: Sequence[Task]) -> Iterator[str]:
    """How far each method's test loss is above the tuned cosine's, and its cost in runs."""
    yield from table.heading("Task", *COLUMNS, "The grid's cost")
    runs, excess = {}, {}
    for task in tasks:
        runs[task] = [[method(task, seed) for seed in methods.SEEDS] for method in COLUMNS.values()]
        excess[task] = [_excess(task, each) for each in runs[task]]
        costs = [mean(run.cost for run in each) for each in runs[task]]
        cells = [f"{table.percent(e)} ({c:.1f})" for e, c in zip(excess[task], costs, strict=True)]
        yield table.row(table.name(task), *cells, table.grid_cost(task, methods.tuned_peak(task)))
    for label, summarise in ("Median", median), ("Mean", mean), ("Worst", max):
        for name, group in GROUPS.items():
            if set(group) <= set(tasks):
                columns = zip(*(excess[task] for task in group), strict=True)
                cells = [table.percent(summarise(column)) for column in columns]
                yield table.row(f"**{label}, {name}**", *cells, "")
    columns = [list(chain(*column)) for column in zip(*runs.values(), strict=True)]
    grid = mean(table.grid_cost(task, methods.tuned_peak(task)) for task in tasks)
    costs = [mean(run.cost for run in column) for column in columns]
    yield table.row("**Mean cost in runs**", *(f"{cost:.2f}" for cost in [*costs, grid]))
    doubts = [f"{sum(run.has_doubts for run in column)} of {len(column)}" for column in columns]
    yield table.row("**Searches that warned**", *doubts[:2], "", "", "")


def peaks(tasks: Sequence[Task]) -> Iterator[str]:
    yield from table.heading(
        "Task", "Steps", "Tuned peak", "Its loss", "Peak of `tune`", "Its loss"
    )
    for task in tasks:
        found = [tune(task, seed).result for seed in methods.SEEDS]
        peak = geometric_mean(run.rates[math.ceil(0.05 * task.steps)] for run in found)
        best, own = (
            f"{table.mean_loss(runs):.4g} ± {stdev(run.test for run in runs):.2g}"
            for runs in (methods.tuned_cosine(task), found)
        )
        tuned = f"{methods.tuned_peak(task):g}"
        yield table.row(table.name(task), f"{task.steps:,}", tuned, best, f"{peak:.2g}", own)


def far_starts(tasks: Sequence[Task]) -> Iterator[str]:
    """The rate that `tune` finds, as a multiple of the tuned peak. One seed of each tuning task."""
    yield from table.heading("Task", "From 1,000 times too low", "From 1,000 times too high")
    for task in filter(TUNING.__contains__, tasks):
        peak, trial = methods.tuned_peak(task), partial(_trial, task, 0)
        found = [pace.tune(trial, task.steps, start=peak * f, progress=False) for f in (1e-3, 1e3)]
        yield table.row(task.name, *(f"{tuning.rate / peak:.2f}" for tuning in found))


def main() -> None:
    known = {task.name: task for task in TASKS + FINE_TUNINGS}
    parser = argparse.ArgumentParser(prog="python -m decisions.tuning", description=__doc__)
    parser.add_argument("--task", action="append", choices=known, help="default: all of them")
    tasks = [known[name] for name in parser.parse_args().task or known]
    torch.set_num_threads(1)
    for rows in comparison, peaks, far_starts:
        for row in rows(tasks):
            print(row, flush=True)
        print()


if __name__ == "__main__":
    main()
