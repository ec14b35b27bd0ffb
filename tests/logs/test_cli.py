import json
import os
import subprocess
import sys
from pathlib import Path

import matplotlib.figure
import matplotlib.image
import numpy as np
import pytest
from logs.commands import cli, facts, write
from pytest import approx
from support import posix_only

import paceline as pace


@pytest.mark.parametrize("command", [[], ["report"], ["show"], ["replay"], ["check"]])
def test_help_has_examples(command):
    assert "Example" in cli(*command, "--help").stdout


def test_version():
    assert cli("--version").stdout == f"paceline {pace.__version__}\n"


def test_show_draws_in_the_terminal():
    lines = cli("show", "linear(0.3, 0.1, 100)", "--steps", "1e3").stdout.splitlines()
    assert (lines[2].split("┤")[0].strip(), lines[-1].split()[-1]) == ("0.3", "999")
    assert "\x1b" not in "".join(lines)
    assert "0.1" in cli("show", "0.1", "--steps", 1).stdout


def test_show_writes_files_and_check_reads_its_csv(tmp_path):
    for ending in "csv", "png", "SVG":
        cli("show", "sgdr(0.1, 0, 5)", "--steps", 20, "-o", tmp_path / f"out.{ending}")
    steps, rates = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1).T
    assert (steps.tolist(), rates.tolist()) == (
        list(range(20)),
        pace.sgdr(0.1, 0, 5)(steps).tolist(),
    )
    assert matplotlib.image.imread(tmp_path / "out.png").std() > 0
    assert "<svg" in (tmp_path / "out.SVG").read_text()
    assert "offset 0" in cli("check", tmp_path / "out.csv", "sgdr(0.1, 0, 5)").stdout


def test_show_draws_several_schedules_with_total_as_its_steps(tmp_path):
    texts = "linear(1, 0, total)", "Controller(multistep(lr, [epoch]), Rule(Plateau(), Stop()))"
    arguments = "show", *texts, "--steps", 4, "--lr", 2, "--epoch", 3
    first, second, *drawn = cli(*arguments).stdout.splitlines()
    assert (first, second) == (f"* {texts[0]}", f"o {texts[1]}")
    assert {"*", "o"} <= set("".join(drawn))
    cli(*arguments, "-o", tmp_path / "out.csv")
    rows = "step,lr_1,lr_2 0,1.0,2.0 1,0.75,2.0 2,0.5,2.0 3,0.25,0.2"
    assert (tmp_path / "out.csv").read_text().split() == rows.split()


def test_check_takes_a_plan_and_fills_its_names_from_the_log(tmp_path):
    log = write(tmp_path / "log", "step,lr", range(5), [0.8, 0.6, 0.4, 0.2, 0])
    plan = "Controller(linear(lr, 0, total), Rule(NonFinite(), Stop()))"
    assert facts("check", log, plan)["match"]
    cli("check", log, plan, "--total", 8, status=1)
    cli("check", log, plan, "--lr", 2, status=1)
    cli("check", log, "linear(lr, 0, 2 * epoch)", "--epoch", 2)


def test_plot_draws_several_schedules_and_keeps_every_peak():
    axes = matplotlib.figure.Figure().add_subplot()
    pace.plot({"a $x": pace.sgdr(1, 0, 997, growth=1), "b": "0.5"}, 100_000, ax=axes)
    first, second = (line.get_ydata() for line in axes.lines)
    assert (list(first).count(1), set(second)) == (101, {0.5})
    assert pace.plot(0.1, 10**12).lines[0].get_xdata()[-1] == 10**12 - 1


