"""One of two ranks on gloo. Under DDP and FSDP2, it trains with and without two branches."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from branch_support import Run
from torch.distributed.fsdp import fully_shard

import paceline as pace

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def compare(wrap):
    unbroken = Run(wrap=wrap, seed=rank, sync_every=8).train(80).state()
    run = Run(wrap=wrap, seed=rank, sync_every=8).train(21)
    with run.scheduler.branch(pace.Anneal(12)) as plan:
        run.train()
        with torch.no_grad():
            run.model.eval()
            run.loss()
    run.train(22)
    with contextlib.suppress(KeyError), run.scheduler.branch(pace.Anneal(12)):
        run.train(5, factor=torch.nan)
        raise KeyError
    was_cut = any(event.kind == "cut" for event in run.train(37).scheduler.controller.events)
    return [run.state() == unbroken, plan.step, was_cut]


def stopped_by_file():
    run = Run(0.1, torch.nn.parallel.DistributedDataParallel, control_file=folder / "orders")
    with run.train(3).scheduler.branch(pace.Anneal(100_000)) as plan:
        if rank == 0:
            (folder / "orders").write_text("stop: 1\n")
        run.train()
    return [plan.step, run.train().scheduler.last_epoch]


results = [compare(torch.nn.parallel.DistributedDataParallel), compare(fully_shard)]
(folder / f"{rank}.json").write_text(json.dumps([*results, stopped_by_file()]))
dist.destroy_process_group()
