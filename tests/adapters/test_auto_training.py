"""`auto` on one real task, through the torch scheduler. bench/decisions has the whole table."""

import pytest
import torch
from sklearn.datasets import load_digits

import paceline as pace
from paceline.torch import Scheduler

STEPS = 2000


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


@pytest.fixture(scope="module")
def best_cosine():
    peaks = 0.005, 0.02, 0.08
    low, middle, high = (held_out_loss(pace.cosine(peak, 0, STEPS, warmup=100)) for peak in peaks)
    assert middle < min(low, high)
    return middle


@pytest.mark.parametrize("sync_every", [1, 32])
def test_it_ends_near_a_tuned_cosine_with_prompt_or_late_losses(best_cosine, sync_every):
    plan = pace.auto(STEPS)
    assert held_out_loss(plan, sync_every=sync_every) < 1.04 * best_cosine
    assert [event.kind for event in plan.events] == ["peak"]
