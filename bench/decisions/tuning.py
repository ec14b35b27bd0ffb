"""Print `tune`'s tables in docs/evaluation.md. From bench/, run `python -m decisions.tuning`."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from statistics import geometric_mean, mean, median
from typing import NamedTuple

from markdown_tables import heading, row
from torch import nn

import paceline as pace
from decisions import methods, table
from decisions.cache import cached
from decisions.data import Data, Examples
from decisions.tasks import FINE_TUNINGS, KEPT_OUT, TASKS, TUNING, Task
from decisions.training import Planned, RateSetter, Result, train
from paceline.tuning._trials import trial_plan

TRIAL_EXAMPLES = 512  # The validation examples on which a trial is scored.
TUNE_WARMUP_SHARE = 0.05  # The plan that `tune` returns peaks at this share of the run.

# Optuna runs OPTUNA_TRIALS trials, of which the first few are at random rates. It searches up to
# OPTUNA_RANGE times above and below the optimizer's default rate.
OPTUNA_TRIALS = 10
OPTUNA_RANDOM_TRIALS = 4
OPTUNA_RANGE = 100


class Tuned(NamedTuple):
    """What a method gave for one seed.

    Attributes:
        result: The whole run at the rate that it found.
        cost: The updates of its search and of that run, as a number of whole runs.
        has_doubts: Whether `tune` warned that it doubts its rate.
    """

    result: Result
    cost: float
    has_doubts: bool = False


def _run(task: Task, name: str, plan: pace.Controller, seed: int) -> Result:
    def make_rate_setter(model: nn.Module) -> RateSetter:
        return Planned(task.default_optimizer(model), plan)

    return cached(task, name, seed, partial(train, task, make_rate_setter, seed))


def _first(examples: Examples, count: int) -> Examples:
    return Examples(examples.inputs[:count], examples.targets[:count])


def as_trial(task: Task) -> Task:
    """The task, with only a part of its validation examples."""
    data = task.data()
    # A trial's test loss is never used, so one example stands in for the test set.
    trial_data = Data(
        training=data.training,
        validation=_first(data.validation, TRIAL_EXAMPLES),
        test=_first(data.validation, 1),
    )
    return dataclasses.replace(task, data=lambda: trial_data)


def score_trial(plan: pace.Controller, result: Result) -> float:
    """If the result came from the cache, the plan has not seen its losses, which `tune` reads."""
    for loss in result.losses[plan.step :]:
        plan.advance(loss)
    return result.validation


def _run_trial(task: Task, seed: int, plan: pace.Controller) -> float:
    name = f"trial {plan.schedule} on {TRIAL_EXAMPLES}"
    return score_trial(plan, _run(as_trial(task), name, plan, seed))


def whole_run(task: Task, tuning: pace.Tuning, seed: int) -> Tuned:
    """Train for the task's full length, under the plan that a search has found."""
    plan = pace.parse_plan(tuning.plan, total=task.steps)
    result = _run(task, tuning.plan, plan, seed)
    return Tuned(result, cost=1 + tuning.cost, has_doubts=bool(tuning.doubts))


@cache
def search(task: Task, seed: int, budget: float = 1) -> pace.Tuning:
    """`tune`, started from the optimizer's default rate."""
    run_trial = partial(_run_trial, task, seed)
    start = task.optimizer.default_rate
    return pace.tune(run_trial, task.steps, start=start, budget=budget, progress=False)


def tune(task: Task, seed: int, budget: float = 1) -> Tuned:
    return whole_run(task, search(task, seed, budget), seed)


