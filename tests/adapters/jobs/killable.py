"""A training job that saves every 50 steps. With "wait", it hangs at step 170 to be killed."""

import sys
import time
from pathlib import Path

import torch

import paceline as pace
from paceline.torch import Scheduler

path = Path(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
plan = pace.Controller(pace.warmup(0.1, 10), pace.Rule(pace.Trend(30), pace.Cut(0.5)))
scheduler = Scheduler(optimizer, plan, sync_every=8)
parts, rates = {"model": model, "scheduler": scheduler, "optimizer": optimizer}, []
if path.exists():
    saved = torch.load(path, weights_only=True)
    rates = saved["rates"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

while plan.step < 400:
    torch.manual_seed(plan.step)
    x = torch.randn(8, 4)
    loss = (model(x) - x.sum(1, keepdim=True) - torch.randn(8, 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    rates.append(optimizer.param_groups[0]["lr"])
    optimizer.step()
    scheduler.step(loss)
    if plan.step % 50 == 0:
        torch.save({"rates": rates, **{k: part.state_dict() for k, part in parts.items()}}, path)
    if plan.step == 170 and "wait" in sys.argv:
        print("waiting", flush=True)
        time.sleep(300)
