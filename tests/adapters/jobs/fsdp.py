"""FSDP2 with torch.distributed.checkpoint. With "wait", it saves at step 48 and hangs at 60."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from paceline.torch import Scheduler

rank, size, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
PLAN = """Controller(
    warmup(lr, 5), Rule(Trend(10), Cut(0.7)), Rule(Trend(70, confidence=0.99), Anneal(20))
)"""


def train(*, resume):
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3)
    scheduler, rates = Scheduler(optimizer, PLAN, sync_every=8), []

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler}

    if resume:
        dcp.load(loaded := state(), checkpoint_id=folder / "saved")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    while not scheduler.stopped and (step := scheduler.last_epoch) < 120:
        torch.manual_seed(step)
        x, noise = (each.chunk(size)[rank] for each in (torch.randn(8, 4), torch.randn(8, 2)))
        loss = (model(x) - x[:, :2] - noise).square().mean()
        optimizer.zero_grad()
        loss.backward()
        rates += [optimizer.param_groups[0]["lr"]] * (step >= 48)
        optimizer.step()
        scheduler.step(loss)
        if "wait" in sys.argv and step == 47:
            dcp.save(state(), checkpoint_id=folder / "saved")
        if "wait" in sys.argv and step == 60:
            print("waiting", flush=True)
            time.sleep(300)
    weights = model.weight.full_tensor().flatten().tolist()
    return {"rates": rates, "weights": weights, "events": scheduler.controller.events}


results = {"unbroken": train(resume=False), "resumed": train(resume=True)}
(folder / f"{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
