"""Losses that a rollback undid, or that transformers logged too low, decide no verdict."""

import json
import math

import numpy as np
import pytest
from logs.commands import cli, facts, noise, said
from pytest import approx

import paceline as pace
from paceline.logs import forecast, read, report

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RATE = pace.linear(1e-3, 0, 2000)
ROLLBACK = {"": RATE(1002), "_step": 1002, "_loss": 13.0, "_back_to": 900}
DECISION = {f"paceline/rollback{key}": value for key, value in ROLLBACK.items()}


def history(until, harm=None):
    """A row every 10 steps. With `harm`, that is the loss from step 950 until the rollback."""
    rows = []
    for step, error in zip(range(10, until + 1, 10), noise(200, 0.005), strict=False):
        loss = 2 + 20 / math.sqrt(step + 50) + error
        if harm is not None and 950 <= step <= 1010:  # The last is a mean across the rollback.
            loss = harm
        decision = DECISION if harm is not None and step == 1010 else {}
        rows.append({"loss": loss, "learning_rate": RATE(step), "step": step, **decision})
        if step % 50 == 0:
            rows.append({"eval_loss": loss + 0.1, "step": step})
    return rows


def checkpoint(folder, rows, **more):
    path = folder / "trainer_state.json"
    path.write_text(json.dumps({"log_history": rows, "max_steps": 2000, **more}, indent=2))
    return path


def without_steps(rows, first, last):
    return [row for row in rows if not first <= row["step"] <= last]


def judgement(found):
    return found.verdict, found.pace, found.last_value, found.lost_best, found.overfitted


