"""One seeded run of a task, with any way of setting the learning rate."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import paceline as pace
from decisions.data import Examples
from decisions.tasks import Task


class RateSetter:
    """An optimizer, and whatever sets its rate. This base class leaves the rate as it is."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def update(self) -> None:
        """Change the weights by their gradients."""
        self.optimizer.step()

    def step(self, loss: float) -> bool:
        """Take the loss of an update that is done, and return whether the run must stop."""
        return False

    def finish(self) -> None:
        """Make the model ready to be evaluated, after the last update."""


class Planned(RateSetter):
    """Sets the rate from a controller, which is given each loss at once."""

    def __init__(self, optimizer: torch.optim.Optimizer, plan: pace.Controller) -> None:
        super().__init__(optimizer)
        self._plan = plan
        optimizer.param_groups[0]["lr"] = plan.rate

    def step(self, loss: float) -> bool:
        self._plan.advance(loss)
        self.optimizer.param_groups[0]["lr"] = self._plan.rate
        return self._plan.stopped


class Scheduled(RateSetter):
    """Sets the rate through paceline's torch Scheduler, which is given the `options`.

    With `sync_every=32`, losses reach the plan 32 to 64 steps late, as they do from a GPU.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, plan: pace.Controller, **options: object
    ) -> None:
        from paceline.torch import Scheduler

        super().__init__(optimizer)
        self._scheduler = Scheduler(optimizer, plan, **options)

    def step(self, loss: float) -> bool:
        self._scheduler.step(loss)
        return self._scheduler.stopped


class Result(NamedTuple):
    """What a run gave.

    Attributes:
        validation: The final loss on the validation examples. It is infinite if it is not finite.
        test: The same on the test examples.
        losses: The training loss of each update.
        rates: The learning rate of each update.
        lost_updates: How many of them a guard undid, where that was counted.
    """

    validation: float
    test: float
    losses: np.ndarray
    rates: np.ndarray
    lost_updates: int = 0


# Given a new model, it makes the optimizer and whatever sets its rate.
MakeRateSetter = Callable[[nn.Module], RateSetter]

# It is called before each update, with the update's number, the model and the batch. It may damage
# the model, and it returns the batch to train on.
Fault = Callable[[int, nn.Module, Examples], Examples]


def new_model(task: Task, seed: int) -> nn.Module:
    # The first load of the data may draw random numbers, so it comes before the seed is set.
    task.data()
    torch.manual_seed(seed)
    return task.model().train()


def batches(task: Task, seed: int) -> Iterator[Examples]:
    """Training batches without end, from one shuffled epoch after another."""
    inputs, targets = task.data().training
    generator = torch.Generator().manual_seed(seed)
    rows_in_whole_batches = len(inputs) // task.batch * task.batch
    while True:
        order = torch.randperm(len(inputs), generator=generator)
        for rows in order[:rows_in_whole_batches].view(-1, task.batch):
            yield Examples(inputs[rows], targets[rows])


@torch.no_grad()
def held_out_loss(task: Task, model: nn.Module, examples: Examples) -> float:
    """The loss on these examples, or infinity if it is not finite. The model is left training."""
    model.eval()
    loss = task.loss(model(examples.inputs), examples.targets).item()
    model.train()
    return loss if math.isfinite(loss) else math.inf


def train(
    task: Task, make_rate_setter: MakeRateSetter, seed: int, fault: Fault | None = None
) -> Result:
    """Train a new model for the task's steps, or until the rate setter stops the run."""
    # The optimizer's state for a dead unit decays to denormal numbers, which slow every update.
    torch.set_flush_denormal(True)
    model = new_model(task, seed)
    rate_setter = make_rate_setter(model)
    optimizer = rate_setter.optimizer
    weights = list(model.parameters())

    losses = []
    rates = []
    for update, batch in zip(range(task.steps), batches(task, seed), strict=False):
        if fault is not None:
            batch = fault(update, model, batch)
        for weight in weights:
            weight.grad = None
        loss = task.loss(model(batch.inputs), batch.targets)
        loss.backward()
        rates.append(optimizer.param_groups[0]["lr"])
        rate_setter.update()
        losses.append(loss.item())
        must_stop = rate_setter.step(losses[-1])
        if must_stop:
            break

    rate_setter.finish()
    validation_loss = held_out_loss(task, model, task.data().validation)
    test_loss = held_out_loss(task, model, task.data().test)
    return Result(validation_loss, test_loss, np.array(losses), np.array(rates))
