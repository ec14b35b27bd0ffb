"""Rollbacks and stops beside Lightning's own callbacks."""

import math
import os
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment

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


def fit(model, *callbacks, epochs=4, resume=None, **options):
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
        **options,
    )
    loader = torch.utils.data.DataLoader(torch.zeros(10))
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return trainer


def guard(action="Rollback()", plan="lr"):
    rules = f"Rule(Divergence(), {action})"
    snapshots = pace.Snapshots(9, every=16)
    return Scheduler(plan, rules=rules, snapshots=snapshots, skip_non_finite=False)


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
    ids=["OnExceptionCheckpoint", "save_on_exception"],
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


class Climbs(Counter):
    """Its loss is how far its weight is from 1,000. `actions` are called after those updates."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def training_step(self, batch, index):
        return (self.weight - 1000).abs()

    def validation_step(self, batch, index):
        self.log("val_loss", (self.weight - 1000).abs(), batch_size=1)

    def on_train_batch_end(self, *_):
        self.actions.get(self.global_step, lambda _: None)(self)


def ruin(factor=math.nan):
    return lambda model: model.weight.data.mul_(factor)


@pytest.mark.parametrize("factor", [math.nan, -1e4])
def test_early_stopping_waits_for_a_rescued_run_to_catch_up(factor):
    stopper = EarlyStopping("val_loss", patience=1, divergence_threshold=1e4)
    model = Climbs({47: ruin(factor)})
    assert fit(model, stopper, guard(), epochs=12).global_step == 120
    assert 60 < model.weight < 120


def test_and_still_ends_one_that_has_caught_up_and_gains_too_little():
    stopper = EarlyStopping("val_loss", patience=1, min_delta=99)
    # At 17 it goes back to the start, and by 34 has made those updates again.
    assert fit(Climbs({12: ruin()}), stopper, guard(), epochs=9).global_step == 40


def test_a_best_score_is_stored_only_with_the_weights_that_earned_it(tmp_path):
    """The best weights have grown tenfold, so their save would wait. Then a rollback comes."""
    model = Climbs({19: ruin(30), 21: ruin()})
    saver = ModelCheckpoint(tmp_path, "best", monitor="val_loss")
    fit(model, saver, guard(), epochs=3)
    assert saver.best_model_score == 1000 - saved_weights(tmp_path)["best"] == 1000 - 571


def test_nor_is_it_stored_with_weights_that_were_restored_after_the_validation(tmp_path):
    class Ruins(pl.Callback):
        def on_validation_end(self, trainer, model):
            if trainer.global_step == 30:
                ruin()(model)

    saver = ModelCheckpoint(tmp_path, "best", monitor="val_loss")
    fit(Climbs({}), Ruins(), saver, guard(), epochs=3)
    assert saver.best_model_score == 1000 - saved_weights(tmp_path)["best"] == 1000 - 20


@pytest.mark.filterwarnings("ignore:The run ends")
@pytest.mark.parametrize("factor", [math.nan, -1e4])
@pytest.mark.parametrize(("action", "saved"), [("Rollback()", {"own": 32}), ("Stop()", {})])
def test_a_programs_own_save_during_trouble_holds_sound_weights(action, saved, factor, tmp_path):
    actions = {42: ruin(factor), 45: lambda m: m.trainer.save_checkpoint(tmp_path / "own.ckpt")}
    fit(Climbs(actions), guard(action), epochs=8)
    assert saved_weights(tmp_path) == saved


@pytest.mark.parametrize("factor", [math.nan, -1e4])
def test_so_does_the_save_before_a_slurm_requeue(factor, tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text("#!/bin/sh\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in "JOB_ID", "NTASKS", "PROCID", "LOCALID", "NODEID":
        monkeypatch.setenv(f"SLURM_{name}", "1" if name in ("JOB_ID", "NTASKS") else "0")
    actions = {42: ruin(factor), 45: lambda _: signal.raise_signal(signal.SIGUSR1)}
    options = {"default_root_dir": tmp_path, "plugins": [SLURMEnvironment()]}
    fit(Climbs(actions), guard(), epochs=5, **options)
    assert saved_weights(tmp_path) == {"hpc_ckpt_1": 32}


@pytest.mark.parametrize("least", [{"min_epochs": 4}, {"min_steps": 40}])
def test_a_stop_on_nan_overrules_the_least_length_and_names_the_sound_checkpoint(least, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}")
    with pytest.warns(UserWarning, match=r"NaN weights. The last sound .*step=20.ckpt"):
        trainer = fit(Climbs({22: ruin()}), saver, guard("Stop()"), **least)
    assert trainer.global_step == 27
    assert {name: getattr(trainer, name) for name in least} == least


def test_so_does_a_deadline():
    model = Climbs({})
    deadline = pace.Deadline(100, clock=lambda: 4.0 * model.global_step)
    assert fit(model, Scheduler(deadline=deadline), min_epochs=4).global_step <= 25


def test_the_step_is_no_score_with_which_ruined_weights_could_beat_sound_ones(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", monitor="step", mode="max", every_n_train_steps=10)
    with pytest.raises(ZeroDivisionError):
        fit(Climbs({46: ruin(-1e4), 52: lambda _: 1 / 0}), saver, guard(), epochs=6)
    assert saved_weights(tmp_path) == {"step=40": 40}


def test_a_held_save_is_not_made_later_under_a_name_with_the_old_score(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{val_loss:.0f}", save_top_k=-1)
    fit(Climbs({46: ruin(-1e4)}), saver, guard(), epochs=9)
    saved = saved_weights(tmp_path)
    assert len(saved) >= 5
    assert list(saved) == [f"val_loss={1000 - weight:.0f}" for weight in saved.values()]
