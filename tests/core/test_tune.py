"""`tune`, on functions whose best rate is known."""

import copy
import json
import math
import multiprocessing
import pickle
import re
import threading
import time
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from tuning_support import LastFirst, bowl, peak_and_length, regression

import paceline as pace

pytestmark = pytest.mark.filterwarnings("error:tune")
tune = partial(pace.tune, progress=False)


def facts(tuning):
    return tuning.rate, tuning.trials, tuning.cost


@pytest.mark.parametrize("total", [500, 20_000])
@pytest.mark.parametrize("budget", [0.3, 1, 10])
@pytest.mark.parametrize("best", [1e-6, 3e-5, 1e-3, 0.07, 1])
def test_it_finds_the_bottom_of_a_parabola_a_thousand_times_from_the_start(best, budget, total):
    warnings.filterwarnings("ignore", "tune: the longest trials")
    tuning = tune(partial(bowl, best, total), total, budget=budget)
    assert tuning.rate == pytest.approx(best, rel=0.01)
    assert tuning.cost == sum(trial.steps for trial in tuning.trials) / total <= budget
    assert max(trial.steps for trial in tuning.trials) <= total


def test_a_larger_budget_follows_a_best_rate_that_falls_faster_than_it_expects():
    def train(plan):  # As under SGD on a convex problem, once only noise is left.
        peak, steps = peak_and_length(plan)
        return 1 + math.log(peak * steps / 32) ** 2

    assert tune(train, 32_000, budget=6).rate == pytest.approx(1e-3, rel=0.01)


def test_a_higher_score_may_be_better():
    tuning = tune(lambda plan: -bowl(0.02, 4000, plan), 4000, mode="max")
    assert tuning.rate == pytest.approx(0.02, rel=0.01)
    assert all(trial.score <= -1 for trial in tuning.trials)


@settings(max_examples=60)
@given(st.integers(40, 3000), st.floats(0.05, 5), st.integers(0, 2**32 - 1))
def test_whatever_the_scores_it_spends_no_more_than_its_budget(total, budget, seed):
    spent, rng = [], np.random.default_rng(seed)

    def train(plan):
        is_ruined = rng.random() < 0.2
        while not plan.stopped:
            plan.advance(math.nan if is_ruined else 1.0)
        spent.append(plan.step)
        return rng.choice([1, 1.001, 2, -3, 1e308, -1e308])

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tuning = tune(train, total, budget=budget)
    except ValueError as error:
        assert "too small" in str(error) or "NaN" in str(error)
    else:
        assert tuning.cost == sum(spent) / total
        assert 0 < tuning.rate < math.inf
    assert sum(spent) <= budget * total


@pytest.mark.parametrize("start", [1e-5, 1e-2, 20])
def test_by_its_losses_alone_a_run_comes_close_to_the_best_of_a_grid(start):
    def final_loss(rate):
        schedule = pace.linear(rate, 0, 2000, warmup=100)
        plan = pace.Controller(schedule, pace.Rule(pace.Trial(2000)))
        plan.apply(pace.Stop(after=2000))
        regression(plan)
        return plan.rules[0].detector.final_loss

    tuning = tune(regression, 2000, start=start, budget=2)
    assert final_loss(tuning.rate) < 1.02 * min(map(final_loss, [0.002, 0.004, 0.008, 0.016]))
    assert pace.parse(tuning.plan, total=2000)([0, 100, 2000]).tolist() == [0, tuning.rate, 0]


def test_a_ruined_trial_has_the_worst_score_and_costs_only_what_it_ran():
    tuning = tune(regression, 2000, start=20)
    assert [trial.score for trial in tuning.trials[:3]] == [math.inf] * 3
    assert tuning.cost < sum(trial.steps for trial in tuning.trials) / 2000 - 3 * 40 / 2000


@pytest.mark.parametrize("failure", [math.nan, math.inf, -math.inf, OverflowError])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_score_that_is_not_finite_never_wins(failure, mode, sign):
    def train(plan):
        if peak_and_length(plan)[0] < 0.1:
            return sign * bowl(0.002, 4000, plan)
        return math.exp(1000) if failure is OverflowError else failure

    assert tune(train, 4000, start=1, mode=mode).rate == pytest.approx(0.002, rel=0.01)


@pytest.mark.parametrize("start", [1e-6, 1])
def test_a_dip_in_the_level_scores_of_an_untrained_or_dead_model_is_passed_over(start):
    def train(plan):
        ripple = zlib.crc32(repr(plan).encode()) / 2**32
        return min(bowl(1e-3, 20_000, plan), 10 + 0.05 * ripple)

    assert tune(train, 20_000, start=start).rate == pytest.approx(1e-3, rel=0.01)


def test_a_gain_that_is_small_beside_the_score_is_found():
    def train(plan):
        return 1e6 + bowl(0.01, 4000, plan) if peak_and_length(plan)[0] < 0.5 else 2e6

    assert tune(train, 4000).rate == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_scores_that_differ_only_by_slight_noise_never_pass_for_an_answer(seed):
    rng = np.random.default_rng(seed)
    with pytest.warns(UserWarning, match="no rate differs|at the edge"):
        tune(lambda plan: rng.normal(2.3, 1e-3), 4000)


