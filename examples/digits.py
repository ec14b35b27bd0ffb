"""Train a small network on scikit-learn's digits, under `auto`, SGDR and the default rate.

Usage: python examples/digits.py [PICTURE]
"""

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

from paceline.torch import Scheduler

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEPS = 3000
PLANS = {
    "auto": "auto(total)",
    "SGDR": "sgdr(0.1, 1e-4, total / 7, growth=2)",  # Its peak was chosen for this task.
    "The default rate": "cosine(lr, 0, total, warmup=0.05 * total)",  # torch's SGD has 0.001.
}


class Run(NamedTuple):
    name: str
    held_out_loss: float
    accuracy: float
    losses: list[float]
    rates: list[float]


def train(name: str, plan: str) -> Run:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    x, x_test, y, y_test = (torch.as_tensor(part, device=DEVICE) for part in parts)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), momentum=0.9, weight_decay=5e-4)
    scheduler = Scheduler(optimizer, plan, total=STEPS)

    losses, rates = [], []
    for _ in tqdm(range(STEPS), name, unit=" steps"):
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
    return Run(name, held_out_loss, accuracy, torch.stack(losses).tolist(), rates)


def draw(runs: list[Run], path: str) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    columns = figure.subplots(2, len(runs), sharex=True, sharey="row").T
    for run, (top, bottom) in zip(runs, columns, strict=True):
        top.set_title(f"{run.name}: held-out loss {run.held_out_loss:.3f}", fontsize="medium")
        top.semilogy(run.losses, linewidth=0.4)
        bottom.set(xlabel="step", ylim=(1e-5, 3))
        bottom.semilogy(run.rates)
    for axes, label in zip(columns[0], ["training loss", "learning rate"], strict=True):
        axes.set_ylabel(label)
    figure.savefig(path, dpi=100)


def main(picture: str = "demo.png") -> None:
    torch.set_num_threads(1)  # A model this small is faster so, above all on a busy machine.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("paceline").setLevel(logging.INFO)  # Shows the peak when it is found.
    with logging_redirect_tqdm():
        runs = [train(name, plan) for name, plan in PLANS.items()]
    for run in runs:
        print(f"{run.name}: held-out loss {run.held_out_loss:.3f}, accuracy {run.accuracy:.1%}")
    draw(runs, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
