"""What `auto` does when its search finds no fall."""

import copy
import json
import math

import numpy as np
import pytest
from auto_support import STEPS, Bowl, peaks, train
from curves import noise
from numpy_runs import Policy

import paceline as pace
from paceline._core import ControllerHandle

OWN_RATE = 2e-5
UPDATES = np.arange(STEPS)
JITTER = 1 + 0.1 * noise("Gaussian", STEPS, 0)

NO_FALL = {
    "constant": np.full(STEPS, 2.3),
    "zero": np.zeros(STEPS),
    "noise": 2.3 * JITTER,
    "noise round 0": noise("Gaussian", STEPS, 0),
    "0, and then noise round 0": noise("Gaussian", STEPS, 0) * (UPDATES >= 40),
    "a KL term": 1e-5 * UPDATES * JITTER,
    "converged": 0.01 * np.exp(1.5 * noise("Gaussian", STEPS, 0)),
    "turns": np.where(UPDATES % 2, 0.3, 3) * JITTER,
    "long turns": np.where(UPDATES // 24 % 2, 0.3, 3) * JITTER,
    "a rare second loss": np.where(UPDATES % 37 >= 32, 0.3, 3) * JITTER,
    "NaNs": np.where(UPDATES < 40, JITTER, math.nan),
}
each_loss = pytest.mark.parametrize("name", NO_FALL)


def hosted(can_restore, own_rate, **options):
    """A plan whose host has said what it can do."""
    plan = pace.auto(STEPS, **options)
    ControllerHandle(plan).set_search_fallback(can_restore, own_rate)
    return plan


def replay(plan, name, notice):
    losses = iter(NO_FALL[name])
    with pytest.warns(UserWarning, match=notice):
        return train(plan, lambda _: (plan.take_rollback(), next(losses))[1])


def decisions(plan):
    return [event.kind for event in plan.events if event.kind != "nonfinite"]


@each_loss
def test_a_host_that_can_restore_goes_back_to_the_start_and_on_at_its_own_rate(name):
    plan, losses = hosted(True, OWN_RATE), iter(NO_FALL[name])
    with pytest.warns(UserWarning, match="weights go back.*own rate, 2e-05"):
        while (request := plan.take_rollback()) is None:
            plan.advance(next(losses))
    assert (request, plan.rate) == (0, OWN_RATE)
    assert train(plan, lambda _: 1.0, STEPS - plan.step).max() == OWN_RATE
    assert (decisions(plan), plan.rate) == (["rollback"], 0)


@each_loss
def test_a_host_that_cannot_restore_never_passes_its_own_rate(name):
    plan = hosted(False, OWN_RATE)
    rates = replay(plan, name, "own rate")
    assert rates.max() == pytest.approx(OWN_RATE) == rates[STEPS // 2]
    assert decisions(plan) == []


@each_loss
def test_a_bare_plan_with_a_rollback_rule_goes_back_and_stops(name):
    plan = pace.auto(STEPS, pace.Rule(pace.NonFinite(50), pace.Rollback()))
    replay(plan, name, "weights go back.*The run stops")
    assert (decisions(plan), plan.take_rollback()) == (["rollback", "stop"], 0)


@each_loss
def test_a_bare_plan_stops_at_a_low_rate_and_says_why(name):
    plan = pace.auto(STEPS)
    rates = replay(plan, name, "auto: the loss .*The run stops.*ceiling")
    is_steady = name in ("constant", "noise", "a rare second loss")
    assert rates.max() <= (0.1 if is_steady else 1e-4) * (1 + 1e-9)
    assert (decisions(plan), plan.take_rollback(), plan.rate) == (["stop"], 0, 1e-7)


def test_a_bare_plan_stops_at_the_first_clear_rise():
    plan, jitter = pace.auto(STEPS), iter(0.01 * noise("Gaussian", STEPS, 0))
    with pytest.warns(UserWarning, match="never fell, and rose"):
        rates = train(plan, lambda rate: 2 + next(jitter) + 0.1 * (rate > 1e-3))
    assert rates.max() < 5e-3


def test_a_ceiling_lets_a_bare_plan_search_a_noisy_loss():
    def noisy_bowl():
        bowl, factors = Bowl(1), iter(np.random.default_rng(0).gamma(3, 1 / 3, STEPS))
        return lambda rate: bowl(rate) * next(factors)

    with pytest.warns(UserWarning, match="give auto a ceiling"):
        train(pace.auto(STEPS), noisy_bowl())
    train(plan := pace.auto(STEPS, ceiling=1), noisy_bowl())
    assert 0.01 < peaks(plan)[0] <= 1


@pytest.mark.parametrize("can_restore", [True, False])
def test_a_loss_that_falls_is_searched_far_past_the_optimizers_own_rate(can_restore):
    train(plan := hosted(can_restore, 1e-4), Bowl())
    train(bare := pace.auto(STEPS), Bowl())
    assert peaks(plan) == pytest.approx(peaks(bare), rel=0.3)


def test_a_real_grpo_run_goes_on_to_learn_at_its_own_rate():
    plan, policy = hosted(True, 0.02), Policy("GRPO", 0)
    first = copy.deepcopy(policy)
    with pytest.warns(UserWarning, match="own rate"):
        while plan.take_rollback() is None:
            plan.advance(policy(plan.rate))
    train(plan, first, 600)
    assert first.reward > 0.8


@pytest.mark.parametrize("own_rate", [0, -1, math.nan, math.inf])
def test_an_optimizers_rate_that_cannot_be_used_counts_as_unknown(own_rate):
    replay(hosted(True, own_rate), "noise", "The run stops")


def test_the_optimizers_rate_is_held_to_the_ceiling():
    assert replay(hosted(True, 1.0, ceiling=1e-3), "a KL term", "own rate, 0.001").max() == 1e-3


def test_what_the_host_said_outlasts_a_reset_and_a_load_and_is_not_stored():
    plan = hosted(True, OWN_RATE)
    assert plan.state_dict() == pace.auto(STEPS).state_dict()
    plan.reset()
    plan.load_state_dict(pace.auto(STEPS).state_dict())
    replay(plan, "noise", "weights go back.*own rate")


@pytest.mark.parametrize("name", ["long turns", "0, and then noise round 0"])
def test_a_resume_at_any_update_gives_up_alike(name):
    expected, plan, rates = replay(pace.auto(STEPS), name, "stops"), pace.auto(STEPS), []
    with pytest.warns(UserWarning, match="stops"):
        while not plan.stopped:
            rates.append(plan.rate)
            plan.advance(NO_FALL[name][plan.step])
            state, plan = json.loads(json.dumps(plan.state_dict())), pace.auto(STEPS)
            plan.load_state_dict(state)
    assert rates == expected.tolist()


def test_a_return_to_the_starting_loss_after_a_rollback_is_no_fall():
    plan = pace.auto(STEPS, pace.Rule(pace.NonFinite(), pace.Rollback()))
    train(plan, lambda _: 2.0, 64)
    plan.advance(math.nan)
    losses = iter([3.0] * 8 + [2.0] * STEPS)
    with pytest.warns(UserWarning, match="did not fall at any"):
        train(plan, lambda _: (plan.take_rollback(), next(losses))[1])
    assert peaks(plan) == []
