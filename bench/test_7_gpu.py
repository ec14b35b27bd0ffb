import pytest
import torch

import paceline as pace
from paceline.torch import Scheduler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("rule", "peer"),
    [
        ("Rule(Trend(500), Cut(0.5))", "no scheduler"),
        ("Rule(Trend(500), Cut(0.5))", "loss.item() each step"),
        ("Rule(Divergence(), Rollback())", "no scheduler"),
    ],
)
def test_a_gpu_training_step(race, rule, peer):
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(1024, 2048, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plan = pace.parse_plan(f"Controller(1e-4, {rule})")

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
    race(f"A GPU training step, {rule}", peer, *steps, names, rounds=7)
    assert plan.step == 8 * 256
