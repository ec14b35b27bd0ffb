"""`paceline compare`, on sweeps whose best peak is known, and a run's folder as a log."""

import json
import math

import numpy as np
import pytest
from logs.commands import cli, facts, falling, noise, said, write, write_run

import paceline as pace
from paceline.logs import read

TOTAL = 4000
STEPS = np.arange(0, TOTAL + 1, 10)


def end_of(peak):
    """A parabola in the log of the peak, whose bottom is at 0.002."""
    return 2 + 0.1 * math.log(peak / 0.002) ** 2


def write_sweep_run(path, peak, *, until=TOTAL, offset=0, names=("loss", "val_loss", "lr")):
    """The training loss favours the highest peak, unlike the validation loss."""
    fall = 20 / np.sqrt(STEPS + 10) - 20 / math.sqrt(TOTAL + 10)
    columns = {
        "loss": 2 - 10 * peak + fall,
        "val_loss": end_of(peak) + offset + fall,
        "val_acc": 1 - (end_of(peak) + fall) / 10,
        "lr": pace.cosine(peak, 0, TOTAL, warmup=25)(STEPS),
    }
    kept = until >= STEPS
    path.parent.mkdir(parents=True, exist_ok=True)
    values = [columns[name][kept] for name in names]
    return write(path, ",".join(["step", *names]), STEPS[kept], *values)


def sweep(folder, peaks, **options):
    return [write_sweep_run(folder / f"{peak:g}.csv", peak, **options) for peak in peaks]


def column(result, key):
    return [run[key] for run in result["runs"]]


def test_it_ranks_by_the_validation_loss_and_names_the_bottom_between_the_peaks(tmp_path):
    logs = sweep(tmp_path, [1e-4, 1e-3, 3e-3, 1e-2])
    result = facts("compare", *logs)
    assert (result["metric"], result["rate"], result["advice"]) == ("val_loss", 0.002, "use")
    assert column(result, "peak") == [3e-3, 1e-3, 1e-2, 1e-4]  # Each was between two logged steps.
    assert column(result, "score") == pytest.approx(list(map(end_of, column(result, "peak"))))
    assert column(result, "log")[0] == str(logs[2])
    assert not any(column(result, "too_close"))
    assert "Use a peak of 0.002. The best that was run, 0.003," in said("compare", *logs)


@pytest.mark.parametrize("options", [[], ["--metric", "VAL_ACC"]])
def test_a_metric_may_be_one_that_should_rise(options, tmp_path):
    names = ["loss", "val_acc", "lr", *["val_loss"] * bool(options)]
    result = facts("compare", *sweep(tmp_path, [1e-3, 3e-3, 1e-2], names=names), *options)
    assert (result["metric"], result["mode"], result["rate"]) == ("val_acc", "max", 0.002)
    assert column(result, "peak") == [3e-3, 1e-3, 1e-2]


def test_the_training_loss_decides_if_one_run_has_no_validation(tmp_path):
    logs = [*sweep(tmp_path, [1e-3, 3e-3]), *sweep(tmp_path, [1e-2], names=["loss", "lr"])]
    result = facts("compare", *logs)
    assert (result["metric"], column(result, "peak")) == ("loss", [1e-2, 3e-3, 1e-3])


def test_trainers_may_each_have_their_own_name_for_the_validation_loss(tmp_path):
    logs = sweep(tmp_path, [1e-3, 3e-3, 1e-2])
    logs[1].write_text(logs[1].read_text().replace("val_loss", "eval/loss"))
    assert facts("compare", *logs)["rate"] == 0.002


@pytest.mark.parametrize(
    ("peaks", "rate"), [([1e-4, 3e-4], 9e-4), ([1e-2, 1e-1], 2.5e-3), ([1e-4, 1.1e-4], 2.2e-4)]
)
def test_a_best_peak_at_the_edge_gives_the_next_to_try(peaks, rate, tmp_path):
    result = facts("compare", *sweep(tmp_path, peaks))
    assert (result["advice"], result["rate"]) == ("try", rate)


def test_a_run_that_diverged_comes_last_and_closes_its_side(tmp_path):
    rates = pace.cosine(0.01, 0, TOTAL)(STEPS[:50])
    ruined = write_run(tmp_path / "nan.csv", 10, loss=[*falling(40), *[math.nan] * 10], lr=rates)
    logs = [ruined, *sweep(tmp_path, [3e-4, 1e-3])]
    result = facts("compare", *logs)
    assert (result["metric"], result["rate"], result["advice"]) == ("val_loss", 1e-3, "use")
    assert column(result, "state") == ["finished", "finished", "diverged"]
    assert "nan.csv: it diverged at step 400" in said("compare", *logs)


def test_runs_within_their_noise_are_too_close_to_call(tmp_path):
    curve = 2 + 4 / np.sqrt(1 + np.arange(200))
    logs = [
        write_run(tmp_path / f"{seed}.csv", val_loss=curve + offset + noise(200, 0.02, seed))
        for seed, offset in enumerate([0, 0.005, 0.3])
    ]
    assert column(facts("compare", *logs), "too_close") == [True, True, False]
    text = said("compare", *logs)
    assert "too close to call" in text and "without the runs' peaks" in text


