"""Train a small network on scikit-learn's digits, under SGDR and under cuts on a plateau.

Usage: python examples/digits.py [PICTURE]
"""

import itertools
import logging
import sys
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import paceline as pace
from paceline.torch import Scheduler

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Run(NamedTuple):
    name: str
    accuracy: float
    losses: list[float]
    rates: list[float]
    events: list[pace.Event]


def train(name: str, plan: pace.Schedule | pace.Controller, steps: int | None = None) -> Run:
    """Train for `steps`, or until the plan stops the run."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    x, x_test, y, y_test = (torch.as_tensor(part, device=DEVICE) for part in parts)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), momentum=0.9, weight_decay=5e-4)
    scheduler = Scheduler(optimizer, plan)

    losses, rates = [], []
    for _ in tqdm(itertools.islice(itertools.count(), steps), name, total=steps, unit=" steps"):
        batch = torch.randint(len(x), (64,), device=DEVICE)
        loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        rates.append(scheduler.controller.rate)
        scheduler.step(loss)  # A tensor: on a GPU, nothing waits for its value.
        if scheduler.stopped:
            break

    accuracy = (model.eval()(x_test).argmax(1) == y_test).float().mean().item()
    return Run(name, accuracy, torch.stack(losses).tolist(), rates, scheduler.controller.events)


def draw(runs: list[Run], path: str) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    columns = figure.subplots(2, len(runs), sharex="col", sharey="row", squeeze=False).T
    for run, (top, bottom) in zip(runs, columns, strict=True):
        top.set(title=f"{run.name}: {run.accuracy:.1%} on the test set", ylabel="loss")
        top.semilogy(run.losses, linewidth=0.4)
        bottom.set(xlabel="step", ylabel="learning rate")
        bottom.plot(run.rates)
        for cut in (event for event in run.events if event.kind == "cut"):
            for axes in top, bottom:
                axes.axvline(cut.step, color="tab:red", linestyle=":")
            bottom.annotate(f" cut to\n {cut.new_rate:.2g}", (cut.step, 0.07), color="tab:red")
    figure.savefig(path, dpi=110)


def main(picture: str = "demo.png") -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("paceline").setLevel(logging.INFO)  # Shows each cut as it happens.

    restarts = pace.sgdr(0.1, 1e-4, 400, growth=2)
    cuts = pace.Controller(
        pace.warmup(0.1, 200),
        pace.Rule(pace.Trend(500), pace.Cut(0.2, floor=8e-4, stop_at_floor=True)),
    )
    with logging_redirect_tqdm():
        runs = [train("SGDR", restarts, steps=6000), train("Trend cuts", cuts)]

    for run in runs:
        print(f"{run.name}: test accuracy {run.accuracy:.1%} after {len(run.losses)} steps")
    draw(runs, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
