"""`auto` on one real task, through the torch scheduler. bench/decisions has the whole table."""

import itertools

import pytest
import torch
from sklearn.datasets import load_digits

import paceline as pace
from paceline.torch import Scheduler

STEPS, BEST_PEAK = 2000, 0.04


def held_out_loss(plan, **options):
    """Train an autoencoder of scikit-learn's digits."""
    torch.manual_seed(0)
    pixels = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    test, training = pixels[torch.randperm(len(pixels))].tensor_split([400])
    model = torch.nn.Sequential(torch.nn.Linear(64, 12), torch.nn.Tanh(), torch.nn.Linear(12, 64))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scheduler = Scheduler(optimizer, plan, **options)
    for rows in torch.randint(len(training), (STEPS, 32)):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(training[rows]), training[rows])
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
    return torch.nn.functional.mse_loss(model(test), test).item()


def test_it_ends_near_a_tuned_cosine():
    cosines = (pace.cosine(BEST_PEAK * factor, 0, STEPS, warmup=100) for factor in (0.25, 1, 4))
    low, best, high = map(held_out_loss, cosines)
    assert best < min(low, high)
    assert held_out_loss(pace.auto(STEPS)) < 1.04 * best


@pytest.mark.parametrize("seed", range(8))
def test_a_classifier_that_dies_just_above_its_best_rate_lives(seed):
    """Under SGD its best peak is 0.1, and a cosine that peaks at 0.4 leaves it guessing."""
    torch.manual_seed(seed)
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    layers = [(torch.nn.Linear(64, width), torch.nn.ReLU()) for width in (64, 64, 10)]
    model = torch.nn.Sequential(*itertools.chain(*layers))[:-1]
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, fused=True)
    scheduler = Scheduler(optimizer, pace.auto(1000))
    for rows in torch.randint(1400, (1000, 32)):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(pixels[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
    assert (model(pixels[1400:]).argmax(1) == labels[1400:]).float().mean() > 0.85


def test_late_losses_give_a_peak_near_the_tuned_one():
    plan = pace.auto(STEPS)
    held_out_loss(plan, sync_every=32)
    (event,) = plan.events
    assert event.kind == "peak"
    assert BEST_PEAK / 2 < event.value < BEST_PEAK * 2
