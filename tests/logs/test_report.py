from pathlib import Path

import numpy as np
import pytest
from logs.commands import cli, facts, falling, flattening, noise, said, write, write_run
from pytest import approx
from support import posix_only

import paceline as pace
from paceline.logs import read, report


@pytest.fixture
def run(tmp_path):
    return lambda **columns: write_run(tmp_path / "log", **columns)


def test_a_falling_run_has_its_pace(run):
    log = run(every=10, loss=np.linspace(5, 2, 3000) + noise(3000))
    found = facts("report", log)
    expected = {"metric": "loss", "count": 3000, "verdict": "falling", "nonfinite": 0, "spikes": []}
    expected |= dict.fromkeys(["diverged_at", "plateau_at", "best", "schedule"])
    assert {key: found[key] for key in expected} == expected
    assert found["pace"]["per_step"] == approx(-3 / 30_000, rel=0.03)
    assert "or 0.1 every 1,000 steps" in said("report", run(every=10, loss=np.linspace(5, 2, 3000)))


def test_a_report_and_live_rules_agree(run):
    losses = flattening()
    losses[400:410] += 3
    live = {}
    for detector in pace.Plateau, pace.Spike:
        plan = pace.Controller(0.1, pace.Rule(detector()))
        for loss in losses:
            plan.advance(loss)
        live[detector] = [10 * (event.step - 1) for event in plan.events]
    found = report(read(run(every=10, loss=losses)))
    assert (found.verdict, found.plateau_at) == ("flat", live[pace.Plateau][0])
    assert found.spikes == live[pace.Spike] == [4020]


def test_a_warm_restart_is_no_spike_where_the_rate_is_logged(run):
    steps = np.arange(3000)
    rates = pace.sgdr(0.1, 0, 1000, growth=1)(steps)
    losses = falling() + 4 * rates
    assert report(read(run(loss=losses))).spikes != []
    assert report(read(run(loss=losses, lr=rates))).spikes == []


def test_a_plateau_that_a_cut_ended_is_not_the_verdict(run):
    losses = np.concatenate([flattening(), np.linspace(2, 1, 1500) + noise(1500)])
    found = report(read(run(loss=losses)))
    assert (found.verdict, found.plateau_at, bool(found.plateaus)) == ("falling", None, True)


@pytest.mark.parametrize("losses", [[2.0] * 50, 2 + noise(300), np.linspace(1, 1.2, 12)])
def test_a_run_that_never_fell_is_not_called_falling(run, losses):
    assert report(read(run(loss=losses))).verdict == "flat"


def test_it_says_whether_the_schedule_explains_a_plateau(run):
    steady = run(loss=flattening(), lr=[0.1] * 3000)
    assert "The rate was still 100% of its peak" in said("report", steady)
    decayed = run(loss=flattening(), lr=pace.linear(0.1, 0.002, 1000)(np.arange(3000)))
    assert "The schedule explains this: the rate had already decayed to 2%" in said(
        "report", decayed
    )


@pytest.mark.parametrize(
    ("ending", "nonfinite"),
    [([np.nan] * 500, 500), ([np.inf], 1), ([50, 3e4, 2.8e7], 0), (7 + noise(1000), 0)],
)
def test_a_dead_run_is_dated_from_where_it_left(run, ending, nonfinite):
    log = run(loss=np.concatenate([falling(2000), ending]))
    found = facts("report", log)
    assert (found["verdict"], found["nonfinite"]) == ("diverged", nonfinite)
    assert 1950 <= found["diverged_at"] <= 2000
    assert f"Diverged at step {found['diverged_at']:,}" in said("report", log)


def test_a_run_with_no_finite_value_diverged_at_once(run, tmp_path):
    log = run(loss=[np.nan] * 9)
    assert facts("report", log, "-o", tmp_path / "out.png")["diverged_at"] == 0


def test_passing_trouble_is_no_divergence(run):
    losses = falling(6000)
    losses[1500:2000] += 2
    losses[[3000, 3500]] = np.nan
    found = report(read(run(loss=losses)))
    assert (found.verdict, found.diverged_at) == ("falling", None)
    assert (found.nonfinite, found.first_nonfinite) == (2, 3000)
    assert [(each.onset, each.recovered) for each in found.divergences] == [
        (approx(1500, abs=50), True)
    ]


def test_a_run_that_settles_above_its_old_level_has_diverged(run):
    losses = 3 + 8 * np.exp(-np.arange(8000) / 100) + noise(8000)
    losses[2000:] += 0.2
    losses[2000:2500] += 1
    assert report(read(run(loss=losses))).diverged_at == approx(2000, abs=50)


@pytest.mark.parametrize(
    ("name", "values", "step", "overfitted"),
    [
        ("val_loss", 1 + (np.arange(40) - 15) ** 2 / 500, 15, True),
        ("val_acc", 0.9 - (np.arange(40) - 15) ** 2 / 5000, 15, True),
        ("val_loss", [*np.linspace(2, 1, 39), 1.5], 38, False),
        ("val_loss", 1 + noise(40, 0.05), noise(40).argmin(), False),
    ],
)
def test_the_best_validation_step_and_overfitting(run, name, values, step, overfitted):
    log = run(every=100, loss=np.linspace(3, 1, 40), **{name: values})
    found = report(read(log))
    assert (found.best[:3], found.overfitted) == ((name, 100 * step, values[step]), overfitted)
    assert ("has overfitted" in said("report", log)) == overfitted


def test_it_is_not_overfitting_if_the_training_loss_got_worse_too(run):
    both = 1 + (np.arange(20) - 10) ** 2 / 500
    assert not report(read(run(loss=both, val_loss=both))).overfitted


