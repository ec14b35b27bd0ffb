"""Train a small network on scikit-learn's digits, under `tune`, `auto` and the default rate.

Usage: python examples/digits.py [PICTURE]
"""

import logging
import sys
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import paceline as pace
from paceline.torch import Scheduler

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEPS = 3000
PLANS = {
    "auto": "auto(total)",
    "The default rate": "cosine(lr, 0, total, warmup=0.05 * total)",  # torch's SGD has 0.001.
}

Examples = tuple[torch.Tensor, torch.Tensor]


class Run(NamedTuple):
    held_out_loss: float
    accuracy: float
    losses: list[float]
    rates: list[float]


def load() -> list[Examples]:
    """The training, validation and test parts. Trials are judged on the second."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [(x[rows].to(DEVICE), y[rows].to(DEVICE)) for rows in order.tensor_split([1100, 1450])]


def train(plan: str | pace.Controller, training: Examples, held_out: Examples) -> Run:
    (x, y), (x_test, y_test) = training, held_out
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), momentum=0.9, weight_decay=5e-4)
    scheduler = Scheduler(optimizer, plan, total=STEPS)

    losses: list[torch.Tensor] = []
    rates = []
    while len(losses) < STEPS and not scheduler.stopped:
        batch = torch.randint(len(x), (64,), device=DEVICE)
        loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        rates.append(scheduler.controller.rate)
        scheduler.step(loss)  # A tensor: on a GPU, nothing waits for its value.

    with torch.no_grad():
        logits = model.eval()(x_test)
    held_out_loss = nn.functional.cross_entropy(logits, y_test).item()
    accuracy = (logits.argmax(1) == y_test).float().mean().item()
    return Run(held_out_loss, accuracy, torch.stack(losses).tolist(), rates)


def draw(tuning: pace.Tuning, runs: dict[str, Run], path: str) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[1, 2.4])
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    trials = tuning.plot(left.add_subplot())
    trials.set(ylabel="validation loss", yscale="log")
    trials.set_title(f"The trials of tune cost {tuning.cost:.2f} runs", fontsize="medium")
    columns = right.subplots(2, len(runs), sharex=True, sharey="row").T
    for (name, run), (top, bottom) in zip(runs.items(), columns, strict=True):
        top.set_title(f"{name}: test loss {run.held_out_loss:.3f}", fontsize="medium")
        top.semilogy(run.losses, linewidth=0.4)
        bottom.set(xlabel="step", ylim=(1e-5, 3))
        bottom.semilogy(run.rates)
    for axes, label in zip(columns[0], ["training loss", "learning rate"], strict=True):
        axes.set_ylabel(label)
    figure.savefig(path, dpi=100)


def main(picture: str = "demo.png") -> None:
    torch.set_num_threads(1)  # A model this small is faster so, above all on a busy machine.
    logging.basicConfig(format="%(message)s")
    training, validation, test = load()
    tuning = pace.tune(lambda plan: train(plan, training, validation).held_out_loss, STEPS)
    print(tuning, end="\n\n")

    logging.getLogger("paceline").setLevel(logging.INFO)  # Shows auto's peak when it is found.
    plans = tqdm({"tune": tuning.plan, **PLANS}.items(), "Training", unit=" runs")
    with logging_redirect_tqdm():
        runs = {name: train(plan, training, test) for name, plan in plans}
    for name, run in runs.items():
        print(f"{name}: held-out loss {run.held_out_loss:.3f}, accuracy {run.accuracy:.1%}")
    draw(tuning, runs, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
