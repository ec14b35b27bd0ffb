"""`tune` through real schedulers, ranks and a cluster, and its picture."""

import math

import pytest
import torch
from distributed import Client, LocalCluster
from matplotlib.figure import Figure
from ranks import agreed_by
from tuning_support import regression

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


def test_two_ranks_run_the_same_trials_and_only_the_first_shows_a_bar(tmp_path):
    rate, trials, doubts = agreed_by("tune_ranks.py", tmp_path)
    assert (0.005 < rate < 0.2, doubts) == (True, [])
    assert math.inf in [score for _, _, score in trials]
    assert ["Tuning" in (tmp_path / f"{rank}.log").read_text() for rank in (0, 1)] == [True, False]


def test_a_dask_cluster_gives_the_same_answer(tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as nodes, Client(nodes) as client:
        tuning = pace.tune(regression, 2000, executor=client.get_executor(pure=False))
    assert str(tuning) == str(pace.tune(regression, 2000))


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
