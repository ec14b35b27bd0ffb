"""The losses and rates of small real trainings, some sound and some not. Seeded."""

import argparse
import functools
import inspect

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn

import paceline as pace

SGD = functools.partial(torch.optim.SGD, momentum=0.9)


def mlp(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16).float(), torch.tensor(y)


def classifier():
    return mlp(64, 10), *digits(), nn.functional.cross_entropy


def autoencoder():
    x = digits()[0]
    return nn.Sequential(mlp(64, 8), nn.Linear(8, 64)), x, x, nn.functional.mse_loss


def regressor():
    x, y = (
        torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in load_diabetes(return_X_y=True)
    )
    return mlp(10, 1), x, y[:, None], nn.functional.mse_loss


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, 32), nn.Parameter(torch.zeros(12, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        self.head, self.mask = nn.Linear(32, 128), torch.full((12, 12), -torch.inf).triu(1)

    def forward(self, x):
        return self.head(self.layer(self.letters(x) + self.places, self.mask)).transpose(1, 2)


def language_model():
    text = " ".join(inspect.getsource(argparse).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, 13, 13)
    return Transformer(), rows[:, :-1], rows[:, 1:], nn.functional.cross_entropy


# Each with its optimizer, a peak rate that trains it well, and its number of updates.
TASKS = {
    "digits, SGD": (classifier, SGD, 0.1, 2000),
    "digits, AdamW": (classifier, torch.optim.AdamW, 0.01, 500),
    "autoencoder": (autoencoder, torch.optim.AdamW, 0.01, 5000),
    "regression": (regressor, SGD, 0.03, 1000),
    "transformer": (language_model, torch.optim.AdamW, 0.02, 1000),
}
SOUND = "cosine", "constant", "SGDR", "rewarm"
UNSOUND = "peak x 10", "peak x 30", "no warm-up, x 100", "corrupt batches"


def schedule_of(case, peak, steps):
    if case == "constant":
        return pace.constant(peak)
    if case == "no warm-up, x 100":
        return pace.constant(100 * peak)
    if case == "SGDR":
        return pace.sgdr(peak, 0, steps // 7, growth=2)
    if case == "rewarm":
        half = pace.cosine(peak, 0, steps // 2, warmup=steps // 20)
        return pace.repeat(half, steps // 2)
    factor = int(case.split()[-1]) if case.startswith("peak") else 1
    return pace.cosine(factor * peak, 0, steps, warmup=steps // 10)


def corrupt_stretch(steps):
    return range(steps * 2 // 5, steps * 9 // 20)


def train(task, case, seed):
    """The loss and the rate of each update. Corrupt batches have their targets shuffled."""
    build, optimizer_of, peak, steps = TASKS[task]
    torch.manual_seed(seed)
    model, x, y, loss_of = build()
    optimizer = optimizer_of(model.parameters(), peak, fused=True)
    schedule = schedule_of(case, peak, steps)
    losses, rates = [], [schedule(step) for step in range(steps)]
    rows = torch.cat([torch.randperm(len(x)) for _ in range(steps * 32 // len(x) + 1)]).split(32)
    for step, rate in enumerate(rates):
        is_corrupt = case == "corrupt batches" and step in corrupt_stretch(steps)
        targets = y[torch.randint(len(y), (32,)) if is_corrupt else rows[step]]
        loss = loss_of(model(x[rows[step]]), targets)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), np.array(rates)
