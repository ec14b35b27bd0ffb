"""Ways to change a task so that its training loss rises by design."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from decisions import data, models
from decisions.data import Examples
from decisions.tasks import Task
from decisions.training import Fault

LAST_NOISE = 0.6  # As a share of the inputs' standard deviation.
SMALLEST_BATCH = 16
LARGEST_BATCH = 256
LAST_KL_WEIGHT = 1.0
CLASS_PAIRS = 5


class Design(NamedTuple):
    """A task with the held-out data that the run should end good at, and how its batches change."""

    task: Task
    change: Fault


def _with_held_out(task: Task, convert: Callable[[Examples], Examples]) -> Task:
    def load() -> data.Data:
        parts = task.data()
        return data.Data(parts.training, convert(parts.validation), convert(parts.test))

    return dataclasses.replace(task, data=load)


def _from_second_domain(examples: Examples) -> Examples:
    """Real inputs are mirrored. Text is written in another alphabet."""
    if examples.inputs.is_floating_point():
        return Examples(examples.inputs.flip(-1), examples.targets)
    return Examples(data.CHARACTERS - 1 - examples.inputs, data.CHARACTERS - 1 - examples.targets)


def _with_half(convert: Callable[[Examples], Examples], examples: Examples) -> Examples:
    inputs = examples.inputs.clone()
    targets = examples.targets.clone()
    inputs[::2], targets[::2] = convert(Examples(inputs[::2], targets[::2]))
    return Examples(inputs, targets)


def _half_from_second_domain(examples: Examples) -> Examples:
    return _with_half(_from_second_domain, examples)


def second_domain(task: Task, start: float) -> Design:
    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        return _half_from_second_domain(batch) if update >= start * task.steps else batch

    return Design(_with_held_out(task, _half_from_second_domain), change)


def domains_in_turns(task: Task, turn: int) -> Design:
    """Two domains take turns of `turn` updates. The held-out data has both."""

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        return _from_second_domain(batch) if update // turn % 2 else batch

    return Design(_with_held_out(task, _half_from_second_domain), change)


def _from_unrelated_source(examples: Examples) -> Examples:
    """Real inputs have their values in another order. Text is written in another alphabet."""
    if not examples.inputs.is_floating_point():
        return _from_second_domain(examples)
    values = examples.inputs.flatten(1)
    order = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(1))
    return Examples(values[:, order].view_as(examples.inputs), examples.targets)


def one_turn(task: Task, share: float) -> Design:
    """Another source has one turn, from half way through the run. The held-out data has both."""

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        is_its_turn = 0 <= update / task.steps - 0.5 < share
        return _from_unrelated_source(batch) if is_its_turn else batch

    return Design(_with_held_out(task, partial(_with_half, _from_unrelated_source)), change)


def classes_in_turns(task: Task, turn: int) -> Design:
    """Each pair of classes has a turn of `turn` updates, as in data that was never shuffled."""

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        pair = update // turn % CLASS_PAIRS
        rows = (batch.targets // 2 == pair).nonzero()[: task.batch, 0]
        return Examples(batch.inputs[rows], batch.targets[rows])

    return Design(dataclasses.replace(task, batch=LARGEST_BATCH), change)


def _noisy(examples: Examples, share: float, seed: int) -> Examples:
    noise = torch.randn(examples.inputs.shape, generator=torch.Generator().manual_seed(seed))
    return Examples(examples.inputs + share * examples.inputs.std() * noise, examples.targets)


def growing_noise(task: Task) -> Design:
    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        return _noisy(batch, LAST_NOISE * update / task.steps, update)

    return Design(_with_held_out(task, partial(_noisy, share=LAST_NOISE, seed=0)), change)


class _SummedTask(Task):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return len(targets) * super().loss(outputs, targets)


def summed_loss(task: Task, period: int | None = None) -> Design:
    """The batch grows over each `period`, as it does if sorted by length, or over the run."""
    period = period or task.steps

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        size = SMALLEST_BATCH + (LARGEST_BATCH - SMALLEST_BATCH) * (update % period) // (period - 1)
        return Examples(batch.inputs[:size], batch.targets[:size])

    return Design(_SummedTask(**vars(task) | {"batch": LARGEST_BATCH}), change)


class _VariationalTask(Task):
    def loss(self, outputs: models.Reconstruction, targets: Tensor) -> Tensor:
        return (outputs.pixels - targets).square().sum(1).mean() + outputs.weighted_kl


def annealed_kl(task: Task) -> Design:
    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        model.kl_weight = LAST_KL_WEIGHT * (update + 1) / task.steps
        return batch

    return Design(_VariationalTask(**vars(task) | {"model": models.VariationalAutoencoder}), change)
