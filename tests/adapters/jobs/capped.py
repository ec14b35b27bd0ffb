"""Trains 10M weights with 900 MB of address space to spare, evaluates, and rolls back."""

import math
import resource

import psutil
import torch

from paceline.torch import Scheduler

model = torch.nn.Linear(1000, 10_000)  # With AdamW, a snapshot takes 120 MB.
optimizer = torch.optim.AdamW(model.parameters(), fused=True)


def update():
    optimizer.zero_grad(set_to_none=False)
    loss = model(torch.ones(1, 1000)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


update()
limit = psutil.Process().memory_info().vms + 900 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
scheduler = Scheduler(optimizer, rules="Rule(NonFinite(), Rollback())", model=model, total=48)
for step in range(40):
    scheduler.step(update())
    if step == 35:
        torch.ones(500 * 10**6, dtype=torch.uint8)  # What an evaluation needs.
model.weight.data.fill_(math.nan)
scheduler.step(update())
print(scheduler._session._context.latest_restoration.back_to, model.weight.isfinite().all().item())
