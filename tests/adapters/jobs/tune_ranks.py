"""One of two DDP ranks on gloo, each with its own batches. It tunes, and writes what it found."""

import json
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


tuning = pace.tune(train, 400, start=1)
(folder / f"{rank}.json").write_text(json.dumps([tuning.rate, tuning.trials, tuning.doubts]))
dist.destroy_process_group()
