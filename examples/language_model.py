"""A tiny GPT on Python's own sources: Muon and AdamW, a plan in tokens, a deadline and a branch.

The main run holds a constant rate for most of its length. Halfway, it finds out in two ways what
loss a cooldown would give. A forecast predicts it from the losses so far. A branch measures it, and
then puts the run back as it was.

Usage: python examples/language_model.py [FOLDER]
"""

import logging
import sys
from pathlib import Path

import torch
from gpt import (
    CONTEXT,
    DEVICE,
    HELD_OUT_SEQUENCES,
    Gpt,
    held_out_loss,
    load_sequences,
    make_optimizers,
)
from torch import Tensor

import paceline as pace
from paceline.torch import Scheduler

WIDTH = 64
TOTAL_TOKENS = 500_000
COOLDOWN_TOKENS = TOTAL_TOKENS // 10
TOKENS_BETWEEN_EVALUATIONS = TOTAL_TOKENS // 50
# A schedule can drive other things than a rate. This one gives the sequences in a batch.
BATCH_SIZE = pace.linear(8, 32, TOTAL_TOKENS / 2)

# The steps of these count tokens. `lr` is AdamW's rate in PLAN, and Muon's rate in MUON_SCHEDULE.
PLAN = """Controller(
    wsd(lr, total, warmup=0.02 * total, decay=0.2 * total),
    Rule(Divergence(), Rollback()),
)"""
MUON_SCHEDULE = "wsd(lr, total, warmup=0, decay=0.3 * total, shape='sqrt')"


class Job:
    """The data, the model, the optimizers and the scheduler of one run."""

    def __init__(self, sequences: Tensor, deadline: pace.Deadline) -> None:
        torch.manual_seed(0)
        self.sequences = sequences
        self.model = Gpt(WIDTH).to(DEVICE)
        self.optimizers = make_optimizers(self.model, muon=0.02, adamw=0.01)
        self.scheduler = Scheduler(
            self.optimizers,
            PLAN,
            total=TOTAL_TOKENS,
            schedules={0: MUON_SCHEDULE},  # Groups are counted across the optimizers.
            deadline=deadline,
            model=self.model,
        )

    @property
    def tokens_done(self) -> int:
        return self.scheduler.controller.step

    def train(self, until_tokens: int = TOTAL_TOKENS) -> None:
        while self.tokens_done < until_tokens and not self.scheduler.stopped:
            batch_size = round(BATCH_SIZE(self.tokens_done))
            rows = torch.randint(HELD_OUT_SEQUENCES, len(self.sequences), (batch_size,))
            loss = self.model(self.sequences[rows])
            self.model.zero_grad()
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.scheduler.step(loss, by=batch_size * CONTEXT)

    def held_out_loss(self) -> float:
        return held_out_loss(self.model, self.sequences)

    def report(self, name: str) -> None:
        print(f"{name}: held-out loss {self.held_out_loss():.3f} after {self.tokens_done:,} tokens")


def train_first_half(job: Job) -> tuple[dict[int, float], dict[int, float]]:
    """Return the rates and the held-out losses along the way, by the number of updates done."""
    controller = job.scheduler.controller
    rates = {0: 0.0}
    losses = {}
    interval = TOKENS_BETWEEN_EVALUATIONS
    for until_tokens in range(interval, TOTAL_TOKENS // 2 + 1, interval):
        job.train(until_tokens)
        rates[controller.updates] = controller.rate
        losses[controller.updates] = job.held_out_loss()
    return rates, losses


def forecast_cooldown(job: Job, rates: dict[int, float], losses: dict[int, float]) -> pace.Forecast:
    """Predict the held-out loss after a cooldown that starts now."""
    # A forecast counts updates, not tokens.
    tokens_per_update = BATCH_SIZE(job.tokens_done) * CONTEXT
    last_update = job.scheduler.controller.updates + round(COOLDOWN_TOKENS / tokens_per_update)
    used_schedule = pace.piecewise(rates.items())
    cooled_schedule = pace.piecewise([*rates.items(), (last_update, 0)])
    return pace.forecast(
        list(losses), list(losses.values()), used_schedule, cooled_schedule, total=last_update
    )


def main(folder: str = ".") -> None:
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    # Make the deadline first, with a little less time than the job's limit. On a machine that is
    # too slow to finish the plan, the run then still cools down, and stops in time.
    deadline = pace.Deadline(15 * 60)
    job = Job(load_sequences(), deadline)

    rates, losses = train_first_half(job)
    job.report("Halfway")

    forecast = forecast_cooldown(job, rates, losses)
    interval = f"from {forecast.low:.3f} to {forecast.high:.3f}"
    print(f"The forecast of a cooldown: {forecast.loss:.3f}, {interval}")

    with job.scheduler.branch(pace.Anneal(COOLDOWN_TOKENS)):
        job.train()
        job.report("Cooled down from halfway")
        torch.save(job.model.state_dict(), Path(folder) / "cooled.pt")

    job.train()
    job.report("The main run")


if __name__ == "__main__":
    main(*sys.argv[1:])
