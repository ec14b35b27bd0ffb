"""Tune and guard a loop of your own under accelerate, or under Lightning Fabric.

Each process calls `tune`. They all score a trial on the same examples, so they all agree.

Usage: python examples/accelerate_loop.py [--fabric]
       torchrun --nproc-per-node 2 examples/accelerate_loop.py [--fabric]
"""

import os
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import paceline as pace
from paceline.torch import Scheduler

if TYPE_CHECKING:
    from accelerate import Accelerator
    from lightning import Fabric

Batch = tuple[Tensor, ...]

UPDATES = 600  # A plan counts updates, whatever the number of processes or of batches in each.
BATCHES_IN_AN_UPDATE = 2
BATCH_SIZE = 16
HELD_OUT = 500  # The first examples, which are never trained on.
GUARD = "Rule(Divergence(), Rollback())"

INPUTS = torch.randn(5000, 8, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS[:, :1] * INPUTS[:, 1:2]


def build() -> tuple[nn.Module, torch.optim.Optimizer, DataLoader[Batch]]:
    """The same weights and the same batches, each time."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    examples = TensorDataset(INPUTS[HELD_OUT:], TARGETS[HELD_OUT:])
    loader = DataLoader(examples, BATCH_SIZE, shuffle=True)
    return model, torch.optim.AdamW(model.parameters()), loader


def epoch_after_epoch(loader: Iterable[Batch]) -> Iterator[Batch]:
    while True:
        yield from loader


@torch.no_grad()
def held_out_loss(model: nn.Module, device: torch.device) -> float:
    outputs = model(INPUTS[:HELD_OUT].to(device))
    return nn.functional.mse_loss(outputs, TARGETS[:HELD_OUT].to(device)).item()


def train_with_accelerate(accelerator: "Accelerator", plan: str | pace.Controller) -> float:
    accelerator.free_memory()  # It forgets the last trial's model, and its count of batches.
    model, optimizer, loader = build()
    scheduler = Scheduler(optimizer, plan, rules=GUARD, model=model)
    model, optimizer, loader, prepared_scheduler = accelerator.prepare(
        model, optimizer, loader, scheduler
    )

    for inputs, targets in epoch_after_epoch(loader):
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            prepared_scheduler.step(loss)  # After every batch. It knows which ends an update.
            optimizer.zero_grad()
        if scheduler.stopped:
            break
    scheduler.flush()
    return held_out_loss(model, accelerator.device)


def train_with_fabric(fabric: "Fabric", plan: str | pace.Controller) -> float:
    model, optimizer, loader = build()
    model, optimizer = fabric.setup(model, optimizer)
    batches = epoch_after_epoch(cast(DataLoader[Batch], fabric.setup_dataloaders(loader)))
    scheduler = Scheduler(optimizer, plan, rules=GUARD, model=model)  # Fabric does not wrap it.

    while not scheduler.stopped:
        mean_loss = torch.zeros((), device=fabric.device)
        for _ in range(BATCHES_IN_AN_UPDATE):
            inputs, targets = next(batches)
            loss = nn.functional.mse_loss(model(inputs), targets) / BATCHES_IN_AN_UPDATE
            fabric.backward(loss)
            mean_loss += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(mean_loss)  # Once for each update.
    scheduler.flush()
    return held_out_loss(model, fabric.device)


def main(*, uses_fabric: bool) -> None:
    torch.set_num_threads(1)  # A model this small trains faster on one thread.
    if uses_fabric:
        from lightning import Fabric

        launcher = Fabric(devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        launcher.launch()
        train = partial(train_with_fabric, launcher)
    else:
        from accelerate import Accelerator

        launcher = Accelerator(
            gradient_accumulation_steps=BATCHES_IN_AN_UPDATE, cpu=not torch.cuda.is_available()
        )
        train = partial(train_with_accelerate, launcher)

    tuning = pace.tune(train, UPDATES)
    launcher.print(tuning)
    launcher.print(f"The real run: {train(tuning.plan):.4f}")


if __name__ == "__main__":
    main(uses_fabric="--fabric" in sys.argv[1:])
