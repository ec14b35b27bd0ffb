"""`tune` on a task, and Optuna with the same budget."""

import dataclasses
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from tables import Row
from torch import nn

import paceline as pace
from decisions import methods
from decisions.cache import cached
from decisions.data import Data, Examples
from decisions.tasks import TUNING, Task
from decisions.training import Planned, RateSetter, Result, train
from paceline.tuning._trials import trial_plan

TRIAL_EXAMPLES = 512  # The validation examples on which a trial is scored.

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


def far_starts_table() -> Iterator[Row]:
    """The rate that `tune` finds from a bad start, as a multiple of the tuned peak, on one seed."""
    yield "Task", "Start", "Found", "Warned"
    for task in TUNING:
        peak = methods.tuned_peak(task)
        run_trial = partial(_run_trial, task, 0)
        for factor in (1e-3, 1e3):
            tuning = pace.tune(run_trial, task.steps, start=peak * factor, progress=False)
            yield task.name, f"{factor:g}", f"{tuning.rate / peak:.2f}", bool(tuning.doubts)
