"""One of two DDP ranks on gloo. It runs each scenario, and writes what it saw as JSON."""

import json
import math
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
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


def tokens():
    plan = pace.parse_plan("Controller(linear(1, 0, 10000), Rule(Trend(4), Anneal(500)))")
    scheduler = scheduler_for(plan, sync_every=4)
    while not scheduler.stopped:
        scheduler.step(torch.tensor(1.0 + rank), by=100)
    return [plan.updates, *(event[:4] for event in plan.events)]


def pipeline():
    rules = pace.Rule(pace.Trend(150), pace.Cut(0.5)), pace.Rule(pace.LastK(1), metric="val")
    scheduler = scheduler_for(pace.Controller(0.1, *rules))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(200):
            scheduler.step(torch.tensor(3.0) if rank == 1 else None)
        scheduler.observe("val", 7.0 if rank == 1 else None)
    return [event[:4] for event in scheduler.controller.events]


def sharded_losses():
    plan, mesh = pace.Controller(0.1, pace.Rule(pace.LastK(1))), init_device_mesh("cpu", (2,))
    scheduler = scheduler_for(plan, sync_every=1)
    with loss_parallel():
        logits = distribute_tensor(torch.zeros(1, 4, requires_grad=True), mesh, [Shard(1)])
        scheduler.step(torch.nn.functional.cross_entropy(logits, torch.tensor([0])))
    scheduler.step(DTensor.from_local(torch.tensor(1.0 + rank), mesh, [Partial()]))
    return [event.value for event in plan.events]


def different_steps():
    source, scheduler = (scheduler_for(patient(), sync_every=4) for _ in range(2))
    for _ in range(10):
        source.step(1.0)
    if rank == 0:
        scheduler.load_state_dict(source.state_dict())
    try:
        for _ in range(8):
            scheduler.step(1.0)
    except RuntimeError as error:
        return str(error)
    return None


def deadline():
    """Rank 0's steps take 1 s, and 6 s from the 1,700th on. Rank 1's clock stands still."""
    plan = pace.Controller(0.1)

    def clock():
        return (plan.updates + 5 * max(plan.updates - 1700, 0)) * (rank == 0)

    scheduler, rates = scheduler_for(plan, deadline=pace.Deadline(2000, clock=clock)), []
    with Collectives() as seen:
        while not scheduler.stopped:
            rates.append(plan.rate)
            scheduler.step()
    return {"rates": rates, "collectives": seen.count}


def rolled_back(wrap):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 2)
    model = wrap(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    plan = pace.parse_plan("Controller(0.01, Rule(NonFinite(2), Rollback()))")
    options = {"model": model, "sync_every": 4, "snapshots": pace.Snapshots(9, every=4)}
    scheduler, states = Scheduler(optimizer, plan, skip_non_finite=False, **options), []
    for step in range(30):
        moments = [each for state in optimizer.state.values() for each in state.values()]
        tensors = [*model.parameters(), *model.buffers(), *moments]
        states.append([getattr(each, "to_local", each.detach)().tolist() for each in tensors])
        torch.manual_seed(2 * step + rank)
        loss = (
            model(torch.randn(8, 4) + (math.nan if (step, rank) == (9, 1) else 0)).square().mean()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
    return [
        [e[:2] for e in plan.events],
        states[16] == states[8] != states[7],
        math.isfinite(loss.item()),
    ]


def totals():
    """What each trainer says that it will run, and what it then does, on 21 samples."""
    import lightning.pytorch as pl
    import lightning_support
    import transformers_support

    import paceline.lightning

    seen = []

    def plan(run):
        return seen.append([run.total, run.epoch]) or run.lr

    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    _, trainer = transformers_support.train(plan, [1] * 21, folder, num_train_epochs=3, **options)
    seen.append(trainer.state.global_step)
    callbacks = [paceline.lightning.Scheduler(plan, process_group=dist.new_group([0, 1]))]
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 4, "max_epochs": 3}
    trainer = pl.Trainer(callbacks=callbacks, **options, **lightning_support.QUIET)
    trainer.fit(lightning_support.Probe(), lightning_support.loader_of(21, batch_size=2))
    return [*seen, trainer.global_step]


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
for run in tokens, pipeline, sharded_losses, different_steps, deadline:
    results[run.__name__] = run()
results["ddp rollback"] = rolled_back(torch.nn.parallel.DistributedDataParallel)
results["fsdp rollback"] = rolled_back(fully_shard)
results["unbroken"] = ddp(save_at=48)
results["resumed"] = ddp(resume=True)
ddp(save_at=45)
results["resumed mid-period"] = ddp(resume=True)
results["under_accelerate"] = under_accelerate()
results["totals"] = totals()
(folder / f"{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
