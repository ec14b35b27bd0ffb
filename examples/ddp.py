"""A distributed run whose ranks cut and stop together, and which resumes from its checkpoint.

Usage: torchrun --nproc-per-node 2 examples/ddp.py [CHECKPOINT]
"""

import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import paceline as pace
from paceline.torch import Scheduler


def main(checkpoint: Path) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    if rank == 0:
        logging.basicConfig(format="%(message)s", level=logging.INFO)

    torch.manual_seed(0)
    truth = torch.randn(32, 1, device=device)
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 1).to(device))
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

    def batch_loss(size: int) -> torch.Tensor:
        x = torch.randn(size, 32, device=device)
        noise = 0.5 * torch.randn(size, 1, device=device)
        return nn.functional.mse_loss(model(x), x @ truth + noise)

    while not scheduler.stopped:  # True at the same step on every rank.
        torch.manual_seed(plan.step * dist.get_world_size() + rank)
        loss = batch_loss(16)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)

        if plan.step % 128 == 0:  # A multiple of sync_every, so that a resume is exact.
            with torch.no_grad():
                scheduler.observe("val_loss", batch_loss(512))  # On every rank.
            if rank == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "scheduler": scheduler.state_dict(),
                }
                torch.save(state, checkpoint.with_suffix(".partial"))
                checkpoint.with_suffix(".partial").replace(checkpoint)

    sys.stdout.write(f"rank {rank} stopped at step {plan.step} with rate {plan.rate:.3g}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.pt"))