@pytest.mark.parametrize("harm", [13.0, 2.9, 0.0, math.nan])
@pytest.mark.parametrize("until", [1010, 1020, 1100, 1500])
def test_the_verdict_is_that_of_a_log_without_the_undone_rows(tmp_path, harm, until):
    found = report(read(checkpoint(tmp_path, history(until, harm))))
    expected = report(read(checkpoint(tmp_path, without_steps(history(until), 901, 1010))))
    assert judgement(found) == judgement(expected)
    assert (found.verdict, found.count, found.last_step) == ("falling", until // 10, until)
    assert found.forecast.loss == approx(expected.forecast.loss, abs=1e-3)


def test_what_happened_is_still_told(tmp_path):
    path = checkpoint(tmp_path, history(1010, 13.0))
    text = said("report", path, "-o", tmp_path / "report.svg")
    assert "Spikes At step 970" in text
    assert "The latest is 13.1. A rollback has undone the weights of the latest." in text
    assert "rollback at step 1,002" in (tmp_path / "report.svg").read_text()
    assert facts("report", checkpoint(tmp_path, history(1010, math.nan)))["nonfinite"] == 7


def test_a_checkpoint_shows_the_rollback_that_waits_for_its_row(tmp_path):
    waiting = [{name: repr(float(value)) for name, value in DECISION.items()}]
    callbacks = {"_PacelineState": {"paceline": {"decisions": waiting}}}
    rows = history(1000, 13.0)
    path = checkpoint(tmp_path, rows, global_step=1002, stateful_callbacks=callbacks)
    found = report(read(path))
    assert found.events == [(1002, "rollback", RATE(1002), "loss", 13, 900)]
    assert found.verdict == "falling" and found.last_value < 3


@pytest.mark.parametrize("state", [None, 3, {"paceline": []}, {"paceline": {"decisions": [1]}}])
def test_a_checkpoint_with_another_state_is_read_without_it(tmp_path, state):
    more = {"global_step": 500, "stateful_callbacks": {"_PacelineState": state}}
    assert report(read(checkpoint(tmp_path, history(500), **more))).events == []


def test_a_cooldown_starts_at_the_logs_last_step_though_that_was_undone(tmp_path):
    path = checkpoint(tmp_path, history(1010, 13.0))
    assert facts("forecast", path, "--cooldown", 100)["forecasts"][-1]["total"] == 1110
    assert forecast(read(path)).loss < 2.7


def test_a_rescued_run_is_not_ranked_by_its_undone_evaluation(tmp_path):
    for name, harm in ("rescued", math.nan), ("clean", None):
        (tmp_path / name).mkdir()
        checkpoint(tmp_path / name, history(1010, harm))
    rescued, clean = facts("compare", tmp_path / "rescued", tmp_path / "clean")["runs"]
    assert rescued["score"] == approx(clean["score"], rel=0.02)


def stop_row(*, by_the_guard=True):
    row = {name.replace("rollback", "stop"): value for name, value in DECISION.items()}
    if not by_the_guard:
        del row["paceline/stop_loss"]
    return {**row, "step": 1002}


@pytest.mark.parametrize("harm", [None, math.nan], ids=["between rows", "logged"])
def test_a_run_that_the_guard_gave_up_on_has_diverged(tmp_path, harm):
    path = checkpoint(tmp_path, [*history(1000, harm), stop_row()])
    found = report(read(path))
    assert (found.verdict, found.guard, found.forecast) == ("diverged", None, None)
    text = said("report", path)
    assert "could not rescue it, and stopped it at step 1,002" in text
    assert "The weights went back to update 900" in text
    assert "The guard stopped it at step 1,002" in cli("forecast", path, status=2).stderr


def test_an_ordered_stop_that_restored_the_weights_is_no_divergence(tmp_path):
    rows = [*history(1000, math.nan), stop_row(by_the_guard=False)]
    assert report(read(checkpoint(tmp_path, rows))).verdict == "falling"


def test_a_run_that_went_on_after_the_guard_gave_up_is_judged_as_it_is_now(tmp_path):
    later = [row for row in history(1500) if row["step"] > 1002]
    rows = [*history(1000, math.nan), stop_row(), *later]
    assert report(read(checkpoint(tmp_path, rows))).verdict == "falling"


def test_in_keras_output_the_undone_epochs_are_left_out(tmp_path):
    lines = []
    for epoch in range(1, 17):
        loss = 4.6 if epoch == 15 else 1 + 2 / epoch
        lines.append(f"Epoch {epoch}/30")
        if epoch == 16:
            lines.append("step 795: rollback (loss = 2.16), back to the weights after 704 updates")
        lines.append(f"50/50 - 0s - 4ms/step - loss: {loss:.4f} - val_loss: {loss + 0.1:.4f}")
    (tmp_path / "train.log").write_text("\n".join(lines) + "\n")
    text = said("report", tmp_path / "train.log")
    assert "Still falling" in text and "far worse" not in text
    assert "At step 795: rollback to update 704" in text
    assert report(read(tmp_path / "train.log"))._judged_curve.values.max() < 4


def test_a_blow_up_after_the_rollback_counts(tmp_path):
    later = [{"loss": math.nan, "step": step} for step in range(1020, 1100, 10)]
    found = report(read(checkpoint(tmp_path, history(1010, 13.0) + later)))
    assert (found.verdict, found.last_sound_step) == ("diverged", 900)


def test_too_few_values_may_be_left(tmp_path):
    def rolled_back_to(back_to):
        rows = history(30)
        rows[-1] |= DECISION | {"paceline/rollback_step": 25, "paceline/rollback_back_to": back_to}
        return checkpoint(tmp_path, rows)

    assert "too few values" in said("report", rolled_back_to(16))
    assert "has undone every value of 'loss'" in cli("report", rolled_back_to(0), status=2).stderr


@pytest.mark.parametrize(
    "evidence", [{"grad_norm": math.nan}, {"paceline/skipped": 4}], ids=["grad_norm", "skipped"]
)
def test_means_that_nan_losses_have_lowered_are_no_best(tmp_path, evidence):
    rows = [row for row in history(600) if "loss" in row]
    expected = report(read(checkpoint(tmp_path, without_steps(rows, 300, 330))))
    for count, row in enumerate(rows[29:33], 1):
        row |= {
            "loss": 0.6 * row["loss"],
            **{name: count * each for name, each in evidence.items()},
        }
    assert judgement(report(read(checkpoint(tmp_path, rows)))) == judgement(expected)


def test_one_dropped_update_in_each_long_row_costs_no_row(tmp_path):
    rows = [row for row in history(2000) if "loss" in row and row["step"] % 100 == 0]
    expected = report(read(checkpoint(tmp_path, rows)))
    for count, row in enumerate(rows[1:-1], 1):
        row |= {"paceline/skipped": count, "grad_norm": math.nan}
    assert judgement(report(read(checkpoint(tmp_path, rows)))) == judgement(expected)


def test_one_low_value_with_no_sign_of_its_cause_is_no_best(tmp_path):
    """transformers logs 0 for a wholly masked batch, whose gradient is finite."""
    losses = np.linspace(3, 2, 24) + noise(24)
    losses[10] = 0
    rows = [{"loss": loss, "step": step} for step, loss in enumerate(losses.tolist(), 1)]
    assert report(read(checkpoint(tmp_path, rows))).lost_best is None
