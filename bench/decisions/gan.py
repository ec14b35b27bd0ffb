"""Small GANs under the guard. Neither of a GAN's losses says how good it is."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from tables import Row
from torch import Tensor, nn
from torch.nn.functional import softplus

import paceline as pace
from decisions import data, methods, scores
from decisions.cache import cached
from decisions.models import mlp
from decisions.optimizers import ADAMW
from decisions.scores import Score
from decisions.tasks import Task
from decisions.training import Result, batches
from paceline.torch import Scheduler

LATENT_WIDTH = 16
WIDTH = 96
DIRECTIONS = 256  # Along which the samples are compared with the data.


def _gan(features: int) -> nn.Module:
    generator = mlp(LATENT_WIDTH, WIDTH, WIDTH, features)
    discriminator = mlp(features, WIDTH, 1, activation=partial(nn.LeakyReLU, 0.2))
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})


TUNING = Task("digit GAN", data.digit_pixels, partial(_gan, 196), ADAMW, 1500, 64, 1e-3)
KEPT_OUT = Task("signal GAN", data.signals, partial(_gan, 40), ADAMW, 1500, 64, 1e-3)


@torch.no_grad()
def distance(generator: nn.Module, real: Tensor) -> float:
    """The sliced Wasserstein distance: between sorted projections, in random directions."""
    random = torch.Generator().manual_seed(0)
    fake = generator(torch.randn(len(real), LATENT_WIDTH, generator=random))
    directions = torch.randn(real.shape[1], DIRECTIONS, generator=random)
    directions /= directions.norm(dim=0)
    gaps = (fake @ directions).sort(0).values - (real @ directions).sort(0).values
    return gaps.abs().mean().item()


def train(task: Task, watched: str | None, seed: int) -> Result:
    """`watched` is the network whose loss the guard is fed, or None for no guard."""
    parts = task.data()
    torch.manual_seed(seed)
    model = task.model()
    generator = model["generator"]
    discriminator = model["discriminator"]
    optimizers = {
        name: torch.optim.Adam(network.parameters(), task.peak_guess, (0.5, 0.999), fused=True)
        for name, network in model.items()
    }
    rules = None if watched is None else pace.Rule(pace.Divergence(), pace.Rollback())
    scheduler = Scheduler(
        list(optimizers.values()),
        "linear(lr, 0, total)",
        rules=rules,
        total=task.steps,
        model=model,
    )

    def update(name: str, loss: Tensor) -> float:
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()
        return loss.item()

    losses = []
    rates = []
    for _, batch in zip(range(task.steps), batches(task, seed), strict=False):
        fake = generator(torch.randn(task.batch, LATENT_WIDTH))
        mistakes = softplus(-discriminator(batch.inputs)) + softplus(discriminator(fake.detach()))
        both = {"discriminator": update("discriminator", mistakes.mean())}
        both["generator"] = update("generator", softplus(-discriminator(fake)).mean())
        losses.append(both[watched or "generator"])
        rates.append(scheduler.controller.rate)
        scheduler.step(losses[-1])
        if scheduler.stopped:
            break
    validation = distance(generator, parts.validation.inputs)
    return Result(
        validation, distance(generator, parts.test.inputs), *map(np.array, (losses, rates))
    )


def run(task: Task, watched: str | None, seed: int) -> Result:
    name = "unguarded" if watched is None else f"{watched} {methods.core_hash()}"
    return cached(task, name, seed, partial(train, task, watched, seed))


def table() -> Iterator[Row]:
    """How far the samples' distance from the data is above the unguarded run's."""
    yield "GAN", "Kept out", "The guard is fed", "Above the unguarded run", "Seeds", "Stopped"
    for task in TUNING, KEPT_OUT:
        unguarded = [run(task, None, seed) for seed in methods.SEEDS]
        kept_out = scores.kept_out_cell(task is KEPT_OUT)
        for watched in "generator", "discriminator":
            guarded = [run(task, watched, seed) for seed in methods.SEEDS]
            score = Score(task.name, guarded, unguarded)
            stopped = sum(len(result.losses) < task.steps for result in guarded)
            yield (
                task.name,
                kept_out,
                f"the {watched}'s loss",
                score.cell,
                score.seeds_cell,
                stopped,
            )
