import gc
import sys

import pytest
import torch
from measuring import allocated_bytes
from pytest import approx
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts

import paceline as pace
from paceline.torch import Scheduler


def sgd(groups):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(groups)], 0.1)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(("groups", "label"), [(1, "1 group"), (100, "100 groups")])
def test_a_step_beside_torchs(race, groups, label):
    ours = Scheduler(sgd(groups), pace.sgdr(0.1, 0, 50))
    theirs = CosineAnnealingWarmRestarts(sgd(groups), 50, 2)
    runs, names = 10_000 // groups, {"ours": ours, "theirs": theirs}
    steps = ("ours.step()", runs, 1), ("theirs.step()", runs, 1)
    race(f"torch Scheduler.step, {label}", "CosineAnnealingWarmRestarts", *steps, names, faster=5)
    assert ours.optimizer.param_groups[-1]["lr"] == approx(theirs.get_last_lr()[-1])


def test_memory_is_flat_over_a_million_steps(note):
    plan = pace.Controller(0.1, pace.Rule(pace.Trend(10)))
    scheduler, losses = Scheduler(sgd(1), plan, sync_every=32), list(torch.ones(1000))

    def held_after(steps):
        while plan.step < steps:
            for loss in losses:
                scheduler.step(loss)
        gc.collect()
        return allocated_bytes() + 64 * sys.getallocatedblocks()

    before = held_after(200_000)  # By now the list of events is full.
    growth = held_after(1_200_000) - before
    assert growth < 100_000
    cells = f"{growth:+,} B", f"{before / 1e6:.0f} MB", (before + growth) / before
    note("Memory after 10^6 torch steps", "the process before", *cells, at_most=1.001)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("peer", ["no scheduler", "loss.item() each step"])
def test_a_gpu_training_step(race, peer):
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(1024, 2048, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plan = pace.Controller(1e-4, pace.Rule(pace.Trend(500), pace.Cut(0.5)))

    def train(after_each):
        for _ in range(256):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_each(loss)
        torch.cuda.synchronize()

    theirs = torch.Tensor.item if "item" in peer else lambda loss: None
    names = {"train": train, "ours": Scheduler(optimizer, plan).step, "theirs": theirs}
    steps = ("train(ours)", 1, 256), ("train(theirs)", 1, 256)
    race("A GPU training step (1 / steps per second)", peer, *steps, names, rounds=7)
    assert plan.step == 8 * 256
