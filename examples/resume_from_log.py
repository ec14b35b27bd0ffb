"""Train with `Tiered` cuts, and resume the epoch and the rate from the run's own CSV log.

Usage: python examples/resume_from_log.py FOLDER [EPOCHS]

Stop it at any time, and run it again.
"""

import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import paceline as pace
from paceline.logs import CsvLog, last_logged, read
from paceline.torch import Scheduler

COLUMNS = ["epoch", "trainAcc", "valAcc", "trainLoss", "valLoss", "time", "lr"]
FIRST_RATE = 0.5
DEFAULT_EPOCHS = 30
BATCH_SIZE = 50
TRAINING_SIZE = 1400  # The other digits are for validation.
MAX_PIXEL_VALUE = 16


class Examples(NamedTuple):
    images: Tensor
    labels: Tensor


def load_examples() -> tuple[Examples, Examples]:
    """The training and the validation examples."""
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / MAX_PIXEL_VALUE, dtype=torch.float32)
    labels = torch.tensor(digits)
    training = Examples(images[:TRAINING_SIZE], labels[:TRAINING_SIZE])
    validation = Examples(images[TRAINING_SIZE:], labels[TRAINING_SIZE:])
    return training, validation


def resume(log_path: Path, model: nn.Module, tiered: pace.Tiered) -> tuple[int, float]:
    """Restore the model and the detector to the log's last row, if it has one.

    Returns:
        The number of epochs that are done, and the rate for the next.
    """
    try:
        epochs_done, rate = last_logged(log_path)
    except ValueError:
        print("The log has no rows: starting afresh")
        return 0, FIRST_RATE

    model.load_state_dict(torch.load(log_path.with_name(f"weights-{epochs_done}.pt")))
    # Tiered compares a loss with the previous one, so the last logged loss is all that it needs.
    _, logged_losses = read(log_path).series("trainLoss")
    tiered.update(logged_losses[-1], rate)
    print(f"Resuming after epoch {epochs_done}, at the rate {rate:g}")
    return epochs_done, rate


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, scheduler: Scheduler, training: Examples
) -> None:
    for rows in torch.randperm(TRAINING_SIZE).split(BATCH_SIZE):
        loss = nn.functional.cross_entropy(model(training.images[rows]), training.labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def evaluate(model: nn.Module, examples: Examples) -> tuple[Tensor, Tensor]:
    """The model's accuracy and its loss."""
    with torch.no_grad():
        logits = model(examples.images)
    is_correct = logits.argmax(1) == examples.labels
    return is_correct.float().mean(), nn.functional.cross_entropy(logits, examples.labels)


def main(folder: Path, epochs: int) -> None:
    training, validation = load_examples()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters())

    folder.mkdir(parents=True, exist_ok=True)
    log_path = folder / "log.csv"
    # Opening the log repairs a last row that a killed run left half-written.
    with CsvLog(log_path, COLUMNS, title="digits") as log:
        tiered = pace.Tiered()
        epochs_done, rate = resume(log_path, model, tiered)
        plan = pace.Controller(rate, pace.Rule(tiered, pace.Cut(0.5), metric="trainLoss"))
        scheduler = Scheduler(optimizer, plan)

        for epoch in range(epochs_done + 1, epochs + 1):
            start_time = time.monotonic()
            torch.manual_seed(epoch)  # So that a resumed run shuffles as an unbroken one does.
            train_epoch(model, optimizer, scheduler, training)
            training_accuracy, training_loss = evaluate(model, training)
            validation_accuracy, validation_loss = evaluate(model, validation)
            scheduler.observe("trainLoss", training_loss)
            torch.save(model.state_dict(), folder / f"weights-{epoch}.pt")

            # The row is written after the weights, and holds the next epoch's rate. So it is safe
            # to resume from any whole row.
            log.write(
                epoch=epoch,
                trainAcc=training_accuracy,
                valAcc=validation_accuracy,
                trainLoss=training_loss,
                valLoss=validation_loss,
                time=round(time.monotonic() - start_time, 3),
                lr=plan.rate,
            )
            print(
                f"Epoch {epoch}: validation accuracy {validation_accuracy:.1%}, rate {plan.rate:g}"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else DEFAULT_EPOCHS)