def optuna(task: Task, seed: int) -> Tuned:
    """Optuna's TPE sampler, with one run's updates for its search.

    That would pay for only one trial of full length, so it is given short trials, as `tune` is.
    """
    from optuna import Trial, create_study, logging, samplers

    lowest_rate = task.optimizer.default_rate / OPTUNA_RANGE
    highest_rate = task.optimizer.default_rate * OPTUNA_RANGE
    plans = []

    def objective(trial: Trial) -> float:
        rate = trial.suggest_float("rate", lowest_rate, highest_rate, log=True)
        plan = trial_plan(rate, task.steps // OPTUNA_TRIALS)
        plans.append(plan)
        return _run_trial(task, seed, plan)

    logging.set_verbosity(logging.WARNING)
    sampler = samplers.TPESampler(n_startup_trials=OPTUNA_RANDOM_TRIALS, seed=seed)
    study = create_study(sampler=sampler)
    study.optimize(objective, OPTUNA_TRIALS)

    cost = sum(plan.step for plan in plans) / task.steps
    tuning = pace.Tuning(study.best_params["rate"], [], cost)
    return whole_run(task, tuning, seed)


def auto(task: Task, seed: int) -> Tuned:
    """`auto`, which searches within its one run."""
    return Tuned(methods.auto(task)[seed], cost=1)


# The methods that are compared, by the titles of their columns.
METHODS: Mapping[str, Callable[[Task, int], Tuned]] = {
    "`tune`": tune,
    "`tune`, `budget=0.3`": partial(tune, budget=0.3),
    "Optuna": optuna,
    "`auto`": auto,
}
METHODS_THAT_WARN = ("`tune`", "`tune`, `budget=0.3`")

# A group is summarised only if all of its tasks were run.
GROUPS = {
    "tuning tasks": TUNING,
    "kept-out tasks": KEPT_OUT,
    "the twelve": TASKS,
    "all fourteen": TASKS + FINE_TUNINGS,
}


def _grid_cost(task: Task) -> int:
    return table.grid_cost(task, methods.tuned_peak(task))


def comparison_table(tasks: Sequence[Task]) -> Iterator[str]:
    """How far each method's test loss is above the tuned cosine's, and its cost in runs."""
    yield heading("Task", *METHODS, "The grid's cost")
    excesses: dict[Task, list[float]] = {}  # For each task, the excess loss of each method.
    runs_by_method: dict[str, list[Tuned]] = {title: [] for title in METHODS}
    for task in tasks:
        excesses[task] = []
        cells = []
        for title, method in METHODS.items():
            runs = [method(task, seed) for seed in methods.SEEDS]
            excess = table.excess_loss(task, [run.result for run in runs])
            cost = mean(run.cost for run in runs)
            runs_by_method[title] += runs
            excesses[task].append(excess)
            cells.append(f"{table.excess_cell(excess)} ({cost:.1f})")
        yield row(table.task_cell(task), *cells, _grid_cost(task))

    yield from _summary_rows(excesses)
    yield _cost_row(tasks, runs_by_method)
    yield _warnings_row(runs_by_method)


def _summary_rows(excesses: Mapping[Task, Sequence[float]]) -> Iterator[str]:
    for statistic_name, statistic in [("Median", median), ("Mean", mean), ("Worst", max)]:
        for group_name, group in GROUPS.items():
            if all(task in excesses for task in group):
                cells = table.summary_cells([excesses[task] for task in group], statistic)
                yield row(f"**{statistic_name}, {group_name}**", *cells, "")


def _cost_row(tasks: Sequence[Task], runs_by_method: Mapping[str, Sequence[Tuned]]) -> str:
    costs = []
    for runs in runs_by_method.values():
        costs.append(mean(run.cost for run in runs))
    costs.append(mean(_grid_cost(task) for task in tasks))
    return row("**Mean cost in runs**", *(f"{cost:.2f}" for cost in costs))


def _warnings_row(runs_by_method: Mapping[str, Sequence[Tuned]]) -> str:
    cells = []
    for title, runs in runs_by_method.items():
        warned = sum(run.has_doubts for run in runs)
        cells.append(f"{warned} of {len(runs)}" if title in METHODS_THAT_WARN else "")
    return row("**Searches that warned**", *cells, "")


def peaks_table(tasks: Sequence[Task]) -> Iterator[str]:
    """For each task, the peak and the loss of the tuned cosine and of `tune`."""
    yield heading("Task", "Steps", "Tuned peak", "Its loss", "Peak of `tune`", "Its loss")
    for task in tasks:
        tune_runs = [tune(task, seed).result for seed in methods.SEEDS]
        peak_step = math.ceil(TUNE_WARMUP_SHARE * task.steps)
        tune_peak = geometric_mean(run.rates[peak_step] for run in tune_runs)
        yield row(
            table.task_cell(task),
            f"{task.steps:,}",
            f"{methods.tuned_peak(task):g}",
            table.loss_cell(methods.tuned_cosine(task)),
            f"{tune_peak:.2g}",
            table.loss_cell(tune_runs),
        )


def far_starts_table(tasks: Sequence[Task]) -> Iterator[str]:
    """The rate that `tune` finds from a bad start, as a multiple of the tuned peak.

    It uses one seed of each tuning task.
    """
    yield heading("Task", "From 1,000 times too low", "From 1,000 times too high")
    for task in tasks:
        if task not in TUNING:
            continue
        peak = methods.tuned_peak(task)
        run_trial = partial(_run_trial, task, 0)
        cells = []
        for factor in (1e-3, 1e3):
            tuning = pace.tune(run_trial, task.steps, start=peak * factor, progress=False)
            cells.append(f"{tuning.rate / peak:.2f}")
        yield row(task.name, *cells)


def main() -> None:
    tasks_by_name = {task.name: task for task in TASKS + FINE_TUNINGS}
    parser = argparse.ArgumentParser(prog="python -m decisions.tuning", description=__doc__)
    parser.add_argument(
        "--task", action="append", choices=tasks_by_name, help="default: all of them"
    )
    arguments = parser.parse_args()
    tasks = [tasks_by_name[name] for name in arguments.task or tasks_by_name]

    table.prepare_for_searches()
    table.print_table(comparison_table(tasks))
    table.print_table(peaks_table(tasks))
    table.print_table(far_starts_table(tasks))


if __name__ == "__main__":
    main()