def test_repeats_at_one_peak_show_how_far_a_seed_moves_the_score(tmp_path):
    logs = sweep(tmp_path, [1e-3, 3e-3, 3e-2])
    assert not any(column(facts("compare", *logs), "too_close"))
    logs.append(write_sweep_run(tmp_path / "again.csv", 3e-3, offset=0.05))
    assert column(facts("compare", *logs), "too_close") == [True, True, True, False]


def test_a_peak_that_is_not_logged_is_read_from_the_name(tmp_path):
    paths = {1e-3: "lr1e-3/log.csv", 3e-3: "b_LR=0.003.csv", 1e-2: "learning_rate_0.01.csv"}
    names = ["loss", "val_loss"]
    folder = tmp_path / "lr0.5"
    logs = [write_sweep_run(folder / path, peak, names=names) for peak, path in paths.items()]
    assert facts("compare", *logs)["rate"] == 0.002


def test_a_run_that_has_only_begun_or_cannot_be_read_takes_no_part_in_the_advice(tmp_path):
    (tmp_path / "empty\x1b[2J.log").touch()
    young = write_sweep_run(tmp_path / "young.csv", 2.5e-3, until=60)
    warming_up = write_sweep_run(tmp_path / "warming.csv", 0.1, until=20)
    logs = [young, warming_up, *tmp_path.glob("*.log"), *sweep(tmp_path, [1e-3, 3e-3, 1e-2])]
    result = facts("compare", *logs)
    assert column(result, "state")[3:] == ["so far", "so far", "unranked"]
    assert column(result, "peak")[3:] == [2.5e-3, None, None]
    assert (result["rate"], column(result, "is_evidence")[3:]) == (0.002, [False] * 3)
    text = said("compare", *logs)
    assert "the file is empty" in text and "may yet change the advice" in text
    assert "\x1b" not in text


def test_it_names_no_rate_to_try_while_a_run_beyond_the_edge_is_behind(tmp_path):
    logs = [*sweep(tmp_path, [1e-4, 3e-4]), *sweep(tmp_path, [1e-3], until=60)]
    assert facts("compare", *logs)["rate"] is None
    assert "too early to name a rate" in said("compare", *logs)


def test_it_says_when_finished_runs_differ_in_length(tmp_path):
    logs = sweep(tmp_path, [1e-3, 3e-3])
    assert "differ in length" not in said("compare", *logs)
    logs += sweep(tmp_path, [1e-2], until=2000)
    assert "differ in length" in said("compare", *logs, "--total", 2000)


def test_a_run_before_its_first_validation_leaves_the_rest_ranked_by_theirs(tmp_path):
    logs = []
    for name, last in ("a", 300), ("b", 200), ("young", 50):
        lines = [f"step {step}: loss {9 / step:.4f}" for step in range(10, last + 1, 10)]
        lines += [f"step {step}: val_loss {7 / step}" for step in range(100, last + 1, 100)]
        logs.append(tmp_path / f"{name}.log")
        logs[-1].write_text("\n".join(sorted(lines, key=lambda line: int(line[5:].split(":")[0]))))
    result = facts("compare", *logs)
    assert (result["metric"], column(result, "state")[-1]) == ("val_loss", "unranked")


def test_runs_that_stopped_early_are_ranked_as_they_ended(tmp_path):
    logs = []
    for peak, best_epoch in (1e-3, 9), (3e-3, 6), (1e-2, 3):
        epochs = np.arange(1, best_epoch + 4)
        losses = end_of(peak) + 0.01 * np.abs(epochs - best_epoch)
        logs.append(write(tmp_path / f"lr{peak}.csv", "epoch,val_loss", epochs, losses))
    assert (
        facts("compare", *logs)["rate"] == facts("compare", *logs, "--total", 30)["rate"] == 0.002
    )


def test_a_run_whose_epochs_count_from_zero_has_finished_at_its_last(tmp_path):
    logs = [
        write(tmp_path / f"{end}.csv", "epoch,val_loss", range(end), 1 / np.arange(1, end + 1))
        for end in (10, 9)
    ]
    assert column(facts("compare", *logs, "--total", 10), "state") == ["finished", "so far"]
    assert column(facts("compare", *logs), "state") == ["so far", "so far"]
    assert "from --total" in said("compare", *logs)


