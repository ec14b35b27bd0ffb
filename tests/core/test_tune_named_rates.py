"""`tune` with several rates, on functions whose best rates are known."""

import math
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from tuning_support import LastFirst, bowls, peak_and_length

import paceline as pace

pytestmark = pytest.mark.filterwarnings("error:tune")
tune = partial(pace.tune, progress=False)

BEST = {"muon": 0.01, "adamw": 0.004}
EVEN = {"muon": 1, "adamw": 1}
USUAL = {"muon": 0.02, "adamw": 3e-4}


@pytest.mark.parametrize("weights", [EVEN, {"muon": 1, "adamw": 0.1}, {"muon": 0.1, "adamw": 1}])
@pytest.mark.parametrize(
    "start", [USUAL, {"adamw": 1e-3, "muon": 1e-3}, {"muon": 1, "adamw": 1e-5}]
)
def test_it_finds_the_bottom_along_each_rate_within_the_budget(start, weights):
    tuning = tune(partial(bowls, BEST, weights, 4000), 4000, start=start)
    assert tuning.rates == pytest.approx(BEST, rel=0.01)
    assert tuning.rate == tuning.rates["muon"]
    assert tuning.cost <= 1


def test_three_rates_and_a_score_that_should_be_high():
    best = {"body": 1e-4, "head": 3e-3, "norms": 0.02}
    train = partial(bowls, best, dict.fromkeys(best, 1), 9000)
    start = dict.fromkeys(best, 1e-3)
    tuning = tune(lambda plan, **rates: -train(plan, **rates), 9000, start=start, mode="max")
    assert tuning.rates == pytest.approx(best, rel=0.01)


def test_a_trials_plan_peaks_at_the_largest_rate():
    def train(plan, muon, adamw):
        assert peak_and_length(plan) == (max(muon, adamw), plan.total)
        return bowls(BEST, EVEN, 4000, plan, muon=muon, adamw=adamw)

    trials = tune(train, 4000, start={"muon": 1e-4, "adamw": 0.1}).trials
    assert {max(trial.rates, key=trial.rates.get) for trial in trials} == {"muon", "adamw"}
    assert all(trial.rate == max(trial.rates.values()) for trial in trials)


def test_a_rate_that_only_does_harm_when_high_costs_the_other_nothing():
    def train(plan, muon, biases):
        return bowls({"muon": 0.01}, EVEN, 4000, plan, muon=muon) + biases

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tune: the best rate for biases is at the edge")
        tuning = tune(train, 4000, start={"muon": 0.02, "biases": 1e-3})
    assert tuning.rates["muon"] == pytest.approx(0.01, rel=0.01)
    assert tuning.rates["biases"] < 0.01
    assert tuning.trials[-1].steps > 2 * tuning.trials[0].steps


def test_a_rate_that_train_does_not_use_is_named_and_left_as_it_was():
    def train(plan, muon, adamw):
        return bowls({"muon": 0.01}, EVEN, 4000, plan, muon=muon)

    with pytest.warns(UserWarning, match="no rate for adamw differs .* Check that `adamw` sets"):
        tuning = tune(train, 4000, start=USUAL)
    assert tuning.rates == pytest.approx({"muon": 0.01, "adamw": 3e-4}, rel=0.01)


@settings(max_examples=60)
@given(st.integers(40, 3000), st.floats(0.05, 5), st.integers(1, 4), st.integers(0, 2**32 - 1))
def test_whatever_the_scores_several_rates_spend_no_more_than_the_budget(
    total, budget, count, seed
):
    rng = np.random.default_rng(seed)
    asked = []

    def train(plan, **rates):
        asked.append((plan.total, *rates.values()))
        return rng.choice([1, 1.001, 2, 3, -3, 1e308, -1e308, math.nan])

    start = {f"rate{index}": 1e-3 for index in range(count)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tuning = tune(train, total, start=start, budget=budget)
    except ValueError as error:
        assert "too small" in str(error) or "NaN" in str(error)
    else:
        assert all(0 < rate < math.inf for rate in tuning.rates.values())
    assert sum(steps for steps, *_ in asked) <= budget * total
    assert len(set(asked)) == len(asked)


@pytest.mark.parametrize("name", ["processes", "last first"])
def test_an_executor_gives_the_same_rates(name):
    train = partial(bowls, BEST, EVEN, 4000)
    context = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(2, context) if name == "processes" else LastFirst()
    with executor:
        tuning = tune(train, 4000, start=USUAL, executor=executor)
    assert str(tuning) == str(tune(train, 4000, start=USUAL))


def test_all_rates_carry_over_to_a_longer_run_and_print_as_lines_to_paste():
    trial = pace.tuning.NamedTrialResult(0.02, 50, 1.5, USUAL)
    tuning = pace.Tuning(0.02, [trial], 1, total=1000, rates=USUAL).scaled(4000)
    assert str(tuning).splitlines() == [
        "    steps       muon      adamw       score",
        "       50       0.02     0.0003      1.5000",
        "",
        "1 trials cost 0.25 runs.",
        "rates = {'muon': 0.0141, 'adamw': 0.000212}",
        'plan = "linear(0.0141, 0, total, warmup=0.05 * total)"',
    ]
