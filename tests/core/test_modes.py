"""Which way a rule takes for better, when its detector was given no mode."""

import pickle

import pytest

import paceline as pace
from paceline import Controller, Patience, Rule, Stop

pytestmark = pytest.mark.filterwarnings("error")


def stops_on(plan, metric, values):
    for value in values:
        plan.observe(metric, value)
    return plan.stopped


@pytest.mark.parametrize(
    "name", ["val_accuracy", "val_r2", "val/AP50", "eval_matthews_correlation"]
)
def test_a_name_that_says_higher_is_better_does_not_stop_an_improving_run(name):
    plan = Controller(0.1, Rule(Patience(3), Stop(), metric=name))
    assert not stops_on(plan, name, [0.1, 0.2, 0.3, 0.4, 0.5])
    assert stops_on(plan, name, [0.4] * 3)


@pytest.mark.parametrize("name", ["val_loss", "val-error-top1", "dice_loss", "accum_steps", "mape"])
def test_any_other_name_is_minimised(name):
    assert Rule(Patience(3), metric=name).detector.mode == "min"


@pytest.mark.parametrize(
    "detector", [pace.Trend(9, trim=0.2), pace.LastK(3), pace.Tiered(), pace.Divergence()], ids=repr
)
def test_every_detector_keeps_its_other_arguments(detector):
    text = repr(Rule(detector, metric="reward").detector)
    assert text.replace(", mode='max'", "").replace("mode='max'", "") == repr(detector) != text


@pytest.mark.parametrize("name", ["val_accuracy", "score_of_mine"])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_mode_that_was_given_stays_in_the_text_and_the_pickle(name, mode):
    plan = Controller(0.1, Rule(Patience(3, mode=mode), metric=name))
    assert f"mode={mode!r}" in repr(plan)
    for copy in pace.parse_plan(repr(plan)), pickle.loads(pickle.dumps(plan)):
        assert (repr(copy), copy.rules[0].detector.mode) == (repr(plan), mode)


def test_a_stored_state_keeps_the_direction_that_it_had():
    old = Controller(0.1, Rule(Patience(3, mode="min"), Stop(), metric="val_accuracy"))
    assert not stops_on(old, "val_accuracy", [1, 2, 3])
    state = old.state_dict()
    dict_of_rule = state["rules"][0]
    dict_of_rule[0][1] = dict_of_rule[0][1].replace(", mode='min'", "")  # As version 2 wrote it.
    for detector in Patience(3), Patience(3, mode="min"):
        resumed = Controller(0.1, Rule(detector, Stop(), metric="val_accuracy"))
        resumed.load_state_dict(state)
        assert repr(resumed) == repr(old)
        assert stops_on(resumed, "val_accuracy", [4])


def test_a_new_mode_that_is_given_wins_over_the_stored_one():
    old, new = (Controller(1, Rule(Patience(3, mode=m), metric="x")) for m in ("min", "max"))
    with pytest.warns(UserWarning, match="saved plan differs"):
        new.load_state_dict(old.state_dict())
    assert new.rules[0].detector.mode == "max"
