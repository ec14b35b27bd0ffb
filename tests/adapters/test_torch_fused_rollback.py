import math

import pytest
import torch

from paceline.torch import Scheduler


def test_a_rollback_to_the_start_does_not_bring_back_what_a_scaler_lends_a_fused_optimizer():
    """The first snapshot is taken inside `scaler.step`, while the optimizer holds the scale."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    plan = "Controller(0.25, Rule(NonFinite(), Rollback()))"
    scheduler, weights = Scheduler(optimizer, plan, model=model, scaler=scaler), []
    for factor in 1, 1, math.nan, 1, 1:
        model.weight.data.mul_(factor)
        optimizer.zero_grad()
        scaler.scale(loss := model.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step(loss)
        weights.append(model.weight.item())
    assert weights == pytest.approx([-0.25, -0.5, 0, -0.25, -0.5])
