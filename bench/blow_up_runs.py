"""The losses and rates of small, seeded trainings in torch, of which some are made to go wrong."""

import argparse
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor, nn

import paceline as pace

BATCH_SIZE = 32
CONTEXT = 12  # The characters that the language model reads.
ASCII_CODES = 128


class Problem(NamedTuple):
    """A new model, its training data and its loss function."""

    model: nn.Module
    inputs: Tensor
    targets: Tensor
    loss_function: Callable[[Tensor, Tensor], Tensor]


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def digits() -> tuple[Tensor, Tensor]:
    """scikit-learn's digits, as rows of 64 pixels from 0 to 1, and their labels."""
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels / 16).float(), torch.tensor(labels)


def standardised(values: np.ndarray) -> Tensor:
    return torch.tensor((values - values.mean(0)) / values.std(0)).float()


def classifier() -> Problem:
    images, labels = digits()
    return Problem(mlp(64, 10), images, labels, nn.functional.cross_entropy)


def autoencoder() -> Problem:
    images, _ = digits()
    model = nn.Sequential(mlp(64, 8), nn.Linear(8, 64))
    return Problem(model, images, images, nn.functional.mse_loss)


def regressor() -> Problem:
    features, outcomes = load_diabetes(return_X_y=True)
    targets = standardised(outcomes)[:, None]
    return Problem(mlp(10, 1), standardised(features), targets, nn.functional.mse_loss)


class Transformer(nn.Module):
    """One causal layer that predicts the next character."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.character_embedding = nn.Embedding(ASCII_CODES, width)
        self.position_embedding = nn.Parameter(torch.zeros(CONTEXT, width))
        self.layer = nn.TransformerEncoderLayer(
            width, nhead=2, dim_feedforward=2 * width, dropout=0, batch_first=True
        )
        self.head = nn.Linear(width, ASCII_CODES)
        self.causal_mask = torch.full((CONTEXT, CONTEXT), -torch.inf).triu(1)

    def forward(self, characters: Tensor) -> Tensor:
        embedded = self.character_embedding(characters) + self.position_embedding
        logits = self.head(self.layer(embedded, self.causal_mask))
        return logits.transpose(1, 2)  # cross_entropy takes the classes on axis 1.


def language_model() -> Problem:
    """Its text is the source of Python's `argparse`, with single spaces between the words."""
    words = inspect.getsource(argparse).split()
    text = " ".join(words).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, size=CONTEXT + 1, step=CONTEXT + 1)
    return Problem(Transformer(), rows[:, :-1], rows[:, 1:], nn.functional.cross_entropy)


class Task(NamedTuple):
    make_problem: Callable[[], Problem]
    make_optimizer: Callable[..., torch.optim.Optimizer]
    peak: float  # A peak learning rate that trains it well.
    steps: int


SGD = functools.partial(torch.optim.SGD, momentum=0.9)
TASKS = {
    "digits, SGD": Task(classifier, SGD, peak=0.1, steps=2000),
    "digits, AdamW": Task(classifier, torch.optim.AdamW, peak=0.01, steps=500),
    "autoencoder": Task(autoencoder, torch.optim.AdamW, peak=0.01, steps=5000),
    "regression": Task(regressor, SGD, peak=0.03, steps=1000),
    "transformer": Task(language_model, torch.optim.AdamW, peak=0.02, steps=1000),
}

# The cases under which a task is trained. No detector should fire in a healthy case.
HEALTHY_CASES = ("cosine", "constant", "SGDR", "rewarm")
HARMFUL_CASES = ("peak x 10", "peak x 30", "no warm-up, x 100", "corrupt batches")
# The cases that are the cosine with its peak multiplied.
PEAK_FACTORS = {"peak x 10": 10, "peak x 30": 30}


class Run(NamedTuple):
    """The loss and the learning rate of each update."""

    losses: np.ndarray
    rates: np.ndarray


def schedule_of(case: str, peak: float, steps: int) -> pace.Schedule:
    if case == "constant":
        return pace.constant(peak)
    if case == "no warm-up, x 100":
        return pace.constant(100 * peak)
    if case == "SGDR":
        return pace.sgdr(peak, 0, steps // 7, growth=2)  # Three cycles, of lengths 1, 2 and 4.
    if case == "rewarm":
        first_half = pace.cosine(peak, 0, steps // 2, warmup=steps // 20)
        return pace.repeat(first_half, steps // 2)
    factor = PEAK_FACTORS.get(case, 1)
    return pace.cosine(factor * peak, 0, steps, warmup=steps // 10)


def corrupt_steps(steps: int) -> range:
    """The steps whose batches are corrupt in that case, which are from 40% to 45% of the run."""
    return range(steps * 2 // 5, steps * 9 // 20)


def shuffled_batches(examples: int, steps: int) -> tuple[Tensor, ...]:
    """The rows of at least `steps` batches, from one shuffled epoch after another."""
    epochs = steps * BATCH_SIZE // examples + 1
    rows = torch.cat([torch.randperm(examples) for _ in range(epochs)])
    return rows.split(BATCH_SIZE)


def train(task: Task, case: str, seed: int) -> Run:
    """Train a new model under one of the cases. A corrupt batch has random examples' targets."""
    torch.manual_seed(seed)
    model, inputs, targets, loss_function = task.make_problem()
    optimizer = task.make_optimizer(model.parameters(), task.peak, fused=True)
    schedule = schedule_of(case, task.peak, task.steps)
    rates = [schedule(step) for step in range(task.steps)]
    batches = shuffled_batches(len(inputs), task.steps)

    losses = []
    for step, rate in enumerate(rates):
        input_rows = batches[step]
        target_rows = input_rows
        if case == "corrupt batches" and step in corrupt_steps(task.steps):
            target_rows = torch.randint(len(targets), (BATCH_SIZE,))
        loss = loss_function(model(inputs[input_rows]), targets[target_rows])
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return Run(np.array(losses), np.array(rates))