@pytest.mark.parametrize(("best", "side"), [(1e9, "higher"), (1e-15, "lower")])
@pytest.mark.parametrize("budget", [0.1, 10])
def test_it_says_when_the_best_rate_is_at_the_edge(best, side, budget):
    with pytest.warns(UserWarning, match=f"at the edge .* a {side} one") as caught:
        tuning = tune(partial(bowl, best, 4000), 4000, budget=budget)
    assert caught[0].filename == __file__
    assert "Warning: the best rate is at the edge" in str(tuning)


@pytest.mark.parametrize("score", [0, 2.3])
def test_it_says_when_no_rate_differs_from_another(score):
    with pytest.warns(UserWarning, match="no rate differs"):
        tuning = tune(lambda plan: score, 4000, start=0.02)
    assert (tuning.rate, len(tuning.doubts)) == (0.02, 1)


def test_it_says_at_once_when_the_trials_do_not_start_alike():
    weight, calls = [10.0], []

    def train(plan):  # It goes on from the last trial's weight.
        calls.append(plan)
        while not plan.stopped:
            loss, weight[0] = weight[0] ** 2, weight[0] * (1 - plan.rate)
            plan.advance(loss)

    with pytest.raises(UserWarning, match="do not start alike"):
        tune(train, 4000)
    assert len(calls) == 3
    with pytest.warns(UserWarning) as caught:
        assert "do not start alike" in str(tune(train, 4000))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("total", "budget"), [(50, 1), (150, 1), (200, 1), (500, 0.3), (9000, 0.03)]
)
@pytest.mark.parametrize("best", [1e-3, 1])
def test_trials_too_short_to_trust_get_a_doubt_with_a_budget_that_ends_it(best, total, budget):
    with pytest.warns(UserWarning, match="the longest trials had|at the edge"):
        (doubt,) = tune(partial(bowl, best, total), total, budget=budget).doubts
    named = float(re.search(r"a `budget` of ([\d.]+)", doubt)[1])
    tuning = tune(partial(bowl, best, total), total, budget=named)
    assert tuning.doubts == []
    assert 50 <= tuning.trials[-1].steps < 150


def test_the_budget_that_a_doubt_names_allows_for_a_start_that_was_far_off():
    with pytest.warns(UserWarning, match="a `budget` of 0.76"):  # 12 trials of 15, and 4 of 50.
        tune(partial(bowl, 100, 500), 500, budget=0.7)
    assert tune(partial(bowl, 100, 500), 500, budget=0.76).doubts == []


def test_a_rate_carries_over_to_another_length_or_batch_size():
    tuning = tune(partial(bowl, 0.002, 4000), 4000)
    assert tuning.rate_for(4000) == tuning.rate
    assert tuning.rate_for(16_000) == pytest.approx(tuning.rate / math.sqrt(2), rel=0.005)
    assert tuning.rate_for(4000, batch=4) == pytest.approx(tuning.rate * math.sqrt(2), rel=0.005)
    assert tuning.rate_for(2000, batch=0.5) == tuning.rate
    assert tuning.scaled(1000).plan.total == 1000


@pytest.mark.parametrize(("total", "batch"), [(20_000, 1), (500, 1), (4000, 8), (12_000, 3)])
def test_a_rate_that_is_carried_further_than_was_measured_gets_a_doubt(total, batch):
    tuning = tune(partial(bowl, 0.002, 4000), 4000)
    with pytest.warns(UserWarning, match="checked only up to a change of 4") as caught:
        rate = tuning.rate_for(total, batch)
    assert rate == pytest.approx(0.002 * (batch * 4000 / total) ** 0.25, rel=0.01)
    assert (caught[0].filename, tuning.doubts) == (__file__, [])


@pytest.mark.parametrize(("total", "batch"), [(0, 1), (10.5, 1), (100, 0), (100, math.nan)])
def test_a_rate_is_not_carried_to_a_run_that_cannot_be(total, batch):
    with pytest.raises(ValueError, match=r"total must|batch must"):
        pace.Tuning(0.1, [], 1, total=100).rate_for(total, batch)


def test_two_small_changes_that_add_up_get_the_doubt_too():
    longer = pace.Tuning(0.1, [], 1, total=100).scaled(400)
    with pytest.warns(UserWarning, match="16 times the steps"):
        longer.scaled(1600)


def test_a_train_that_drives_its_plan_itself_makes_the_whole_run_too():
    tuning = tune(regression, 2000)
    with pytest.raises(AttributeError, match=r"pass tuning\.controller\(\)"):
        regression(tuning.plan)
    plan = tuning.controller()
    regression(plan)
    assert (plan.step, plan.total, plan.schedule(100)) == (2000, 2000, tuning.rate)


