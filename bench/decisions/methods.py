"""`auto` and its peers. A method takes a task, and gives one result for each seed.

The optional packages are imported where they are used, so that a method needs only its own.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import mean

import torch
from torch import nn

import paceline as pace
from decisions.cache import cached
from decisions.optimizers import WEIGHT_DECAY
from decisions.tasks import Task
from decisions.training import (
    MakeRateSetter,
    Planned,
    RateSetter,
    Result,
    Scheduled,
    batches,
    held_out_loss,
    train,
)

SEEDS = (0, 1, 2)
WARMUP_SHARE = 0.05  # The share of the run that is a warm-up, for every peer that has one.
LONGEST_RUN = 100_000  # `auto()` has no length, and is cut off after this many steps.

# By default, a scheduler fetches the losses of `auto` from a device at least FEWEST_FETCHES times
# in a run, and at least once in LONGEST_FETCH_PERIOD updates.
FEWEST_FETCHES = 200
LONGEST_FETCH_PERIOD = 32

Runs = list[Result]


def _run_seeds(
    task: Task, name: str, make_rate_setter: MakeRateSetter, seeds: Sequence[int] = SEEDS
) -> Runs:
    """One run for each seed. `name` names them in the cache."""
    return [
        cached(task, name, seed, partial(train, task, make_rate_setter, seed)) for seed in seeds
    ]


def _best_rate(runs_at: Callable[[float], Runs], guess: float) -> float:
    """Walk a grid with factors of 2 until a rate beats both its neighbours on validation data."""

    def loss_then_rate(rate: float) -> tuple[float, float]:
        # The rate breaks ties, so the walk goes down if all the runs diverge.
        return mean(run.validation for run in runs_at(rate)), rate

    rate = guess
    while True:
        best = min(rate / 2, rate, rate * 2, key=loss_then_rate)
        if best == rate:
            return rate
        rate = best


def cosine_schedule(task: Task, peak: float) -> pace.Schedule:
    return pace.cosine(peak, 0, task.steps, warmup=round(WARMUP_SHARE * task.steps))


def _follow_schedule(task: Task, schedule: pace.Schedule, model: nn.Module) -> RateSetter:
    return Planned(task.default_optimizer(model), pace.Controller(schedule))


def cosine(task: Task, peak: float, seeds: Sequence[int] = SEEDS) -> Runs:
    """A warm-up to `peak`, and a cosine decay to 0."""
    make_rate_setter = partial(_follow_schedule, task, cosine_schedule(task, peak))
    return _run_seeds(task, f"cosine {peak:g}", make_rate_setter, seeds)


def tuned_peak(task: Task) -> float:
    """The peak on the grid at which the cosine has the lowest validation loss."""
    return _best_rate(partial(cosine, task), task.peak_guess)


def tuned_cosine(task: Task) -> Runs:
    """The baseline that every other method is compared with."""
    return cosine(task, tuned_peak(task))


def default_cosine(task: Task) -> Runs:
    """The cosine, with the optimizer's default rate as its peak."""
    return cosine(task, task.optimizer.default_rate)


def range_test_cosine(task: Task) -> Runs:
    """The cosine, with the peak that Lightning's range test suggests.

    The range test's own 100 updates are not taken out of the run.
    """

    def run(seed: int) -> Result:
        from decisions.range_test import suggested_rate

        schedule = cosine_schedule(task, suggested_rate(task, seed))
        return train(task, partial(_follow_schedule, task, schedule), seed)

    return [cached(task, "range test", seed, partial(run, seed)) for seed in SEEDS]


class _ReduceOnPlateau(RateSetter):
    """torch's ReduceLROnPlateau. It divides the rate by 5 after two validations with no gain."""

    VALIDATIONS_IN_A_RUN = 25

    def __init__(self, task: Task, first_rate: float, model: nn.Module) -> None:
        super().__init__(task.optimizer.build(model.parameters(), lr=first_rate))
        self._task = task
        self._model = model
        self._updates = 0
        self._validate_every = task.steps // self.VALIDATIONS_IN_A_RUN
        self._scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, factor=0.2, patience=1
        )

    def step(self, loss: float) -> bool:
        self._updates += 1
        if self._updates % self._validate_every == 0:
            validation = self._task.data().validation
            self._scheduler.step(held_out_loss(self._task, self._model, validation))
        return False


