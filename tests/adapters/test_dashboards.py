"""What the trainers' own loggers store of a plan and its decisions, and what the report reads."""

import json
import math

import keras_support
import lightning_support
import mlflow
import pytest
import trackers
import transformers_support
import wandb
from click.testing import CliRunner
from lightning.pytorch import loggers
from pytest import approx
from transformers.integrations import TensorBoardCallback

import paceline as pace
import paceline.keras
import paceline.lightning
import paceline.transformers
from paceline.cli._commands import paceline as command_line

PLAN = "Controller(cosine(lr, 0, total), Rule(NonFinite(), Rollback(0.5)))"
LOSSES = [math.nan if update == 11 else 2 - update / 20 for update in range(1, 21)]
OPTIONS = {"snapshots": pace.Snapshots(9, every=4), "skip_non_finite": False}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where every tracker stores its run."""
    for name in "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlflow").as_uri())
    yield tmp_path
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


@pytest.fixture
def offline_wandb(folder):
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    wandb.setup(wandb.Settings(mode="offline", console="off", silent=True, **quiet))
    yield
    wandb.finish()
    wandb.teardown()


def assert_shows_the_run(stored, rate, logged_at):
    assert stored.config["paceline_plan"] == PLAN
    resolved = pace.parse_plan(stored.config["paceline_plan_resolved"])
    assert resolved.schedule([0, 10, 20]).tolist() == approx([rate, rate / 2, 0])
    halved = rate * (1 + math.cos(math.pi * 11 / 20)) / 4
    shown = {name: each for name, each in stored.metrics.items() if name.startswith("paceline/")}
    assert shown == {
        "paceline/rollback": [(logged_at, approx(halved))],
        "paceline/rollback_step": [(logged_at, 11)],
        "paceline/rollback_loss": [(logged_at, approx(math.nan, nan_ok=True))],
        "paceline/rollback_back_to": [(logged_at, 8)],
    }


def reported(path):
    result = CliRunner().invoke(command_line, ["report", str(path), "--json"])
    assert result.exit_code == 0, result.output
    events = json.loads(result.stdout)["events"]
    return [(each["step"], each["kind"], each["metric"], each["back_to"]) for each in events]


def test_transformers_tells_each_tracker(folder, offline_wandb):
    options = {"report_to": ["tensorboard", "mlflow", "wandb"], "learning_rate": 0.5}
    options |= {"logging_steps": 2, "save_strategy": "epoch"}
    callback = paceline.transformers.Scheduler(PLAN, **OPTIONS)
    _, trainer = transformers_support.train(callback, LOSSES, folder, **options)
    wandb.finish()
    with_arguments = trackers.in_mlflow(folder), trackers.in_wandb(folder, "train/global_step")
    for stored in trackers.in_tensorboard(folder), *with_arguments:
        assert_shows_the_run(stored, 0.5, logged_at=12)
    assert [each.config["lr_scheduler_type"] for each in with_arguments] == ["paceline"] * 2
    assert trainer.args.lr_scheduler_type == "linear"
    for path in folder / "checkpoint-20" / "trainer_state.json", folder / "runs":
        assert reported(path) == [(11, "rollback", "loss", 8)]


def test_under_rules_alone_the_trainers_schedule_stays_in_the_config(folder):
    callback = paceline.transformers.Scheduler(rules="Rule(Divergence(), Stop())")
    transformers_support.train(callback, [1] * 4, folder, report_to="mlflow", warmup_steps=2)
    config = trackers.in_mlflow(folder).config
    assert config["lr_scheduler_type"] == "linear"
    assert config["paceline_plan"] == (
        "Controller(linear(lr, 0, total, warmup=warmup), Rule(Divergence(), Stop()))"
    )


def test_a_logger_that_stands_behind_the_scheduler_is_told_too(folder):
    callback, others = paceline.transformers.Scheduler(PLAN, **OPTIONS), [TensorBoardCallback()]
    transformers_support.train(callback, LOSSES, folder, others=others, learning_rate=0.5)
    assert_shows_the_run(trackers.in_tensorboard(folder), 0.5, logged_at=11)


def test_decisions_that_outnumber_the_rows_reach_the_same_run(folder):
    callback = paceline.transformers.Scheduler("Controller(lr, Rule(Trend(4), Cut(0.5)))")
    options = {"report_to": ["tensorboard", "mlflow"], "logging_steps": 10}
    transformers_support.train(callback, [1] * 21, folder, **options)
    steps = [event.step for event in callback.controller.events]
    assert len(steps) >= 5
    for stored in trackers.in_mlflow(folder), trackers.in_tensorboard(folder):
        assert sorted(value for _, value in stored.metrics["paceline/cut_step"]) == steps
    assert [each[:2] for each in reported(folder / "runs")] == [(step, "cut") for step in steps]


def test_a_decision_that_waits_for_its_row_survives_a_resume(folder):
    def rows(resume=None):
        callback = paceline.transformers.Scheduler(PLAN, **OPTIONS)
        options = {"logging_steps": 5, "save_strategy": "steps", "save_steps": 4}
        _, trainer = transformers_support.train(callback, LOSSES, folder, resume, **options)
        history = [row for row in trainer.state.log_history if "paceline/rollback" in row]
        return [(row["step"], row["paceline/rollback_step"]) for row in history]

    assert rows() == [(15, 11)]
    assert rows(f"{folder}/checkpoint-12") == rows(f"{folder}/checkpoint-16") == [(15, 11)]
    for checkpoint in "checkpoint-12", "checkpoint-20":
        assert reported(folder / checkpoint / "trainer_state.json") == [(11, "rollback", "loss", 8)]


class Logging(lightning_support.Probe):
    def training_step(self, batch, index):
        self.log("train_loss", loss := super().training_step(batch, index))
        return loss


def test_lightning_tells_each_tracker(folder, offline_wandb):
    own = [
        loggers.TensorBoardLogger(folder, "runs"),
        loggers.MLFlowLogger(tracking_uri=(folder / "mlflow").as_uri()),
        loggers.WandbLogger(save_dir=folder, offline=True),
    ]
    callback = paceline.lightning.Scheduler(PLAN, **OPTIONS)
    lightning_support.fit(
        callback, LOSSES, folder, model=Logging(), logger=own, log_every_n_steps=1
    )
    wandb.finish()
    in_wandb = trackers.in_wandb(folder, "trainer/global_step")
    for stored in trackers.in_tensorboard(folder), trackers.in_mlflow(folder), in_wandb:
        assert_shows_the_run(stored, 3, logged_at=11)
    assert reported(folder / "runs") == [(11, "rollback", "loss", 8)]


@pytest.mark.parametrize("update_freq", ["epoch", "batch"])
def test_keras_tells_tensorboard(folder, update_freq):
    board = keras_support.keras.callbacks.TensorBoard(folder / "runs", update_freq=update_freq)
    callback = paceline.keras.Scheduler(PLAN, **OPTIONS)
    options = {"epochs": 10, "steps_per_epoch": 2}
    keras_support.fit(keras_support.probe(), LOSSES, callback, board, **options)
    assert_shows_the_run(trackers.in_tensorboard(folder), 7, logged_at=11)
    assert reported(folder / "runs") == [(11, "rollback", "loss", 8)]


def test_a_tracker_that_refuses_an_entry_does_not_end_the_job(folder, caplog):
    with mlflow.start_run():
        mlflow.log_param("paceline_plan", "an earlier job's")
        rates, _ = transformers_support.train("lr", [1] * 2, folder, report_to="mlflow")
    assert len(rates) == 2
    assert "MLflowCallback did not take paceline's entry" in caplog.text
