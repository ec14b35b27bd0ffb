"""Train with `Tiered` cuts, and resume the epoch and the rate from the run's own CSV log.

Usage: python examples/resume_from_log.py FOLDER [EPOCHS]

Stop it at any time, and run it again.
"""

import sys
import time
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import paceline as pace
from paceline.logs import CsvLog, last_logged, read
from paceline.torch import Scheduler

COLUMNS = ["epoch", "trainAcc", "valAcc", "trainLoss", "valLoss", "time", "lr"]


def main(folder: Path, epochs: int) -> None:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters())

    folder.mkdir(parents=True, exist_ok=True)
    log_path, done, rate, tiered = folder / "log.csv", 0, 0.5, pace.Tiered()
    with CsvLog(log_path, COLUMNS, title="digits") as log:  # Opening it mends a torn row.
        try:
            done, rate = last_logged(log_path)
        except ValueError:
            print("The log has no rows: starting afresh")
        else:
            model.load_state_dict(torch.load(folder / f"weights-{done}.pt"))
            tiered.update(read(log_path).series("trainLoss")[1][-1], rate)
            print(f"Resuming after epoch {done}, at the rate {rate:g}")
        plan = pace.Controller(rate, pace.Rule(tiered, pace.Cut(0.5), metric="trainLoss"))
        scheduler = Scheduler(optimizer, plan)

        for epoch in range(done + 1, epochs + 1):
            started = time.monotonic()
            torch.manual_seed(epoch)
            for batch in torch.randperm(1400).split(50):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
                scheduler.step()
            row = {}
            for name, part in ("train", slice(1400)), ("val", slice(1400, None)):
                scores = model(x[part]).detach()
                row[f"{name}Acc"] = (scores.argmax(1) == y[part]).float().mean()
                row[f"{name}Loss"] = nn.functional.cross_entropy(scores, y[part])
            scheduler.observe("trainLoss", row["trainLoss"])
            torch.save(model.state_dict(), folder / f"weights-{epoch}.pt")
            # The row comes last and holds the next epoch's rate, so a whole row is a safe start.
            log.write(epoch=epoch, time=round(time.monotonic() - started, 3), lr=plan.rate, **row)
            print(f"Epoch {epoch}: validation accuracy {row['valAcc']:.1%}, rate {plan.rate:g}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 30)
