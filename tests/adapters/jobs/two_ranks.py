"""One of two DDP ranks on gloo. It runs each scenario, and writes what it saw as JSON."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode

import paceline as pace
from paceline.torch import Scheduler

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


def scheduler_for(plan, **options):
    return Scheduler(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), plan, **options)


def patient(metric="loss"):
    return pace.Controller(0.1, pace.Rule(pace.Patience(3), pace.Cut(0.1), metric=metric))


def diverging_losses():
    by_step, by_metric = scheduler_for(patient(), sync_every=1), scheduler_for(patient("val"))
    for loss in [[1, 0.9, 0.8, 0.7], [1, 1.05, 1.1, 1.15]][rank]:
        by_step.step(torch.tensor(loss))
        by_metric.observe("val", loss)
    return by_step.get_last_lr() + by_metric.get_last_lr()


def means():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler = scheduler_for(plan, sync_every=2)
    for loss in [[1.0, 2.0, None, None, 0.0, 0.0], [3.0, None, None, 8.0, 0.0, 0.0]][rank]:
        scheduler.step(loss)
    return [event.value for event in plan.events]


def collectives():
    counts = []
    for plan in patient(), patient("val"), 0.1:
        scheduler = scheduler_for(plan)
        with Collectives() as seen:
            for _ in range(100):
                scheduler.step(torch.ones(()))
                scheduler.state_dict()
        counts.append(seen.count)
    return counts


def ddp(save_at=None, resume=False):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    cut = pace.Cut(0.5, floor=0.01, stop_at_floor=True)
    plan = pace.Controller(pace.warmup(0.1, 10), pace.Rule(pace.Trend(20), cut))
    parts = [model, optimizer, Scheduler(optimizer, plan, sync_every=8)]
    if resume:
        for part, state in zip(parts, torch.load(folder / "saved"), strict=True):
            part.load_state_dict(state)
    rates = []
    while not plan.stopped:
        torch.manual_seed(2 * plan.step + rank)
        x = torch.randn(8, 4)
        loss = (model(x) - x.sum(1, keepdim=True) - torch.randn(8, 1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        parts[2].step(loss)
        if rank == 0 and plan.step == save_at:
            torch.save([part.state_dict() for part in parts], folder / "saved")
    dist.barrier()
    return {"rates": rates, "weights": model.module.weight.tolist()}


def control_file():
    path = folder / f"orders-{rank}"  # Only the first rank's may count.
    path.write_text(["learning_rate: 0.5\n", "learning_rate: 9\nstop: 1\n"][rank])
    scheduler = scheduler_for(0.1, sync_every=4, control_file=path)
    while not scheduler.stopped:
        scheduler.step()
        if scheduler.last_epoch == 9:
            path.write_text("anneal: 3\n")
            time.sleep(1.1)
    return [(event.step, event.kind, event.new_rate) for event in scheduler.controller.events]


def under_accelerate():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, Scheduler(optimizer, plan, sync_every=1)
    )
    for batch in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            scheduler.step(float(batch))
    return [accelerator.num_processes, plan.step, [event.value for event in plan.events]]


results = {run.__name__: run() for run in (diverging_losses, means, collectives, control_file)}
results["unbroken"] = ddp(save_at=48)
results["resumed"] = ddp(resume=True)
ddp(save_at=45)
results["resumed mid-period"] = ddp(resume=True)
results["under_accelerate"] = under_accelerate()
(folder / f"{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
