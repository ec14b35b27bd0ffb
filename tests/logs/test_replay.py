"""Replays of whole plans, of rising metrics, and of runs that died or decayed."""

import json

import numpy as np
import pytest
from logs.commands import cli, facts, falling, flattening, said, write_run

import paceline as pace


def events(*arguments):
    return [(each["step"], each["kind"]) for each in facts("replay", *arguments)["events"]]


def test_a_plan_does_on_a_log_what_it_does_live(tmp_path):
    rule = "Rule(Trend(100), Cut(0.1, floor=1e-3, stop_at_floor=True))"
    text = f"Controller(warmup(0.1, 0.05 * total), {rule})"
    plan, losses = pace.parse_plan(text, total=2999), flattening()
    for loss in losses:
        if not plan.stopped:
            plan.advance(loss)
    live = [(event.step - 1, event.kind) for event in plan.events]
    assert [kind for _, kind in live] == ["cut", "cut", "stop"]
    log = write_run(tmp_path / "log", loss=losses)
    assert events(log, "--plan", text) == live
    assert "0.1 -> 0.01" in said("replay", log, "--plan", text)
    assert "events" not in facts("replay", log)


def test_an_action_counts_logged_steps_and_total_is_the_last(tmp_path):
    log = write_run(tmp_path / "log", every=10, loss=[1] * 20 + [np.nan] + [1] * 80)
    plan = "Controller(1, Rule(NonFinite(), Anneal(0.25 * total)))"
    assert events(log, "--plan", plan) == [(200, "nonfinite"), (200, "anneal"), (450, "stop")]
    assert events(log, "--plan", plan, "--total", 2000)[-1] == (700, "stop")


def test_a_rollback_is_listed_and_draws_no_warning(tmp_path):
    losses = falling()
    losses[1000:1004] += 5
    log = write_run(tmp_path / "log", loss=losses)
    result = cli("replay", log, "--plan", "Controller(1, Rule(Spike(), Rollback()))", "--json")
    [event] = json.loads(result.stdout)["events"]
    assert (event["step"], event["kind"], result.stderr) == (1002, "rollback", "")


def test_a_rule_watches_a_validation_metric_at_its_own_steps(tmp_path):
    held_out = [""] * 100
    held_out[9::10] = [5, 4, 3, 3, 3, 3, 2, 1, 0.5, 0.2]
    log = write_run(tmp_path / "log", loss=falling(100), val_loss=held_out)
    plan = "Controller(1, Rule(Patience(3), Cut(0.5), metric='val_loss'))"
    assert events(log, "--plan", plan) == [(59, "cut")]
    refusal = cli("replay", log, "--plan", plan.replace("val_loss", "bleu_"), status=2).stderr
    assert "a rule watches 'bleu_'" in refusal and "val_loss" in refusal


def test_validation_by_epoch_is_placed_among_the_steps(tmp_path):
    records = []
    for epoch, held_out in enumerate([3, 2, 2, 2, 1], 1):
        records += [{"step": 20 * (epoch - 1) + i, "loss": 9 - epoch} for i in range(1, 21)]
        records.append({"epoch": epoch, "val_loss": held_out})
    (log := tmp_path / "log").write_text(
        json.dumps(
            {
                "train": [r for r in records if "loss" in r],
                "val": [r for r in records if "epoch" in r],
            }
        )
    )
    plan = "Controller(1, Rule(Patience(2), Stop(), metric='val_loss'))"
    assert events(log, "--plan", plan, "--epoch", 21) == [(84, "stop")]
    assert events(log, "--plan", plan) == [(80, "stop")]
    assert "spread evenly" in cli("replay", log, "--plan", plan).stderr


def test_keras_own_cut_is_replayed(data):
    plan = "Controller(lr, Rule(Patience(4, atol=1e-4), Cut(0.1), metric='val_loss'))"
    assert events(data / "keras-plateau-unet-polyp.csv", "--plan", plan) == [(16, "cut")]


def test_rising_is_progress_by_name_or_by_mode(tmp_path):
    losses = flattening()
    log = write_run(tmp_path / "log", loss=losses, eval_top1=-losses, score=-losses)
    expected = facts("replay", log)["windows"]
    assert facts("replay", log, "--metric", "eval_top1")["windows"] == expected
    assert facts("replay", log, "--metric", "score", "--mode", "max")["windows"] == expected
    assert facts("replay", log, "--metric", "eval_top1", "--mode", "min")["windows"] != expected
    plan = "Controller(1, Rule(Trend(50)))"
    assert "mode='max'" in cli("replay", log, "--metric", "eval_top1", "--plan", plan).stderr


def test_a_real_accuracy_that_rises_to_the_end_gets_no_window(data):
    found = facts("replay", data / "timm-resnet50-summary.csv", "--metric", "eval_top1")
    assert (found["mode"], found["suggested_window"]) == ("max", None)


@pytest.mark.parametrize("ending", [[np.nan] * 300, [np.nan], np.geomspace(20, 2.8e7, 100)])
def test_a_dead_run_is_said_to_have_died_and_gets_no_window(tmp_path, ending):
    log = write_run(tmp_path / "log", loss=np.concatenate([flattening(), ending]))
    found, text = facts("replay", log), said("replay", log)
    assert found["suggested_window"] is None and 2950 <= found["diverged_at"] <= 3000
    assert f"died: it diverged at step {found['diverged_at']:,}" in text
    assert "never flattened" not in text and "Suggested" not in text


def test_a_plateau_is_put_down_to_the_schedule_only_if_the_rate_has_decayed(tmp_path):
    for low, is_explained in (0.1, False), (0.002, True):
        rates = pace.linear(0.1, low, 900)(np.arange(3000))
        log = write_run(tmp_path / "log", loss=flattening(), lr=rates)
        assert facts("replay", log)["schedule_explains_plateau"] == is_explained
        assert ("the schedule explains that plateau" in said("replay", log)) == is_explained


def test_the_cosine_explains_gpt2s_plateau(data):
    assert "plateau: the rate had already decayed to 2.5%" in said(
        "replay", data / "llmc-gpt2-124m.log"
    )


def test_a_plan_on_fractional_epochs_says_that_it_rounds_them(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("epoch,loss\n" + "".join(f"{t / 10},{3 - t / 10}\n" for t in range(20)))
    assert "rounded down" in cli("replay", log, "--plan", "linear(1, 0, 2)").stderr


def test_a_validation_loss_that_climbs_is_not_the_death_of_the_run(tmp_path):
    climbing = np.concatenate([flattening(), np.geomspace(20, 200, 100)])
    text = said("replay", write_run(tmp_path / "log", val_loss=climbing), "--metric", "val_loss")
    assert "'val_loss' diverged at step" in text and "died" not in text
