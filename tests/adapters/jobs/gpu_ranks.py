"""One of two ranks under NCCL, each with a GPU or with the simulated device."""

import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

if "simulated" in sys.argv:
    import simulated_cuda

    simulated_cuda.install()

from gpu_support import nccl, no_wait_for_this_update

import paceline as pace
from paceline.torch import Scheduler

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
torch.cuda.set_device(rank)
LENGTH = 2**15 + 1


class Run:
    """Its ranks average their gradients, as DDP's do. Only the first one's clock runs."""

    def __init__(self, seconds):
        self.updates = 0
        self.model = torch.nn.ParameterList([torch.arange(float(LENGTH), device="cuda")])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1, momentum=0.5)
        deadline = pace.Deadline(seconds, clock=lambda: self.updates * (1 - rank))
        options = {"model": self.model, "deadline": deadline, "sync_every": 4}
        self.scheduler = Scheduler(
            self.optimizer, rules="Rule(Divergence(), Rollback())", **options
        )
        self.weights = [self.model[0].detach().clone()]

    def update(self):
        self.model[0].grad = torch.full_like(self.model[0], rank + 1.0)
        dist.all_reduce(self.model[0].grad)
        self.optimizer.step()
        self.updates += 1
        self.weights.append(self.model[0].detach().clone())
        loss = 0 * self.model[0].sum() + 1
        self.scheduler.step(loss if rank else 1.0)


def rolled_back():
    run = Run(10**6)
    run.update()
    for _ in range(40):
        with no_wait_for_this_update():
            run.update()
    nbytes = run.scheduler._session._guard._store.kept[-1].nbytes
    run.model[0].detach().fill_(math.nan)
    run.scheduler.safe_to_save()
    return [round(nbytes / (8 * LENGTH), 1), torch.equal(run.model[0], run.weights[32])]


def stopped_by_the_deadline():
    run = Run(100)
    run.update()
    while run.updates < 95:
        with no_wait_for_this_update():
            run.update()
    while not run.scheduler.stopped:
        run.update()
    return run.updates


with nccl(folder, rank, 2):
    results = {"rollback": rolled_back(), "deadline": stopped_by_the_deadline()}
(folder / f"{rank}.json").write_text(json.dumps(results))