def test_replay_of_gpt2_gives_dlibs_steps_and_the_known_gains(data, tmp_path):
    log = data / "llmc-gpt2-124m.log"
    result = json.loads(cli("replay", log, "--window", 500, 1000, 4000, "--json").stdout)
    assert (result["metric"], result["count"]) == ("trl", 19_560)
    assert [(each["window"], each["plateaus"][:1]) for each in result["windows"]] == [
        (500, [9449]),
        (1000, [17_681]),
        (4000, []),
    ]
    assert min(np.diff(result["windows"][0]["plateaus"])) >= 500
    assert result["left_to_gain"] == [approx(0.14, abs=0.005), approx(0.006, abs=0.0005), None]
    text = cli("replay", log, "-o", tmp_path / "replay.png").stdout
    assert "'trl'" in text and "Suggested window: 1000" in text and "not how training" in text
    assert matplotlib.image.imread(tmp_path / "replay.png").std() > 0


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("dqn-car-loss-headerless.csv", "value"),
        ("lightning-cement-metrics.csv", "train_loss"),
        ("hf-linear-trainer-state.json", "loss"),
        ("keras-plateau-unet-polyp.csv", "loss"),
        ("mae-pretrain-log.jsonl", "train_loss"),
        ("events.out.tfevents.tf2-yolo", "loss/total_loss"),
    ],
)
def test_replay_finds_the_training_loss(data, name, metric):
    assert json.loads(cli("replay", data / name, "--json").stdout)["metric"] == metric


def test_replay_takes_a_loss_in_parts_or_one_part(data):
    log = data / "ultralytics-yolov8-results.csv"
    assert "'train/box_loss + train/cls_loss + train/dfl_loss'" in cli("replay", log).stdout
    assert "'train/box_loss'" in cli("replay", log, "--metric", "TRAIN/box_loss").stdout


def test_a_refusal_points_to_a_pattern_that_both_commands_take(tmp_path):
    log = Path(__file__).with_name("console") / "darknet.log"
    assert "--pattern" in cli("replay", log, status=2).stderr
    pattern = r"^(?P<step>\d+): (?P<loss>\S+), \S+ avg, (?P<rate>\S+) rate"
    result = json.loads(cli("replay", log, "--pattern", pattern, "--json").stdout)
    assert (result["metric"], result["count"]) == ("loss", 6)
    assert "Match" in cli("check", log, "linear(7e-4, 0, 7)", "--pattern", pattern).stdout


def test_replay_takes_neither_a_counter_nor_a_summary_for_the_loss(tmp_path):
    for name in "nanogpt.log", "transformers-summary.log", "fairseq-steps.log":
        result = json.loads(
            cli("replay", Path(__file__).with_name("console") / name, "--json").stdout
        )
        assert (result["metric"], result["count"]) == ("loss", 6)
    log = write(tmp_path / "log", "step,iter", range(9), range(9))
    assert "no series is named like the loss" in cli("replay", log, status=2).stderr


def test_replay_says_when_a_run_never_flattened(tmp_path):
    log = write(tmp_path / "log", "step,loss", range(0, 3000, 10), np.linspace(5, 1, 300))
    assert "never flattened" in cli("replay", log).stdout


def test_replay_gives_logged_steps_and_is_not_upset_by_spikes(tmp_path):
    losses = [1e30, "nan", *np.linspace(5, 1, 100), *[1] * 100]
    log = write(tmp_path / "log", "step,loss", range(0, 2020, 10), losses)
    result = json.loads(cli("replay", "--window=20", log, "--json").stdout)
    assert result["windows"][0]["plateaus"][:2] == [1200, 1400]
    assert result["left_to_gain"] == [approx(0, abs=1e-12)]


@pytest.mark.parametrize(
    ("name", "schedule", "offset"),
    [
        (
            "llmc-gpt2-124m.log",
            "chain([(0, 6e-4 * (step + 1) / 700), (700, cosine(6e-4, 0, 18860))])",
            0,
        ),
        ("llmc-gpt2-124m.log", "cosine(6e-4, 0, 19560, warmup=700)", 1),
        (
            "llm-100m-wsd.csv",
            "wsd(3e-4, 24000, warmup=0, decay=4000, low=3e-5, shape='geometric')",
            0,
        ),
        ("hf-linear-trainer-state.json", "linear(5e-5, 0, 12078)", -1),
        ("events.out.tfevents.tf2-yolo", "1e-4 * step / 654", 0),
        ("keras-plateau-unet-polyp.csv", "multistep(1e-4, [17])", 0),
    ],
)
def test_check_matches_the_real_logs(data, name, schedule, offset):
    result = json.loads(cli("check", data / name, schedule, "--json").stdout)
    assert (result["match"], result["offset"]) == (True, offset)


