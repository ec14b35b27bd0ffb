"""Trains under a cap on its address space with room for only a few snapshots, and rolls back."""

import math
import resource
from pathlib import Path

import torch

import paceline as pace
from paceline.torch import Scheduler

model = torch.nn.Linear(2500, 10_000)  # 100 MB, and with its momentum 200 MB a snapshot.
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)


def update(value):
    optimizer.zero_grad()
    (loss := model(torch.full((1, 2500), value)).square().mean()).backward()
    optimizer.step()
    return loss


update(0.01), update(0.01)
[peak] = (line for line in Path("/proc/self/status").read_text().splitlines() if "VmPeak" in line)
limit = 1024 * int(peak.split()[1]) + 700 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
options = {"model": model, "skip_non_finite": False, "snapshots": pace.Snapshots(9, every=2)}
scheduler = Scheduler(optimizer, rules="Rule(NonFinite(), Rollback())", **options)
for step in range(20):
    scheduler.step(update(math.nan if step == 17 else 0.01))
print(scheduler.controller.events[-1].kind, model.weight.isfinite().all().item())
