"""Tune the rates of Muon and AdamW for a tiny GPT, and train it under the guard.

One function, `train`, makes the trials and the real run. Kill this script at any moment and start
it again: the search goes on from its journal, and the run from its checkpoint. Halfway, a branch
shows what the model would be if it were cooled down there.

Usage: python examples/tune_two_rates.py [FOLDER] [--stop-at STEP]
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from gpt import DEVICE, HELD_OUT_SEQUENCES, Gpt, held_out_loss, load_sequences, make_optimizers
from torch import Tensor

import paceline as pace
from paceline.torch import Scheduler

Stateful = torch.nn.Module | torch.optim.Optimizer | Scheduler

WIDTH = 32
STEPS = 700
BATCH_SIZE = 4
CHECKPOINT_EVERY = 100
GUARD = "Rule(Divergence(), Rollback())"


class Job:
    """The model, the optimizers and the scheduler of a trial, or of the real run."""

    def __init__(
        self, sequences: Tensor, plan: str | pace.Controller, muon: float, adamw: float
    ) -> None:
        torch.manual_seed(0)
        self.sequences = sequences
        self.model = Gpt(WIDTH).to(DEVICE)
        self.optimizers = make_optimizers(self.model, muon, adamw)
        # The plan knows its length. In a trial the guard rescues nothing, so a bad rate shows.
        self.scheduler = Scheduler(self.optimizers, plan, rules=GUARD, model=self.model)
        # The scheduler comes last, since it is loaded after its optimizers.
        self.parts: list[Stateful] = [self.model, *self.optimizers, self.scheduler]

    @property
    def step(self) -> int:
        return self.scheduler.controller.step

    def update(self) -> None:
        # The batch depends only on the step, so a resumed run draws the same ones.
        generator = torch.Generator().manual_seed(self.step)
        shape = (BATCH_SIZE,)
        rows = torch.randint(HELD_OUT_SEQUENCES, len(self.sequences), shape, generator=generator)
        loss = self.model(self.sequences[rows])
        self.model.zero_grad()
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.scheduler.step(loss)

    def save(self, path: Path) -> None:
        # The file is renamed once it is whole, so a kill leaves no broken checkpoint.
        partial_path = path.with_suffix(".partial")
        torch.save([part.state_dict() for part in self.parts], partial_path)
        partial_path.replace(path)

    def load(self, path: Path) -> None:
        for part, state in zip(self.parts, torch.load(path, DEVICE), strict=True):
            part.load_state_dict(state)


def show_cooldown(job: Job) -> None:
    """When the block ends, the run is as it was before."""
    with job.scheduler.branch(pace.Anneal(STEPS // 20)):
        while not job.scheduler.stopped:
            job.update()
        print(f"Cooled down from halfway: {held_out_loss(job.model, job.sequences):.4f}")


def train(
    sequences: Tensor,
    plan: str | pace.Controller,
    muon: float,
    adamw: float,
    checkpoint: Path | None = None,
    stop_at: int | None = None,
) -> float:
    """Train under the plan, and return the held-out loss. Only the real run has a checkpoint."""
    job = Job(sequences, plan, muon, adamw)
    if checkpoint is not None and checkpoint.exists():
        job.load(checkpoint)
        print(f"Resumed at step {job.step}")

    while not job.scheduler.stopped and job.step != stop_at:
        job.update()
        if checkpoint is None:
            continue
        if job.step == STEPS // 2:
            show_cooldown(job)
        if job.step % CHECKPOINT_EVERY == 0 and job.scheduler.safe_to_save():
            job.save(checkpoint)
    job.scheduler.flush()
    return held_out_loss(job.model, sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--stop-at", type=int, help="end the run early, as a time limit would")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # A model this small trains faster on one thread.
    sequences = load_sequences()

    tuning = pace.tune(
        partial(train, sequences),
        STEPS,
        start={"muon": 0.02, "adamw": 3e-4},
        journal=arguments.folder / "tune.jsonl",
    )
    print(tuning)

    checkpoint = arguments.folder / "checkpoint.pt"
    loss = train(
        sequences, tuning.plan, **tuning.rates, checkpoint=checkpoint, stop_at=arguments.stop_at
    )
    print(f"The real run: {loss:.4f}")


if __name__ == "__main__":
    main()