def reduce_on_plateau(task: Task) -> Runs:
    """ReduceLROnPlateau. Its first rate is tuned on the grid too, but on one seed only."""

    def runs_at(first_rate: float, seeds: Sequence[int]) -> Runs:
        make_rate_setter = partial(_ReduceOnPlateau, task, first_rate)
        return _run_seeds(task, f"plateau {first_rate:g}", make_rate_setter, seeds)

    best_rate = _best_rate(partial(runs_at, seeds=SEEDS[:1]), guess=tuned_peak(task) / 2)
    return runs_at(best_rate, SEEDS)


def prodigy(task: Task) -> Runs:
    """Prodigy in place of the task's optimizer, under the cosine that its authors advise."""
    from prodigyopt import Prodigy

    def make_rate_setter(model: nn.Module) -> RateSetter:
        optimizer = Prodigy(model.parameters(), weight_decay=WEIGHT_DECAY)
        return Planned(optimizer, pace.Controller(pace.cosine(1, 0, task.steps)))

    return _run_seeds(task, "Prodigy", make_rate_setter)


class _ScheduleFree(RateSetter):
    BATCHES_FOR_STATISTICS = 50

    def __init__(self, task: Task, model: nn.Module) -> None:
        from schedulefree import AdamWScheduleFree

        warmup = round(WARMUP_SHARE * task.steps)
        super().__init__(
            AdamWScheduleFree(model.parameters(), warmup_steps=warmup, weight_decay=WEIGHT_DECAY)
        )
        self._task = task
        self._model = model
        self.optimizer.train()

    @torch.no_grad()
    def finish(self) -> None:
        """Switch to the averaged weights, and update batch norm for them, as its authors advise."""
        self.optimizer.eval()
        for batch in itertools.islice(batches(self._task, seed=0), self.BATCHES_FOR_STATISTICS):
            self._model(batch.inputs)


def schedule_free(task: Task) -> Runs:
    """Schedule-Free AdamW in place of the task's optimizer, at its own default rate."""
    return _run_seeds(task, "Schedule-Free", partial(_ScheduleFree, task))


@cache
def core_hash() -> str:
    """Identifies the compiled core and the Python that drives it, so a change runs them again."""
    package = Path(pace.__file__).parent
    sources = [path for part in ("_driver", "_state") for path in (package / part).rglob("*.py")]
    files = [Path(pace._core.__file__), *sorted(sources)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def auto(task: Task, period: int = 1) -> Runs:
    """`auto` under the torch scheduler, which restores the weights if the search gives up.

    Args:
        task: What to train.
        period: How many losses are given to it at a time.
    """

    def make_rate_setter(model: nn.Module) -> RateSetter:
        return Scheduled(task.default_optimizer(model), pace.auto(task.steps), sync_every=period)

    return _run_seeds(task, f"auto late {period} {core_hash()}", make_rate_setter)


def auto_with_late_losses(task: Task) -> Runs:
    """`auto`, with its losses as late as a scheduler fetches them from a GPU by default."""
    return auto(task, period=max(1, min(task.steps // FEWEST_FETCHES, LONGEST_FETCH_PERIOD)))


def auto_with_no_length(task: Task) -> tuple[Runs, Runs]:
    """The runs of `auto()`, and those of a cosine that was tuned for their mean length."""

    def make_rate_setter(model: nn.Module) -> RateSetter:
        return Planned(task.default_optimizer(model), pace.auto())

    long_task = dataclasses.replace(task, steps=LONGEST_RUN)
    runs = _run_seeds(long_task, f"auto with no length {core_hash()}", make_rate_setter)
    mean_steps = round(mean(len(run.losses) for run in runs))
    matched_task = dataclasses.replace(task, steps=mean_steps, peak_guess=tuned_peak(task) / 2)
    return runs, tuned_cosine(matched_task)
