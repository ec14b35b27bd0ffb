"""A trial's plan: `Trial`, which scores it, and `Stop(after=...)`, which ends it."""

import json
import math
import pickle

import numpy as np
import pytest

import paceline as pace
from paceline.tuning._trials import detector_of, trial_plan


def steps_taken(plan, losses):
    for loss in losses:
        if plan.stopped:
            break
        plan.advance(loss)
    return plan.step


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [1.0, None])
def test_a_trials_plan_is_unstarted_and_stops_exactly_at_its_end(loss):
    plan = trial_plan(0.5, 40)
    assert (plan.step, plan.updates, plan.events, plan.stopped) == (0, 0, [], False)
    assert plan.schedule([0, 3, 6, 23, 40]).tolist() == [0, 0.25, 0.5, 0.25, 0]
    assert steps_taken(plan, [loss] * 100) == 40


def test_a_trials_plan_keeps_its_end_and_its_losses_through_a_pickle_and_a_state():
    plan = trial_plan(0.5, 20)
    steps_taken(plan, range(100, 83, -1))
    loaded = pace.parse_plan(repr(plan))
    loaded.load_state_dict(json.loads(json.dumps(plan.state_dict(), allow_nan=False)))
    for twin in loaded, pickle.loads(pickle.dumps(plan)):
        assert steps_taken(twin, range(83, 0, -1)) == 20
        assert (detector_of(twin).first_loss, detector_of(twin).final_loss) == (100, 82.5)


def test_a_rules_stop_may_come_later_and_a_second_firing_does_not_put_it_off():
    plan = pace.parse_plan("Controller(0.1, Rule(NonFinite(), Stop(after=3)))")
    assert steps_taken(plan, [1, 1] + [math.nan] * 20) == 6
    assert [event.step for event in plan.events if event.kind == "stop"] == [6]
    assert (repr(pace.Stop()), repr(pace.Stop(after=3))) == ("Stop()", "Stop(after=3)")
    with pytest.raises(ValueError, match="Stop: after must be at least 0"):
        pace.Stop(after=-1)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e5])
def test_five_bad_losses_in_a_row_cut_a_trial_short_and_four_do_not(bad):
    ruined, sound = trial_plan(0.1, 100), trial_plan(0.1, 100)
    assert steps_taken(ruined, [2.3] * 10 + [bad] * 90) == 15
    assert steps_taken(sound, [2.3] * 10 + [bad] * 4 + [1] * 86) == 100
    assert (detector_of(ruined).ruined, detector_of(sound).ruined) == (True, False)


_STEPS = np.arange(2000)
_NOISE = np.random.default_rng(0).standard_normal(2000)
SOUND = {
    "a hump in the warm-up": 2.3 + 200 * np.exp(-(((_STEPS - 200) / 50) ** 2)),
    "a policy gradient that grows": np.append([0, 0], (_NOISE * 10 * _STEPS**2)[2:]),
    "a KL penalty that grows from nothing": 1e-9 + 1e-4 * _STEPS,
    "REINFORCE, as episodes go from 9 to 500 steps": 0.69 * np.linspace(9, 500, 2000) ** 2,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_loss_that_rises_in_a_sound_run_is_no_blow_up(name):
    assert not pace.Trial(2000).scan(SOUND[name]).any()


def test_the_final_loss_is_the_mean_of_the_last_fifth_of_the_steps_in_any_unit():
    plan = trial_plan(0.1, 1000)
    for loss in range(10):
        plan.advance(loss, by=100)
    assert (plan.stopped, detector_of(plan).final_loss) == (True, 8.5)
    huge = pace.Trial(10)
    huge.scan([1.7e308, -1.7e308] * 5)
    assert huge.final_loss == 0
