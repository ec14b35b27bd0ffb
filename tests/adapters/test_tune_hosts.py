"""`tune` through real schedulers, ranks and a cluster, and its picture."""

import math
from functools import partial

import pytest
import torch
from distributed import Client, LocalCluster
from matplotlib.figure import Figure
from ranks import agreed_by
from tuning_support import bowls, regression

import paceline as pace
from paceline.torch import Scheduler
from paceline.tuning import TrialResult
from paceline.tuning._trials import detector_of, trial_plan


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gives_losses", [True, False])
def test_a_trial_ends_exactly_though_its_losses_are_late_or_absent(gives_losses):
    plan = trial_plan(0.1, 150)
    scheduler = Scheduler(torch.optim.SGD([torch.zeros(1)]), plan, sync_every=32)
    while not scheduler.stopped:
        scheduler.step(torch.tensor(float(plan.step)) if gives_losses else None)
    assert plan.step == 150
    assert detector_of(plan).final_loss == (pytest.approx(134.5) if gives_losses else None)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, agreed_by("tune_ranks.py", folder)


def test_two_ranks_resume_from_a_journal_that_only_the_first_keeps(ranks):
    folder, (*_, is_resume_equal) = ranks
    assert is_resume_equal
    assert [path.name for path in folder.glob("journal-*")] == ["journal-0"]
    assert "(from the journal)" in (folder / "0.log").read_text()


def test_an_overflow_on_one_of_two_ranks_is_an_error(ranks):
    assert "return math.inf on every rank" in (ranks[0] / "overflow").read_text()


def test_two_ranks_run_the_same_trials_and_only_the_first_shows_a_bar(ranks):
    folder, (rate, trials, doubts, _) = ranks
    assert (0.005 < rate < 0.2, doubts) == (True, [])
    assert math.inf in [score for _, _, score in trials]
    assert ["Tuning" in (folder / f"{rank}.log").read_text() for rank in (0, 1)] == [True, False]


def test_a_dask_cluster_gives_the_same_answer(tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as nodes, Client(nodes) as client:
        tuning = pace.tune(regression, 2000, executor=client.get_executor(pure=False))
    assert str(tuning) == str(pace.tune(regression, 2000))


def test_the_picture_of_two_rates_has_curves_along_each():
    train = partial(bowls, {"muon": 0.02, "adamw": 3e-4}, {"muon": 1, "adamw": 1}, 4000)
    tuning = pace.tune(train, 4000, start={"muon": 0.02, "adamw": 3e-4}, progress=False)
    axes = tuning.plot(Figure().add_subplot())
    curves = [line for line in axes.lines if "steps" in line.get_label()]
    assert {line.get_label().split(":")[0] for line in curves} == {"muon", "adamw"}
    last_walk = sorted((trial.rates["adamw"], trial.score) for trial in tuning.trials[-2:])
    assert set(last_walk) < set(map(tuple, curves[-1].get_xydata()))
    choices = [line.get_xdata()[0] for line in axes.lines if "whole run" in line.get_label()]
    assert choices == list(tuning.rates.values())


def test_the_picture_has_a_curve_for_each_length_and_marks_the_choice_and_the_ruined():
    short = [(0.4, 50, 1.2), (0.1, 50, 1.5), (1.6, 50, 1e9), (6.4, 50, math.inf)]
    trials = [TrialResult(*each) for each in [*short, (0.2, 400, 0.5), (0.1, 400, 0.6)]]
    axes = pace.Tuning(0.15, trials, 1).plot(Figure().add_subplot())
    axes.figure.draw_without_rendering()
    short_curve, crosses, long_curve, choice = axes.lines
    assert short_curve.get_xydata()[:2].tolist() == [[0.1, 1.5], [0.4, 1.2]]
    assert crosses.get_xydata().tolist() == [[1.6, 1], [6.4, 1]]
    assert long_curve.get_xydata().tolist() == [[0.1, 0.6], [0.2, 0.5]]
    assert (list(choice.get_xdata()), axes.get_xscale()) == ([0.15, 0.15], "log")
    assert axes.get_ylim()[1] < 2 and axes.get_xlim()[1] > 6.4
