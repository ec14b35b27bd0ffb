"""Tasks with two rates: Muon trains the hidden matrices, and AdamW all other weights."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import NamedTuple

from torch import nn

import paceline as pace
from decisions import methods, models
from decisions.cache import cached
from decisions.optimizers import ADAMW, Muon
from decisions.tasks import TASKS, Task
from decisions.training import RateSetter, Result, train


class Rates(NamedTuple):
    muon: float
    adamw: float


class MuonTask(NamedTuple):
    """A task, and how its weights are split.

    Attributes:
        task: What is trained.
        hidden_layers: Gives the part of a model whose matrices Muon trains.
        peak_guess: Where the search of the grid starts.
    """

    task: Task
    hidden_layers: Callable[[nn.Module], nn.Module]
    peak_guess: Rates


def _with_muon(name: str, **changes: object) -> Task:
    task = next(task for task in TASKS if task.name == name)
    return dataclasses.replace(task, name=f"{name} with Muon", optimizer=ADAMW, **changes)


# How `tune` walks several rates was chosen on these.
TUNING = (
    MuonTask(_with_muon("code transformer"), lambda model: model.blocks, Rates(0.01, 0.032)),
    MuonTask(_with_muon("code MLP"), lambda model: model[2][0], Rates(0.02, 0.008)),
    MuonTask(
        _with_muon("signal MLP", model=partial(models.mlp, 40, 64, 64, 64, 10), steps=1500),
        lambda model: model[2:-1],
        Rates(0.02, 0.008),
    ),
)
# These were run only once that had been chosen.
KEPT_OUT = (
    MuonTask(_with_muon("code LSTM"), lambda model: model.lstm, Rates(0.02, 0.016)),
    MuonTask(_with_muon("photo regression"), lambda model: model[2:-1], Rates(0.01, 0.008)),
)


class _MuonAndAdamW(RateSetter):
    """The plan gives the larger of the two rates, and the other keeps its ratio to that."""

    def __init__(
        self, muon_task: MuonTask, rates: Rates, plan: pace.Controller, model: nn.Module
    ) -> None:
        from paceline.torch import Scheduler

        hidden_weights = muon_task.hidden_layers(model).parameters()
        matrices = [weight for weight in hidden_weights if weight.ndim == 2]
        matrix_ids = {id(matrix) for matrix in matrices}
        others = [weight for weight in model.parameters() if id(weight) not in matrix_ids]
        super().__init__(Muon(matrices, lr=rates.muon))
        self._adamw = ADAMW.build(others, lr=rates.adamw)
        self._scheduler = Scheduler([self.optimizer, self._adamw], plan)

    def update(self) -> None:
        self.optimizer.step()
        self._adamw.step()

    def step(self, loss: float) -> bool:
        self._scheduler.step(loss)
        return self._scheduler.stopped


def run(muon_task: MuonTask, name: str, plan: pace.Controller, rates: Rates, seed: int) -> Result:
    """One run under a plan. With the rates, `name` names it in the cache."""
    make_rate_setter = partial(_MuonAndAdamW, muon_task, rates, plan)
    full_name = f"{name} muon {rates.muon:g} adamw {rates.adamw:g}"
    return cached(
        muon_task.task, full_name, seed, partial(train, muon_task.task, make_rate_setter, seed)
    )


def cosine(muon_task: MuonTask, peaks: Rates, seeds: Sequence[int] = methods.SEEDS) -> methods.Runs:
    """A warm-up to the two peaks, and a cosine decay to 0."""
    schedule = methods.cosine_schedule(muon_task.task, max(peaks))
    return [run(muon_task, "cosine", pace.Controller(schedule), peaks, seed) for seed in seeds]


def tuned_peaks(muon_task: MuonTask) -> Rates:
    """Walk a grid with factors of 2 until a point beats its 8 neighbours on validation data."""

    def validation_loss(peaks: Rates) -> float:
        return mean(result.validation for result in cosine(muon_task, peaks))

    peaks = muon_task.peak_guess
    while True:
        neighbourhood = [
            Rates(peaks.muon * muon_factor, peaks.adamw * adamw_factor)
            for muon_factor, adamw_factor in itertools.product((1, 0.5, 2), repeat=2)
        ]
        best = min(neighbourhood, key=validation_loss)
        if best == peaks:
            return peaks
        peaks = best