def test_the_plan_is_text_and_keeps_its_length_through_a_pickle_or_a_copy():
    plan = pace.Tuning(0.002, [], 1, total=700).plan
    assert json.loads(json.dumps(plan)) == "linear(0.002, 0, total, warmup=0.05 * total)"
    assert type(str(plan)) is str
    for twin in pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan):
        assert (twin, twin.total) == (plan, 700)


def test_rules_that_train_adds_to_a_trials_plan_change_nothing():
    def train(plan):
        assert plan.total == peak_and_length(plan)[1]
        regression(pace.Controller(plan, pace.Rule(pace.Patience(1), pace.Cut(0.1))))

    assert facts(tune(train, 2000, start=20)) == facts(tune(regression, 2000, start=20))


def _advancing(count, loss=1.0):
    return lambda plan: [plan.advance(loss) for _ in range(count)] and None


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (lambda plan: math.nan, {}, "turned NaN or blew up"),
        (lambda plan: None, {}, "returned None, and gave the plan no losses"),
        (_advancing(10), {}, "returned after 10 steps of a trial of 125"),
        (_advancing(4000), {}, "took 4000 steps in a trial of 125"),
        (_advancing(125), {"mode": "max"}, "must return its score"),
        (lambda plan: np.ones(3), {}, "must be one real number"),
        (lambda plan: "0.3", {}, "the score must be"),
        (None, {}, "train must be a function"),
        (regression, {"total": 30}, "too small"),
        (regression, {"total": 100.5}, "total must be a whole number"),
        (regression, {"budget": 0}, "budget must be positive"),
        (regression, {"budget": 4000}, "counts whole runs"),
        (regression, {"start": math.nan}, "start must be finite"),
        (regression, {"mode": "best"}, "mode must be one of min, max"),
        (regression, {"start": [0.02, 3e-4]}, "must name its rates"),
        (regression, {"start": {}}, "must name at least one rate"),
        (regression, {"start": {"a b": 1}}, "must be one word"),
        (regression, {"start": {3: 1}}, "must be one word"),
        (regression, {"start": {"muon": 0}}, "the start of muon must be positive"),
        (regression, {"start": {"muon": 1}}, "unexpected keyword argument 'muon'"),
        (regression, {"journal": 3}, "journal must be a path"),
        (regression, {"executor": 4}, "executor must be an Executor"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*learning rate of 0")
def test_a_mistake_gets_an_error_that_names_it(train, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(train, **{"total": 4000, **options})


EXECUTORS = {
    "threads": partial(ThreadPoolExecutor, 3),
    "processes": partial(ProcessPoolExecutor, 2, multiprocessing.get_context("spawn")),
    "last first": LastFirst,
}


@pytest.mark.parametrize("name", EXECUTORS)
def test_an_executor_gives_the_same_answer(name):
    with EXECUTORS[name]() as executor:
        tuning = tune(regression, 2000, start=5, executor=executor)
    assert facts(tuning) == facts(tune(regression, 2000, start=5))


def test_a_rounds_trials_run_side_by_side():
    meeting, calls = threading.Barrier(3, timeout=30), []

    def train(plan):
        calls.append(plan)
        if len(calls) <= 3:
            meeting.wait()
        return bowl(1e-3, 4000, plan)

    with ThreadPoolExecutor(3) as executor:
        assert tune(train, 4000, executor=executor).rate == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_cancels_the_trials_that_have_not_run_and_leaves_no_thread(error):
    def train(plan):
        raise error

    executor = LastFirst()
    with pytest.raises(error):
        pace.tune(train, 4000, executor=executor)
    assert [future.cancelled() for future in executor.futures] == [True] * 3
    assert [each for each in threading.enumerate() if "paceline" in each.name] == []


def test_the_bar_moves_within_a_trial_and_ends_full(capsys):
    shown = ""

    def train(plan):
        nonlocal shown
        plan.advance(by=7)
        deadline = time.monotonic() + 30
        while " 7/4000" not in shown and time.monotonic() < deadline:
            time.sleep(0.05)
            shown += capsys.readouterr().err
        plan.seek(peak_and_length(plan)[1])
        return bowl(1e-3, 4000, plan)

    pace.tune(train, 4000)
    assert " 7/4000" in shown
    assert "100%" in capsys.readouterr().err.split("\r")[-1]


def test_only_the_first_rank_shows_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    pace.tune(partial(bowl, 1e-3, 4000), 4000)
    assert capsys.readouterr() == ("", "")


def test_the_result_prints_as_a_table_and_a_line_to_paste():
    trials = [(0.4, 50, math.inf), (0.1, 1000, 0.25), (0.1, 50, 1.5)]
    tuning = pace.Tuning(0.06, [pace.tuning.TrialResult(*each) for each in trials], 0.55)
    assert str(tuning).splitlines() == [
        "    steps       rate       score",
        "       50        0.1      1.5000",
        "       50        0.4      ruined",
        "    1,000        0.1     0.25000",
        "",
        "3 trials cost 0.55 runs.",
        'plan = "linear(0.06, 0, total, warmup=0.05 * total)"',
    ]
