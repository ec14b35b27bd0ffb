"""A transformers trainer's best model and early stopping, beside held saves and rollbacks."""

import math

import pytest
import torch
from pytest import approx
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers_support import Moves, build

from paceline import Snapshots
from paceline.transformers import Scheduler

GUARD = "Rule(Divergence(), Rollback())"
EVERY_TEN = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}


class Climbs(torch.nn.Module):
    """Each update adds the rate to its weight. Only its held-out loss tells how far that is."""

    def __init__(self, start, best):
        super().__init__()
        self.weight, self.best = torch.nn.Parameter(torch.tensor([start])), best

    def forward(self, labels):
        if self.training:
            return {"loss": (self.weight.detach() - self.weight).sum() + 1}
        return {"loss": (self.weight - self.best).abs().sum()}


def climb(callback, model, folder, others=(), steps=40, **options):
    options |= EVERY_TEN | {"learning_rate": 1, "lr_scheduler_type": "constant", "max_steps": steps}
    _, trainer = build(callback, [1], folder, others, model, load_best_model_at_end=True, **options)
    trainer.remove_callback(Moves)
    trainer.train()
    return trainer


@pytest.mark.parametrize("greater_is_better", [False, True])
def test_a_save_that_would_be_held_is_made_if_it_is_the_best(greater_is_better, tmp_path, caplog):
    """The weight is 0.5 at the first save, and has grown over tenfold by the second."""
    model = Climbs(-9.5, best=12)
    if greater_is_better:
        model.register_forward_hook(lambda m, _, out: out if m.training else {"loss": -out["loss"]})
    options = {"greater_is_better": greater_is_better, "save_total_limit": 1}
    trainer = climb(Scheduler(rules=GUARD), model, tmp_path, **options)
    assert "step 20: a checkpoint is held back" in caplog.text
    assert (model.weight.item(), trainer.state.best_global_step) == (10.5, 20)


def test_a_first_evaluation_with_no_checkpoint_does_not_stay_the_best(tmp_path):
    trainer = climb(Scheduler(rules=GUARD), model := Climbs(0.5, best=12), tmp_path)
    assert (model.weight.item(), trainer.state.best_metric) == (20.5, 8.5)


@pytest.mark.parametrize("ruined_at", [33, 39])
def test_early_stopping_waits_for_a_rescued_run_to_catch_up(ruined_at, tmp_path):
    class Ruins(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.weight.data.mul_(math.nan if state.global_step == ruined_at else 1)

    model, others = Climbs(100.0, best=160), [Ruins(), EarlyStoppingCallback(1)]
    guard = Scheduler(rules=GUARD, snapshots=Snapshots(every=64))  # It goes back to the start.
    trainer = climb(guard, model, tmp_path, others, steps=200)
    assert (model.weight.item(), trainer.state.global_step) == (approx(160, abs=5), 110)
