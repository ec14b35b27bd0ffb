"""On a GPU: what a plan adds to a training step of GPT-2's size, and what a snapshot costs.

Where there is none, `PACELINE_BENCH_DEVICE=cpu` runs the same code at a small size, to check it.
"""

import os

import pytest
import torch
from torch import nn

import paceline as pace
from paceline._state.training_state import Scope
from paceline.torch import Scheduler
from paceline.torch._state.training_state import TorchState

DEVICE = os.environ.get("PACELINE_BENCH_DEVICE", "cuda")
IS_GPU = DEVICE == "cuda"
pytestmark = pytest.mark.skipif(IS_GPU and not torch.cuda.is_available(), reason="needs a CUDA GPU")

LAYERS, WIDTH, VOCABULARY, BATCH = (12, 768, 50_304, (8, 1024)) if IS_GPU else (1, 24, 64, (1, 8))
WHERE = "GPT-2 on a GPU" if IS_GPU else "a tiny model on the CPU"
# A round has two periods of losses, and as many snapshots as the closest default spacing gives.
STEPS = 64
ROUNDS = 5


class Gpt(nn.Module):
    """On a GPU it has GPT-2's 124M weights."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(BATCH[1], WIDTH))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, **options) for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(BATCH[1]))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        hidden = self.tokens(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.norm(hidden) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), text.roll(-1, 1).flatten())


class Training:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = Gpt().to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def train(self, after_update, steps: int = STEPS) -> None:
        for _ in range(steps):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=IS_GPU):
                loss = self.model(torch.randint(VOCABULARY, BATCH, device=DEVICE))
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()
            after_update(loss)
        wait_for_device()


def wait_for_device() -> None:
    if IS_GPU:
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("rule", "peer"),
    [
        ("Rule(Trend(500), Cut(0.5))", "loss.item() each step"),
        ("Rule(Divergence(), Rollback())", "no scheduler"),
    ],
)
def test_a_training_step(race, rule, peer):
    """Each side has its own optimizer, since the guard's check of the gradients is a hook on it."""
    ours = Training()
    plan = pace.parse_plan(f"Controller(1e-4, {rule})")
    names = {"ours": ours, "theirs": Training()}
    names["step"] = Scheduler(ours.optimizer, plan, model=ours.model).step
    names["peer"] = torch.Tensor.item if "item" in peer else lambda loss: None
    sides = ("ours.train(step)", 1, STEPS), ("theirs.train(peer)", 1, STEPS)
    race(f"A training step of {WHERE}, {rule}", peer, *sides, names, rounds=ROUNDS)
    assert plan.step == (ROUNDS + 1) * STEPS


def test_a_snapshots_stall(race):
    """How long the device does no training, once the snapshot's memory has been pinned."""
    training = Training()
    training.train(lambda loss: None, steps=1)
    state = TorchState([training.optimizer], [training.model])
    state.norm()
    latest = [state.capture(Scope.LEARNED)]
    nbytes = 3 * sum(weight.nbytes for weight in training.model.parameters())
    on_device = torch.ones(nbytes, dtype=torch.uint8, device=DEVICE)
    on_host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=IS_GPU)

    def snapshot() -> None:
        latest[0] = state.capture(Scope.LEARNED, latest[0])
        wait_for_device()

    def flat_copy() -> None:
        on_host.copy_(on_device, non_blocking=True)
        wait_for_device()

    names = {"snapshot": snapshot, "flat_copy": flat_copy}
    work = f"A snapshot of {WHERE}, {nbytes / 1e6:,.0f} MB"
    peer = "the bus: one flat copy to pinned memory" if IS_GPU else "one flat copy"
    sides = ("snapshot()", 1, 1), ("flat_copy()", 1, 1)
    race(work, peer, *sides, names, rounds=ROUNDS, at_most=1.3 if IS_GPU else None)
    assert nbytes <= latest[0].nbytes < 1.15 * nbytes
