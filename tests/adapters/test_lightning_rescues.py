"""Rollbacks and stops beside Lightning's own callbacks."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)

import paceline as pace
from paceline.lightning import Scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Something else has written")


class Counter(pl.LightningModule):
    """At a rate of 1, its weight counts the updates. `nan_at` and `fails_at` are global steps."""

    def __init__(self, nan_at=None, fails_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.nan_at, self.fails_at = nan_at, fails_at

    def training_step(self, batch, index):
        if self.global_step == self.fails_at:
            raise OSError("the data is gone")
        slope = math.nan if self.global_step == self.nan_at else 1.0
        change = self.weight.detach() - self.weight
        change.register_hook(lambda gradient: gradient * slope)
        return change + 1

    def validation_step(self, batch, index):
        self.log("val_loss", -self.weight, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def fit(model, *callbacks, epochs=4, resume=None):
    """An epoch has ten updates."""
    trainer = pl.Trainer(
        callbacks=list(callbacks),
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        limit_val_batches=1,
        enable_checkpointing=any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(torch.zeros(10))
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return trainer


def guard(action="Rollback()", plan="lr"):
    rules = f"Rule(Divergence(), {action})"
    return Scheduler(plan, rules=rules, snapshots=pace.Snapshots(9, every=16))


def saved_weights(folder):
    files = {path.stem: torch.load(path, weights_only=False) for path in folder.glob("*.ckpt")}
    return {name: each["state_dict"]["weight"].item() for name, each in files.items()}


def test_a_nan_just_before_a_validation_does_not_stop_the_run_early():
    model = Counter(nan_at=19)
    assert fit(model, EarlyStopping("val_loss"), guard()).global_step == 40
    assert model.weight == 16 + 20


@pytest.mark.parametrize(
    ("start", "nan_at", "epochs", "average"),
    [
        (2, 29, 4, (10 + 16) / 2),  # Back to 16, when the average was of the weights at 10.
        (3, 25, 4, 16),  # Back to 16, before it began. The next model is its only one.
        (3, 25, 3, 16),  # The same, with no next model.
    ],
)
def test_stochastic_weight_averaging_forgets_the_models_that_were_undone(
    start, nan_at, epochs, average
):
    model = Counter(nan_at=nan_at)
    averager = StochasticWeightAveraging(1.0, swa_epoch_start=start)
    fit(model, averager, guard(), epochs=epochs)
    assert model.weight == average


def test_rules_alone_are_refused_beside_its_schedule():
    with pytest.raises(ValueError, match="StochasticWeightAveraging would have no effect"):
        fit(Counter(), StochasticWeightAveraging(0.1), guard(plan=None))


@pytest.mark.parametrize(("action", "saved"), [("Rollback()", {"failed": 16}), ("Stop()", {})])
@pytest.mark.parametrize(
    "saver",
    [
        lambda folder: OnExceptionCheckpoint(folder, "failed"),
        lambda folder: ModelCheckpoint(folder, "failed", save_top_k=0, save_on_exception=True),
    ],
)
def test_an_exception_during_trouble_saves_no_ruined_weights(saver, action, saved, tmp_path):
    with pytest.raises(OSError, match="the data is gone"):
        fit(Counter(nan_at=22, fails_at=23), guard(action), saver(tmp_path))
    assert saved_weights(tmp_path) == saved


@pytest.mark.parametrize("period", [{"every_n_train_steps": 20}, {"every_n_epochs": 2}, {}])
def test_a_run_that_its_plan_stops_between_two_saves_is_saved(period, tmp_path):
    def run(plan, **options):
        saver = ModelCheckpoint(tmp_path, "{step}", save_last=True, **period)
        return fit(Counter(), Scheduler(plan), saver, **options)

    plan = "Controller(lr, Rule(LastK(22), Stop()))"
    steps = run(plan).global_step
    assert 20 < steps < 30
    assert saved_weights(tmp_path) == {f"step={steps}": steps, "last": steps}
    assert run(plan, resume=tmp_path / "last.ckpt").global_step == steps
    assert saved_weights(tmp_path) == {f"step={steps}": steps, "last": steps}