@pytest.mark.parametrize("schedule", ["cos10", "wsd-linear0.2"])
def test_a_real_sweep_that_is_still_running_points_to_about_the_same_rate(schedule, data, tmp_path):
    """Under WSD, only the finished runs show the cooldown that is to come."""
    logs = sorted((data / "forecast").glob(f"slim12x12g-*.{schedule}_50000.val.csv"))
    finished = facts("compare", *logs)
    for log in logs:
        lines = log.read_text().splitlines(keepends=True)
        is_running = "lr0.001." in log.name or "lr0.002." in log.name
        (tmp_path / log.name).write_text(
            "".join(lines[: len(lines) * 6 // 10] if is_running else lines)
        )
    running = facts("compare", *tmp_path.iterdir(), "--total", 50_000, "-o", tmp_path / "s.png")
    ends = dict(zip(column(finished, "peak"), column(finished, "score"), strict=True))
    forecasts = [run for run in running["runs"] if run["state"] == "forecast"]
    assert len(forecasts) == 2
    assert all(abs(run["score"] - ends[run["peak"]]) < run["margin"] for run in forecasts)
    assert 1 / 1.5 < running["rate"] / finished["rate"] < 1.5


def test_an_unfinished_run_is_ranked_by_its_forecast_and_not_by_its_last_value(tmp_path):
    def constant_run(name, rate, floor, count):
        steps = 100 * np.arange(1, count + 1)
        losses = floor + 30 / np.sqrt(steps)
        return write(tmp_path / name, "step,loss,lr", steps, losses, [rate] * count)

    logs = [constant_run("done.csv", 1e-3, 2.55, 200), constant_run("half.csv", 3e-3, 2.5, 100)]
    assert column(facts("compare", *logs), "peak") == [1e-3, 3e-3]
    result = facts("compare", *logs, "--total", 20_000)
    assert column(result, "state") == ["forecast", "finished"]
    assert result["runs"][0]["score"] == pytest.approx(2.5 + 30 / math.sqrt(20_000), abs=0.01)
    assert "A cooldown favours" in said("compare", *logs, "--total", 40_000)


def test_the_picture_has_the_curves_and_the_scores(tmp_path):
    cli("compare", *sweep(tmp_path, [1e-3, 3e-3, 1e-2]), "-o", tmp_path / "sweep.svg")
    picture = (tmp_path / "sweep.svg").read_text()
    assert all(text in picture for text in ["0.003.csv", "peak learning rate", "use 0.002"])


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (None, [], "at least two runs"),
        ("epoch,loss\n1,3\n2,2\n", [], "do not count the same thing"),
        ("step,reward\n1,3\n2,4\n", [], "share no metric"),
        ("step,loss\n1,3\n2,2\n", ["--metric", "bleu"], "no series 'bleu'"),
        ("step,loss\n1,3\n2,2\n", ["--total", "0"], "total must"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(other, options, message, tmp_path):
    logs = sweep(tmp_path, [1e-3])
    if other is not None:
        logs.append(tmp_path / "other.csv")
        logs[1].write_text(other)
    assert message in cli("compare", *logs, *options, status=2).stderr


def test_a_folder_is_read_as_its_one_log_whatever_else_it_holds(tmp_path):
    for peak in 1e-3, 3e-3, 1e-2:
        folder = tmp_path / f"run-{peak}"
        write_sweep_run(folder / "lightning_logs" / "version_0" / "metrics.csv", peak)
        (folder / "config.json").write_text('{"lr": 0.1, "loss_scale": 8}')
        (folder / "all_results.json").write_text('{"eval_loss": 2.1, "train_loss": 2.0}')
        (folder / "vocab.txt").write_text("the\nloss\n1\n2\n")
        (folder / "model.pt").write_bytes(bytes(range(256)))
    assert facts("compare", *tmp_path.iterdir())["rate"] == 0.002
    assert facts("report", folder)["metric"] == "loss"


def test_of_a_trainers_checkpoints_the_latest_has_the_log(tmp_path):
    for last in 500, 1000:
        history = [{"step": step, "loss": 1 / step} for step in range(100, last + 1, 100)]
        (tmp_path / f"checkpoint-{last}").mkdir()
        state = json.dumps({"log_history": history})
        (tmp_path / f"checkpoint-{last}" / "trainer_state.json").write_text(state)
    assert read(tmp_path).series("loss")[0][-1] == 1000


def test_a_folder_with_no_log_or_with_several_says_so(tmp_path):
    with pytest.raises(ValueError, match="no TensorBoard event files, and no other log"):
        read(tmp_path)
    (tmp_path / "train.log").touch()
    with pytest.raises(ValueError, match="the file is empty"):
        read(tmp_path)
    sweep(tmp_path, [1e-3, 3e-3])
    with pytest.raises(ValueError, match=r"several logs\. Give one of them: 0.001.csv, 0.003.csv$"):
        read(tmp_path)


def test_run_chooses_among_the_logs_that_hold_several(tmp_path):
    restarted, other = sweep(tmp_path, [0.001, 0.004])
    second = write_sweep_run(tmp_path / "second" / "log.csv", 0.002, until=TOTAL - 10)
    restarted.write_text(restarted.read_text() + second.read_text())
    assert "Choose another with --run" in cli("compare", restarted, other).stderr
    assert column(facts("compare", restarted, other), "peak") == [0.001, 0.004]
    assert column(facts("compare", restarted, other, "--run", 2), "peak") == [0.002, 0.004]
