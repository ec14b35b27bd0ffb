"""`auto` and its peers. Each takes a task, and gives one result for each seed."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import nn

import paceline as pace
from decisions.cache import cached
from decisions.optimizers import WEIGHT_DECAY
from decisions.tasks import Task
from decisions.training import Pacer, Planned, Result, Scheduled, batches, held_out_loss, train

SEEDS = (0, 1, 2)
WARMUP = 0.05  # The share of the run, for every peer that has a warmup.
LONGEST = 100_000

Runs = list[Result]


def _runs(
    task: Task, name: str, make_pacer: Callable[[nn.Module], Pacer], seeds: Sequence[int] = SEEDS
) -> Runs:
    return [cached(task, name, seed, partial(train, task, make_pacer, seed)) for seed in seeds]


def _optimizer(task: Task, model: nn.Module) -> torch.optim.Optimizer:
    return task.optimizer.build(model.parameters(), lr=task.optimizer.default_rate)


def _best_rate(runs_at: Callable[[float], Runs], guess: float) -> float:
    """Walk a grid with factors of 2 until a rate beats both its neighbours on validation data."""

    def score(rate: float) -> tuple[float, float]:
        return mean(run.validation for run in runs_at(rate)), rate  # If all diverge, go down.

    while (best := min(guess / 2, guess, guess * 2, key=score)) != guess:
        guess = best
    return guess


def cosine_schedule(task: Task, peak: float) -> pace.Schedule:
    return pace.cosine(peak, 0, task.steps, warmup=round(WARMUP * task.steps))


def _schedule_pacer(task: Task, schedule: pace.Schedule, model: nn.Module) -> Pacer:
    return Planned(_optimizer(task, model), pace.Controller(schedule))


def cosine(task: Task, peak: float, seeds: Sequence[int] = SEEDS) -> Runs:
    make_pacer = partial(_schedule_pacer, task, cosine_schedule(task, peak))
    return _runs(task, f"cosine {peak:g}", make_pacer, seeds)


def tuned_peak(task: Task) -> float:
    return _best_rate(partial(cosine, task), task.guess)


def tuned_cosine(task: Task) -> Runs:
    return cosine(task, tuned_peak(task))


def default_cosine(task: Task) -> Runs:
    return cosine(task, task.optimizer.default_rate)


def range_test_cosine(task: Task) -> Runs:
    """The range test's own 100 updates are free."""

    def run(seed: int) -> Result:
        from decisions.range_test import suggested_rate

        schedule = cosine_schedule(task, suggested_rate(task, seed))
        return train(task, partial(_schedule_pacer, task, schedule), seed)

    return [cached(task, "range test", seed, partial(run, seed)) for seed in SEEDS]


class _ReduceOnPlateau(Pacer):
    """Reads the validation loss 25 times a run, and cuts by 5 after two readings with no gain."""

    def __init__(self, task: Task, rate: float, model: nn.Module) -> None:
        super().__init__(task.optimizer.build(model.parameters(), lr=rate))
        self._task, self._model, self._updates = task, model, itertools.count(1)
        self._scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, factor=0.2, patience=1
        )

    def step(self, loss: float) -> bool:
        if next(self._updates) % (self._task.steps // 25) == 0:
            validation = self._task.data().validation
            self._scheduler.step(held_out_loss(self._task, self._model, validation))
        return False


def reduce_on_plateau(task: Task) -> Runs:
    """Its first rate is tuned too, on one seed."""

    def runs_at(rate: float, seeds: Sequence[int] = SEEDS[:1]) -> Runs:
        return _runs(task, f"plateau {rate:g}", partial(_ReduceOnPlateau, task, rate), seeds)

    return runs_at(_best_rate(runs_at, tuned_peak(task) / 2), SEEDS)


def prodigy(task: Task) -> Runs:
    """In place of the task's optimizer, under the cosine that its authors advise."""
    from prodigyopt import Prodigy

    def make_pacer(model: nn.Module) -> Pacer:
        optimizer = Prodigy(model.parameters(), weight_decay=WEIGHT_DECAY)
        return Planned(optimizer, pace.Controller(pace.cosine(1, 0, task.steps)))

    return _runs(task, "Prodigy", make_pacer)


class _ScheduleFree(Pacer):
    def __init__(self, task: Task, model: nn.Module) -> None:
        from schedulefree import AdamWScheduleFree

        warmup = round(WARMUP * task.steps)
        super().__init__(
            AdamWScheduleFree(model.parameters(), warmup_steps=warmup, weight_decay=WEIGHT_DECAY)
        )
        self._task, self._model = task, model
        self.optimizer.train()

    @torch.no_grad()
    def finish(self) -> None:
        """Switch to the averaged weights, and give batch norm their statistics, as advised."""
        self.optimizer.eval()
        for batch in itertools.islice(batches(self._task, 0), 50):
            self._model(batch.inputs)


def schedule_free(task: Task) -> Runs:
    """In place of the task's optimizer, at its default rate."""
    return _runs(task, "Schedule-Free", partial(_ScheduleFree, task))


def build() -> str:
    """Names the compiled core, so that a changed `auto` is never judged by an old one's runs."""
    return hashlib.sha256(Path(pace._core.__file__).read_bytes()).hexdigest()[:12]


def auto(task: Task) -> Runs:
    def make_pacer(model: nn.Module) -> Pacer:
        return Planned(_optimizer(task, model), pace.auto(task.steps))

    return _runs(task, f"auto {build()}", make_pacer)


def auto_with_late_losses(task: Task, period: int = 32) -> Runs:
    def make_pacer(model: nn.Module) -> Pacer:
        return Scheduled(_optimizer(task, model), pace.auto(task.steps), sync_every=period)

    return _runs(task, f"auto late {period} {build()}", make_pacer)


def auto_as_on_a_gpu(task: Task) -> Runs:
    """With the period that the scheduler takes by default for losses on a device."""
    return auto_with_late_losses(task, min(task.steps // 200, 32))


def auto_with_no_length(task: Task) -> tuple[Runs, Runs]:
    """Its runs, and the cosine tuned for their mean length. None may pass `LONGEST` steps."""
    endless = dataclasses.replace(task, steps=LONGEST)

    def make_pacer(model: nn.Module) -> Pacer:
        return Planned(_optimizer(task, model), pace.auto())

    runs = _runs(endless, f"auto with no length {build()}", make_pacer)
    steps = round(mean(len(run.losses) for run in runs))
    return runs, tuned_cosine(dataclasses.replace(task, steps=steps, guess=tuned_peak(task) / 2))
