"""Saves that no callback is asked about, and stops, beside a transformers trainer."""

import math

import pytest
import safetensors.torch
import torch
from transformers import TrainerCallback
from transformers_support import Moves, build, terminate

from paceline import Snapshots
from paceline.transformers import Scheduler


class Climbs(torch.nn.Module):
    """At a rate of 1, its weight gains 1 in each update on its way to 1,000."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels):
        return {"loss": (self.weight - 1000).abs().sum()}


class Ruins(TrainerCallback):
    """It multiplies the weight after update 120, and may do something more after update 123."""

    def __init__(self, factor, action=lambda: None):
        self.factor, self.action = factor, action

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == 120:
            model.weight.data.mul_(self.factor)
        if state.global_step + 1 == 123:
            self.action()


def trainer_for(folder, ruins, action="Rollback()", **options):
    rules = f"Rule(Divergence(), {action})"
    callback = Scheduler(rules=rules, snapshots=Snapshots(every=16))
    options |= {"learning_rate": 1, "lr_scheduler_type": "constant", "max_steps": 200}
    options |= {"save_strategy": "steps", "save_steps": 50, "save_total_limit": 1}
    _, trainer = build(callback, [1] * 200, folder, [ruins], Climbs(), logging_steps=99, **options)
    trainer.remove_callback(Moves)
    return trainer, callback


def saved_weight(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")["weight"].item()


@pytest.mark.filterwarnings("ignore:The run ends")
@pytest.mark.parametrize("factor", [math.nan, -1e4])
@pytest.mark.parametrize(
    ("action", "step", "weight"), [("Rollback()", 123, 113), ("Stop()", 100, 101)]
)
def test_the_save_on_sigterm_leaves_a_sound_checkpoint(action, step, weight, factor, tmp_path):
    ruins = Ruins(factor, lambda: terminate(trainer))
    trainer, _ = trainer_for(tmp_path, ruins, action, enable_jit_checkpoint=True)
    trainer.train()
    (folder,) = tmp_path.glob("checkpoint-*")
    assert (folder.name, saved_weight(folder)) == (f"checkpoint-{step}", weight)

    resumed, callback = trainer_for(tmp_path, Ruins(1), action)
    resumed.train(resume_from_checkpoint=True)
    assert (callback.controller.step, callback.controller.stopped) == (200, False)
    assert resumed.model.weight.item() == weight + 200 - step


@pytest.mark.parametrize("factor", [math.nan, -1e4])
def test_a_callbacks_own_save_during_trouble_holds_sound_weights(factor, tmp_path):
    trainer, _ = trainer_for(tmp_path, Ruins(factor, lambda: trainer.save_model(tmp_path / "own")))
    trainer.train()
    assert saved_weight(tmp_path / "own") == 113
    assert 113 < trainer.model.weight.item() < 200


def test_a_stop_on_nan_weights_warns_and_names_the_sound_checkpoint(tmp_path):
    trainer, _ = trainer_for(tmp_path, Ruins(math.nan), "Stop()")
    with pytest.warns(UserWarning, match=r"NaN weights. The last sound .*checkpoint-100$"):
        trainer.train()