def test_a_rising_metric_is_known_by_its_name_or_by_its_mode(run):
    log = run(loss=falling(), accuracy=10 - falling(), gain=10 - falling())
    assert "Still rising" in said("report", log, "--metric", "accuracy")
    assert facts("report", log, "--metric", "gain")["verdict"] == "diverged"
    assert facts("report", log, "--metric", "gain", "--mode", "max")["verdict"] == "falling"


def test_trouble_in_another_series_costs_only_a_warning(tmp_path):
    log = write(
        tmp_path / "log", "step,loss,lr", range(9), range(9, 0, -1), [0.1] * 4 + ["x"] + [0.1] * 4
    )
    result = cli("report", log)
    assert "Still falling" in result.stdout and "'lr' is left out" in result.stderr


@posix_only
def test_several_logs_share_one_table(tmp_path):
    calm = write_run(tmp_path / "calm", loss=falling())
    dead = write_run(tmp_path / "dead\x1b[2J", loss=[*falling(100), np.nan])
    rows = cli("report", calm, dead).stdout.splitlines()[2:]
    assert [row.split()[:2] for row in rows] == [["calm", "falling"], [r"dead\x1b[2J", "diverged"]]
    assert [each["log"] for each in facts("report", calm, dead)] == [str(calm), str(dead)]


def test_report_takes_a_pattern():
    log = Path(__file__).with_name("console") / "darknet.log"
    pattern = r"^(?P<step>\d+): (?P<loss>\S+), \S+ avg, (?P<rate>\S+) rate"
    assert facts("report", log, "--pattern", pattern)["schedule"] == "linear(0.0007, 0, 7)"


@pytest.mark.parametrize(
    ("name", "onset", "spikes"),
    [
        ("llmc-gpt2-124m.log", None, []),
        ("spikes/pythia-410m-seed5-calm.tsv", None, []),
        ("spikes/pythia-160m-seed4-spike.tsv", None, [approx(1318, abs=9)]),
        ("spikes/algoperf-wmt-spikes.csv", None, [27_000, 43_100]),
        ("spikes/algoperf-deepspeech-collapses.csv", None, []),
        ("spikes/llama-124m-diverges.json", approx(600, abs=100), []),
        ("spikes/pythia-14m-seed8-drift.tsv", approx(51_500, abs=500), []),
    ],
)
def test_the_real_runs_verdicts(data, name, onset, spikes):
    found = facts("report", data / name)
    assert found["verdict"] == ("falling" if onset is None else "diverged")
    assert (found["diverged_at"], found["spikes"]) == (onset, spikes)


def test_the_zeros_that_transformers_logs_for_nan_are_a_divergence(run):
    losses = np.r_[np.linspace(3, 2, 90), np.zeros(10)]
    with pytest.warns(UserWarning, match="taken as NaN"):
        found = report(read(run(loss=losses, grad_norm=np.where(losses, 1.0, np.nan))))
    assert (found.diverged_at, found.nonfinite, found.spikes) == (90, 10, [])
    assert report(read(run(loss=losses, grad_norm=np.ones(100)))).verdict == "dead"


def test_the_latest_validation_value_may_be_nan(run):
    log = run(loss=[2, 1.5, 1.2, 1], val_loss=[2.1, 1.6, np.nan, np.nan])
    assert "is 1.6, at step 1. The latest is nan." in said("report", log)


def test_one_validation_loss_of_several_does_not_show_overfitting(run):
    down, up = np.linspace(3, 1, 50), np.linspace(1, 2, 50)
    columns = {"loss": down, "cls_loss": down, "val_box_loss": up}
    assert report(read(run(**columns, val_cls_loss=up))).overfitted
    log = read(run(**columns, val_cls_loss=down))
    assert not report(log).overfitted
    assert report(log, metric="cls_loss").best.metric == "val_cls_loss"


def test_a_run_that_is_still_recovering_is_not_said_to_be_back(run):
    losses = np.r_[np.linspace(3, 2, 2000), np.full(200, 6), np.linspace(2.6, 2.2, 1800)]
    assert "not yet back at 2.0" in said("report", run(loss=losses + noise(4000)))


def test_choices_that_are_easily_missed_are_pointed_out(run):
    log = read(run(loss=falling(), lr_head=np.ones(3000), lr_body=np.full(3000, 2)))
    with pytest.warns(UserWarning, match="Several series look like .*lr_head.*lr_body"):
        report(log)
    with pytest.warns(UserWarning, match="Higher is taken to be better for the training loss"):
        report(log, mode="max", rate="lr_head")


@pytest.mark.filterwarnings("error")
def test_a_loss_that_is_logged_now_and_then_is_not_unfinished(log):
    rows = (f"{i},{'' if i % 10 else 100 - i},0.1\n" for i in range(59))
    assert report(log("step,loss,lr\n" + "".join(rows))).last_step == 50


def test_a_rare_series_with_no_steps_is_spread_over_the_run(log):
    """The training loss has stopped falling by the time of the best evaluation."""
    tests = {10 * i + 9: 2 + abs(i - 5) for i in range(10)}
    rows = (f"{max(50 - i, 1)},{tests.get(i, '')}\n" for i in range(100))
    assert not report(log("loss,val_loss\n" + "".join(rows))).overfitted


def test_a_step_that_is_logged_twice_is_pointed_out_with_its_log(tmp_path):
    (tmp_path / "a").write_text("epoch,loss\n0,2\n1,1.8\n2,1.6\n2,1.5\n3,1.4\n")
    (tmp_path / "b").write_text("epoch,loss\n0,2\n0,1.8\n1,1.6\n1,1.5\n")
    (warning,) = cli("report", tmp_path / "a", tmp_path / "b").stderr.splitlines()
    assert warning.startswith("Warning: a: 'loss' is logged twice at 2,")
