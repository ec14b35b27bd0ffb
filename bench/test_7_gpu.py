"""On a GPU: what the guard adds to a training step and to a whole run, and what a snapshot costs.

Where there is none, `PACELINE_BENCH_DEVICE=cpu` runs the same code at a small size, to check it.
"""

import gc
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from measuring import duration
from torch import nn

import paceline as pace
from paceline._state.training_state import Scope
from paceline.torch import Scheduler
from paceline.torch._internals import empty_pinned_cache
from paceline.torch._state.training_state import TorchState

DEVICE = os.environ.get("PACELINE_BENCH_DEVICE", "cuda")
IS_GPU = DEVICE == "cuda"
pytestmark = pytest.mark.skipif(IS_GPU and not torch.cuda.is_available(), reason="needs a CUDA GPU")

GUARD = "Rule(Divergence(), Rollback())"
# A round has two periods of losses, and as many snapshots as the closest default spacing gives.
STEPS = 64
ROUNDS = 5


class Size(NamedTuple):
    name: str
    layers: int
    width: int
    heads: int
    batch: tuple[int, int]  # The sequences, and the tokens in each.
    run_length: int
    vocabulary: int = 50_304


if IS_GPU:
    SIZES = [
        Size("GPT-2 124M", layers=12, width=768, heads=12, batch=(8, 1024), run_length=2000),
        Size("GPT-2 1.5B", layers=48, width=1600, heads=25, batch=(4, 1024), run_length=400),
    ]
else:
    SIZES = [Size("a tiny model on the CPU", 1, 24, 12, (1, 8), run_length=100, vocabulary=64)]

for_each_size = pytest.mark.parametrize("size", SIZES, ids=[size.name for size in SIZES])


class Gpt(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        _, context = size.batch
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(torch.zeros(context, size.width))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(size.width, size.heads, 4 * size.width, **options)
            for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(size.width)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        hidden = self.tokens(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.norm(hidden) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), text.roll(-1, 1).flatten())


class Training:
    """float32 weights under bfloat16 autocast, with clipping and fused AdamW, on random tokens."""

    def __init__(self, size: Size) -> None:
        torch.manual_seed(0)
        self.size = size
        with torch.device(DEVICE):
            self.model = Gpt(size)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def train(self, after_update: Callable[[torch.Tensor], object], steps: int = STEPS) -> None:
        for _ in range(steps):
            text = torch.randint(self.size.vocabulary, self.size.batch, device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=IS_GPU):
                loss = self.model(text)
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()
            after_update(loss)
        wait_for_device()


def ignore(loss: torch.Tensor) -> None:
    """What follows an update in a run that has no scheduler."""


def wait_for_device() -> None:
    if IS_GPU:
        torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def no_memory_from_earlier_tests():
    """A real job must pin new memory for its snapshots, which is slow."""
    gc.collect()
    if IS_GPU:
        torch.cuda.empty_cache()
        empty_pinned_cache()


@pytest.mark.parametrize(
    ("label", "rule", "peer", "after_update"),
    [
        ("A guarded step", GUARD, "no scheduler", ignore),
        ("A step under `Trend`", "Rule(Trend(500), Cut(0.5))", "`loss.item()`", torch.Tensor.item),
    ],
    ids=["guard", "Trend"],
)
def test_a_training_step(race, label, rule, peer, after_update):
    """Each side has its own optimizer, since the guard's check of the gradients is a hook on it."""
    size = SIZES[0]
    ours = Training(size)
    plan = pace.parse_plan(f"Controller(1e-4, {rule})")
    scheduler = Scheduler(ours.optimizer, plan, model=ours.model)
    names = {"ours": ours, "theirs": Training(size), "step": scheduler.step, "peer": after_update}
    sides = ("ours.train(step)", 1, STEPS), ("theirs.train(peer)", 1, STEPS)
    race(f"{label}, {size.name}", peer, *sides, names, rounds=ROUNDS)
    assert plan.step == (ROUNDS + 1) * STEPS


@for_each_size
def test_a_whole_guarded_run(note, size):
    """One run of each, from its first update. So it includes every snapshot, and its new memory."""
    training = Training(size)
    training.train(ignore, steps=8)  # The first updates choose their kernels, and allocate.
    start = time.perf_counter()
    training.train(ignore, size.run_length)
    unguarded_seconds = time.perf_counter() - start

    del training
    training = Training(size)
    start = time.perf_counter()
    scheduler = Scheduler(
        training.optimizer, rules=GUARD, model=training.model, total=size.run_length
    )
    training.train(scheduler.step, size.run_length)
    guarded_seconds = time.perf_counter() - start

    cells = duration(guarded_seconds), duration(unguarded_seconds)
    work = f"A whole guarded run, {size.name}, {size.run_length:,} updates"
    note(work, "no scheduler", *cells, guarded_seconds / unguarded_seconds)
    assert scheduler.last_epoch == size.run_length
    assert "rollback" not in [event.kind for event in scheduler.controller.events]


@for_each_size
def test_a_snapshots_stall(race, size):
    """How long the device does no training, once the snapshot's memory has been pinned."""
    training = Training(size)
    training.train(ignore, steps=1)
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
    work = f"A snapshot, {size.name}, {nbytes / 1e9:.1f} GB"
    sides = ("snapshot()", 1, 1), ("flat_copy()", 1, 1)
    race(work, "one flat copy", *sides, names, rounds=ROUNDS, at_most=1.3 if IS_GPU else None)
    assert nbytes <= latest[0].nbytes < 1.15 * nbytes