def test_check_shows_where_the_real_mismatches_start(data):
    deepspeed = data / "hf-deepspeed-log-warmup-trainer-state.json"
    assert "differs at step 1" in cli("check", deepspeed, "cosine(2e-5, 0, 128)", status=1).stdout
    cli("check", data / "llmc-gpt2-124m.log", "cosine(6e-4, 0, 19500, warmup=700)", status=1)


@pytest.mark.parametrize(
    ("printed", "near", "far"),
    [
        (["0.000300"], 0.0003004, 0.000301),
        (["1.23e-03", "1.23e-06"], "1.234e-3 / 1000 ** step", "1.24e-3 / 1000 ** step"),
        (["1e-04"], 1.0000001e-4, 1.1e-4),
        (["0.1", "0.01"], "0.1 ** (step + 1)", "1.2 * 0.1 ** (step + 1)"),
    ],
)
def test_check_goes_by_the_printed_precision(tmp_path, printed, near, far):
    log = write(tmp_path / "log", "step,lr", range(len(printed)), printed)
    cli("check", log, near)
    cli("check", log, far, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "cosin(1)", "--steps", 5], "unknown name 'cosin'"),
        (["show", "1 / step", "--steps", 5], "at step 0 must be finite"),
        (["show", "1", "--steps", 0], "steps must be at least 1"),
        (["show", "1", "--steps", 5, "-o", "x.txt"], "one of .png, .svg, .csv"),
        (["show", "1", "--steps", 1e12, "-o", "x.csv"], "at most 10000000"),
        (["show", "1", "--steps", 5, "-o", "no/such/x.png"], "No such file"),
        (["replay", "missing"], "does not exist"),
        (["replay", "."], "no TensorBoard event files"),
        (["replay", "log", "--window", 2], "3<=x"),
        (["replay", "log", "--metric", "x"], r"It has: \x1b[2J[bold]"),
        (["replay", "log"], "at least 3 finite values"),
        (["check", "log", "0.1"], "no series is named like the learning rate"),
        (["show", "lr", "--steps", 5], "Give it one with --lr"),
        (["show", "epoch", "--steps", 5, "--epoch", "nan"], "--epoch must be"),
        (["show", "auto(total)", "--steps", 5], "no schedule until it has run"),
        (["show", *"1" * 11, "--steps", 5], "at most 10 schedules"),
        (["report", "log"], "at least 2 finite values"),
        (["report", "log", "--metric", "x"], "log: the log has no series 'x'"),
        (["report", "log", "--column", "x"], "no series 'x'"),
        (["replay", "log", "--pattern", "(?P<a>"], "not a regular expression"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "log", "step,\x1b[2J[bold] loss", [1], [2])
    assert message in cli(*arguments, status=2).stderr
    assert os.listdir() == ["log"]


def test_warnings_go_to_stderr_and_leave_the_json_whole(tmp_path):
    (tmp_path / "log").write_text("step,lr\n0,0.1\n1,0.1\n2")
    result = cli("check", tmp_path / "log", "0.1", "--json")
    assert result.stderr.startswith("Warning: line 4 is torn")
    assert json.loads(result.stdout)["count"] == 2


@posix_only
def test_a_long_file_shows_progress_in_a_terminal(tmp_path):
    log = write(tmp_path / "log", "step,lr", range(400_000), ["0.10000"] * 400_000)
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "paceline", "check", log, "0.1"]
    subprocess.run(command, stderr=terminal, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"Reading" in os.read(screen, 10_000)
    os.close(screen), os.close(terminal)


def test_without_process_groups_tune_says_what_to_use(monkeypatch):
    monkeypatch.delattr(os, "killpg", raising=False)
    result = cli("tune", "--total", 100, "--", "train", "{lr}", "{steps}", status=2)
    assert "Use paceline.tune from Python" in result.stderr


def test_a_mismatch_says_when_the_log_counts_epochs(tmp_path):
    (tmp_path / "log").write_text("epoch,lr\n0.25,0.1\n0.5,0.2\n")
    result = cli("check", tmp_path / "log", "constant(0.3)", status=1)
    assert "The log counts epochs" in result.stdout
