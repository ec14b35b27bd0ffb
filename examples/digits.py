"""Train a small network on scikit-learn's digits, under `tune`, `auto` and the default rate.

Usage: python examples/digits.py [PICTURE]
"""

import logging
import sys
from typing import NamedTuple

import torch
from matplotlib.figure import Figure, SubFigure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import paceline as pace
from paceline.torch import Scheduler

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEPS = 3000
BATCH_SIZE = 64
# How many of the 1,797 digits are for training and for validation. The rest are for the test.
TRAINING_SIZE = 1100
VALIDATION_SIZE = 350
MAX_PIXEL_VALUE = 16

# `total` is the length of the run. `lr` is the optimizer's rate, which for torch's SGD is 0.001.
PLANS = {
    "auto": "auto(total)",
    "The default rate": "cosine(lr, 0, total, warmup=0.05 * total)",
}


class Examples(NamedTuple):
    images: Tensor
    labels: Tensor


class Run(NamedTuple):
    """The scores of a trained model on held-out examples, and the loss and rate of every update."""

    held_out_loss: float
    accuracy: float
    losses: list[float]
    rates: list[float]


def load_examples() -> list[Examples]:
    """The digits, shuffled and split into the training, validation and test examples."""
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / MAX_PIXEL_VALUE, dtype=torch.float32)
    labels = torch.tensor(digits)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([TRAINING_SIZE, TRAINING_SIZE + VALIDATION_SIZE])
    return [Examples(images[rows].to(DEVICE), labels[rows].to(DEVICE)) for rows in parts]


def train(plan: str | pace.Controller, training: Examples, held_out: Examples) -> Run:
    """Train a new model under `plan`, and score it on the `held_out` examples."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model.to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    scheduler = Scheduler(optimizer, plan, total=STEPS)

    losses: list[Tensor] = []
    rates: list[float] = []
    while len(losses) < STEPS and not scheduler.stopped:
        rows = torch.randint(len(training.images), (BATCH_SIZE,), device=DEVICE)
        loss = nn.functional.cross_entropy(model(training.images[rows]), training.labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        rates.append(scheduler.controller.rate)
        scheduler.step(loss)  # The loss is a tensor, so on a GPU nothing waits for its value.

    model.eval()
    with torch.no_grad():
        logits = model(held_out.images)
    held_out_loss = nn.functional.cross_entropy(logits, held_out.labels).item()
    is_correct = logits.argmax(1) == held_out.labels
    accuracy = is_correct.float().mean().item()
    return Run(held_out_loss, accuracy, torch.stack(losses).tolist(), rates)


def draw_trials(figure: SubFigure, tuning: pace.Tuning) -> None:
    axes = tuning.plot(figure.add_subplot())
    axes.set(ylabel="validation loss", yscale="log")
    axes.set_title(f"The trials of tune cost {tuning.cost:.2f} runs", fontsize="medium")


def draw_runs(figure: SubFigure, runs: dict[str, Run]) -> None:
    """Draw a column for each run, with its losses above its rates."""
    loss_row, rate_row = figure.subplots(2, len(runs), sharex=True, sharey="row")
    for column, (name, run) in enumerate(runs.items()):
        loss_row[column].set_title(f"{name}: test loss {run.held_out_loss:.3f}", fontsize="medium")
        loss_row[column].semilogy(run.losses, linewidth=0.4)
        rate_row[column].set(xlabel="step", ylim=(1e-5, 3))
        rate_row[column].semilogy(run.rates)
    loss_row[0].set_ylabel("training loss")
    rate_row[0].set_ylabel("learning rate")


def save_picture(tuning: pace.Tuning, runs: dict[str, Run], path: str) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[1, 2.4])
    draw_trials(figure.add_subfigure(grid[0]), tuning)
    draw_runs(figure.add_subfigure(grid[1]), runs)
    figure.savefig(path, dpi=100)


def main(picture: str = "demo.png") -> None:
    # A model this small trains faster on one thread, above all on a busy machine.
    torch.set_num_threads(1)
    logging.basicConfig(format="%(message)s")
    training, validation, test = load_examples()

    def validation_loss(plan: pace.Controller) -> float:
        return train(plan, training, validation).held_out_loss

    tuning = pace.tune(validation_loss, STEPS)
    print(tuning, end="\n\n")

    logging.getLogger("paceline").setLevel(logging.INFO)  # This shows the peak that auto finds.
    plans = {"tune": tuning.plan, **PLANS}
    runs = {}
    with logging_redirect_tqdm():
        for name, plan in tqdm(plans.items(), "Training", unit=" runs"):
            runs[name] = train(plan, training, test)

    for name, run in runs.items():
        print(f"{name}: held-out loss {run.held_out_loss:.3f}, accuracy {run.accuracy:.1%}")
    save_picture(tuning, runs, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
