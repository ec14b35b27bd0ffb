import pytest
import torch

import paceline as pace
from paceline._state.training_state import Scope
from paceline.torch import Scheduler
from paceline.torch._state.training_state import TorchState

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def training():
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(1024, 2048, device="cuda")
    return model, x, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


@pytest.mark.parametrize(
    ("rule", "peer"),
    [
        ("Rule(Trend(500), Cut(0.5))", "no scheduler"),
        ("Rule(Trend(500), Cut(0.5))", "loss.item() each step"),
        ("Rule(Divergence(), Rollback())", "no scheduler"),
    ],
)
def test_a_gpu_training_step(race, rule, peer):
    model, x, optimizer = training()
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
    names = {"train": train, "ours": Scheduler(optimizer, plan, model=model).step, "theirs": theirs}
    steps = ("train(ours)", 1, 256), ("train(theirs)", 1, 256)
    race(f"A GPU training step, {rule}", peer, *steps, names, rounds=7)
    assert plan.step == 8 * 256


def test_a_snapshots_stall(race):
    """How long the device does no training, once the snapshot's memory has been pinned."""
    model, x, optimizer = training()
    model(x).square().mean().backward()
    optimizer.step()
    training_state = TorchState([optimizer], [model])
    first = training_state.capture(Scope.LEARNED)
    moments = [each for state in optimizer.state.values() for each in state.values()]
    tensors = [*model.state_dict().values(), *moments]

    def ours():
        training_state.capture(Scope.LEARNED, first)
        torch.cuda.synchronize()

    names = {"ours": ours, "theirs": lambda: [each.cpu() for each in tensors]}
    work = f"A snapshot of {sum(each.nbytes for each in tensors) / 1e6:.0f} MB on a GPU"
    race(work, "tensor.cpu()", ("ours()", 1, 1), ("theirs()", 1, 1), names, rounds=7)
    assert len(first.memory) == len(tensors)
