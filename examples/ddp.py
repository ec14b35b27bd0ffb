"""A distributed run whose ranks cut the rate and stop together, and which can be resumed.

The model is a linear regression on generated data.

Usage: torchrun --nproc-per-node 2 examples/ddp.py [CHECKPOINT]
"""

import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import paceline as pace
from paceline.torch import Scheduler

FEATURES = 32
BATCH_SIZE = 16
VALIDATION_SIZE = 512
# The steps from one validation and checkpoint to the next. It is a multiple of the scheduler's
# `sync_every`, so that a resumed run is exactly the same as an unbroken one.
CHECKPOINT_EVERY = 128


def join_process_group() -> torch.device:
    """Join the ranks that torchrun has started, and return this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def loss_on_new_batch(model: nn.Module, true_weights: Tensor, batch_size: int) -> Tensor:
    inputs = torch.randn(batch_size, FEATURES, device=true_weights.device)
    noise = 0.5 * torch.randn(batch_size, 1, device=true_weights.device)
    targets = inputs @ true_weights + noise
    return nn.functional.mse_loss(model(inputs), targets)


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, scheduler: Scheduler
) -> None:
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    # The file is renamed once it is whole, so a job that is killed leaves no broken checkpoint.
    partial_path = path.with_suffix(".partial")
    torch.save(state, partial_path)
    partial_path.replace(path)


def main(checkpoint: Path) -> None:
    device = join_process_group()
    rank = dist.get_rank()
    if rank == 0:
        logging.basicConfig(format="%(message)s", level=logging.INFO)

    torch.manual_seed(0)
    true_weights = torch.randn(FEATURES, 1, device=device)
    model = nn.parallel.DistributedDataParallel(nn.Linear(FEATURES, 1).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    plan = pace.Controller(
        pace.warmup(0.05, 50),
        pace.Rule(pace.Trend(100), pace.Cut(0.1, floor=5e-4, stop_at_floor=True)),
        pace.Rule(pace.Patience(5), pace.Stop(), metric="val_loss"),
    )
    scheduler = Scheduler(optimizer, plan, control_file=checkpoint.with_name("control.txt"))

    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])

    while not scheduler.stopped:  # This becomes true at the same step on every rank.
        # The batch depends only on the step and the rank, so a resumed run draws the same ones.
        torch.manual_seed(plan.step * dist.get_world_size() + rank)
        loss = loss_on_new_batch(model, true_weights, BATCH_SIZE)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)

        if plan.step % CHECKPOINT_EVERY == 0:
            with torch.no_grad():
                validation_loss = loss_on_new_batch(model, true_weights, VALIDATION_SIZE)
            scheduler.observe("val_loss", validation_loss)  # Every rank must call this.
            if rank == 0:
                save_checkpoint(checkpoint, model, optimizer, scheduler)

    # One write for the whole line keeps the ranks' lines from being mixed up.
    sys.stdout.write(f"rank {rank} stopped at step {plan.step} with rate {plan.rate:.3g}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.pt"))
