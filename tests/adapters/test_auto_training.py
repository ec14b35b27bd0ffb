"""`auto` on one real task, through the torch scheduler. bench/decisions has the whole table."""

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


def test_late_losses_give_a_peak_near_the_tuned_one():
    plan = pace.auto(STEPS)
    held_out_loss(plan, sync_every=32)
    (event,) = plan.events
    assert event.kind == "peak"
    assert BEST_PEAK / 2 < event.value < BEST_PEAK * 2
