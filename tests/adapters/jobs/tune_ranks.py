"""One of two DDP ranks on gloo, each with its own batches. It tunes, and writes what it found."""

import contextlib
import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import paceline as pace
from paceline.torch import Scheduler

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def train(plan):
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, plan, sync_every=4)
    while not scheduler.stopped:
        x = torch.randn(4, 8)
        loss = (model(x)[:, 0] - x.sum(1) - torch.randn(4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)


def resumed_from_first_ranks_journal():
    """The ranks may be on machines that share no disk."""
    journal = folder / f"journal-{rank}"
    with contextlib.suppress(KeyError):
        pace.tune(
            lambda plan: train(plan) if plan.total < 20 else {}[0], 400, start=1, journal=journal
        )
    return pace.tune(train, 400, start=1, journal=journal)


tuning = pace.tune(train, 400, start=1)
is_resume_equal = str(resumed_from_first_ranks_journal()) == str(tuning)
facts = [tuning.rate, tuning.trials, tuning.doubts, is_resume_equal]
(folder / f"{rank}.json").write_text(json.dumps(facts))
dist.barrier()
if rank == 0:  # Had this counted as a ruined trial, the next would wait for the other rank.
    try:
        pace.tune(lambda plan: math.exp(1000), 400)
    except OverflowError as error:
        (folder / "overflow").write_text(error.__notes__[0])
dist.destroy_process_group()
