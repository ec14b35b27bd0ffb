"""One seeded run of a task, with any way of setting the rate."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from decisions.data import Examples
from decisions.tasks import Task


class Plan(Protocol):
    """What the loop needs of a `paceline.Controller`."""

    @property
    def rate(self) -> float: ...
    @property
    def stopped(self) -> bool: ...
    def advance(self, loss: float, /) -> object: ...


class Pacer:
    """An optimizer, and whatever sets its rate. This one leaves the rate as it is."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def step(self, loss: float) -> bool:
        """One update is done. Says whether to stop."""
        return False

    def finish(self) -> None:
        """Make the model ready to be judged."""


class Planned(Pacer):
    """Follows a plan that hears of each loss at once."""

    def __init__(self, optimizer: torch.optim.Optimizer, plan: Plan) -> None:
        super().__init__(optimizer)
        self._plan = plan
        optimizer.param_groups[0]["lr"] = plan.rate

    def step(self, loss: float) -> bool:
        self._plan.advance(loss)
        self.optimizer.param_groups[0]["lr"] = self._plan.rate
        return self._plan.stopped


class Scheduled(Pacer):
    """Follows a plan through paceline's torch scheduler, which takes the `options`.

    With `sync_every=32`, losses reach the plan 32 to 64 steps late, as they do from a GPU.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, plan: Plan, **options: object) -> None:
        from paceline.torch import Scheduler

        super().__init__(optimizer)
        self._scheduler = Scheduler(optimizer, plan, **options)

    def step(self, loss: float) -> bool:
        self._scheduler.step(loss)
        return self._scheduler.stopped


class Result(NamedTuple):
    """The final held-out losses, infinite if not finite; and each update's loss and rate."""

    validation: float
    test: float
    losses: np.ndarray
    rates: np.ndarray


# Given the update's number, the model and the batch, it may harm the model or swap the batch.
Fault = Callable[[int, nn.Module, Examples], Examples]


def new_model(task: Task, seed: int) -> nn.Module:
    task.data()  # Building the data may draw random numbers, and is done only the first time.
    torch.manual_seed(seed)
    return task.model().train()


def batches(task: Task, seed: int) -> Iterator[Examples]:
    """Endless shuffled epochs."""
    (inputs, targets), generator = task.data().training, torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(inputs), generator=generator)
        for rows in order[: len(order) // task.batch * task.batch].view(-1, task.batch):
            yield Examples(inputs[rows], targets[rows])


@torch.no_grad()
def held_out_loss(task: Task, model: nn.Module, examples: Examples) -> float:
    loss = task.loss(model.eval()(examples.inputs), examples.targets).item()
    model.train()
    return loss if math.isfinite(loss) else math.inf


def train(
    task: Task, make_pacer: Callable[[nn.Module], Pacer], seed: int, fault: Fault | None = None
) -> Result:
    """Run until the pacer stops, or for the task's steps."""
    torch.set_flush_denormal(True)  # The state of a dead unit would slow every update.
    model = new_model(task, seed)
    pacer, weights = make_pacer(model), list(model.parameters())
    losses, rates = [], []
    for update, batch in zip(range(task.steps), batches(task, seed), strict=False):
        inputs, targets = batch if fault is None else fault(update, model, batch)
        for weight in weights:
            weight.grad = None
        loss = task.loss(model(inputs), targets)
        loss.backward()
        rates.append(pacer.optimizer.param_groups[0]["lr"])
        pacer.optimizer.step()
        losses.append(loss.item())
        if pacer.step(losses[-1]):
            break
    pacer.finish()
    validation, test = (held_out_loss(task, model, part) for part in task.data()[1:])
    return Result(validation, test, np.array(losses), np.array(rates))
