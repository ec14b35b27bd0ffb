import copy
import json
import math
import pickle
import warnings

import pytest
import strategies
from hypothesis import given, strategies as st
from support import rates_of

import paceline as pace
from paceline import Anneal, Controller, Cut, Patience, Rule, Stop, Trend

moves = st.one_of(
    *[st.tuples(st.just("advance"), strategies.losses)] * 2,
    st.tuples(st.just("advance"), st.floats(0, 1)),
    st.tuples(st.just("observe"), strategies.losses),
    st.tuples(st.just("pin"), st.sampled_from([None, None, 0.3])),
    st.tuples(st.just("apply"), strategies.actions),
)


def play(controller, script):
    for method, argument in script:
        if method != "observe":
            getattr(controller, method)(argument)
        elif "val" in controller.metrics:
            controller.observe("val", argument)
        yield controller.rate, controller.stopped


@given(strategies.plans, st.lists(moves, max_size=60), st.lists(moves, max_size=60))
def test_saving_and_restoring_at_any_step_changes_nothing(plan, before, after):
    schedule, rules = plan
    unbroken, loaded = Controller(schedule, *rules), Controller(schedule, *rules)
    list(play(unbroken, before))
    list(play(loaded, after))
    loaded.load_state_dict(json.loads(json.dumps(unbroken.state_dict(), allow_nan=False)))
    twins = [loaded, pickle.loads(pickle.dumps(unbroken)), copy.deepcopy(unbroken)]
    assert [twin.rate for twin in twins] == [unbroken.rate] * 3
    expected = list(play(unbroken, after))
    for twin in twins:
        assert list(play(twin, after)) == expected
        assert twin.state_dict() == unbroken.state_dict()


def test_patience_is_not_lost_on_resume():
    first, second = (Controller(0.1, Rule(Patience(3), Cut(0.5))) for _ in range(2))
    rates_of(first, [1] * 3)
    second.load_state_dict(first.state_dict())
    assert rates_of(second, [1] * 5) == [0.1, 0.05, 0.05, 0.05, 0.025]


def test_a_longer_schedule_wins_with_a_warning_that_shows_both():
    short, longer = Controller(pace.cosine(0.1, 0, 100)), Controller(pace.cosine(0.1, 0, 200))
    short.seek(100)
    with pytest.warns(UserWarning, match=r"(?s)saved: .*\(100, 0\).*now: .*\(200, 0\)"):
        longer.load_state_dict(short.state_dict())
    assert longer.rate == 0.05


def busy_controller():
    c = Controller(1, Rule(Trend(9), Cut(0.5)), Rule(Patience(50), Stop()))
    rates_of(c, [*[1] * 12, math.nan])
    c.pin(0.3)
    c.apply(Anneal(10))
    c.apply(Stop())
    return c


def test_retuning_keeps_the_step_cuts_pin_and_unchanged_rules():
    c = Controller(2, Rule(Patience(60), Stop()), Rule(Trend(9), Cut(0.5)))
    rates_of(c, [3, 4])
    with pytest.warns(UserWarning, match=r"(?s)Patience\(50\).*Patience\(60\)"):
        c.load_state_dict(busy_controller().state_dict())
    assert c.rules[0].detector.state_dict() == Patience(60).state_dict()
    assert len(c.rules[1].detector) == 3
    assert (c.step, c.rate, c.stopped, c.annealing, c.pin(None)) == (13, 0.3, False, False, 1)


def test_a_warning_that_is_an_error_calls_the_load_off():
    c = Controller(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            c.load_state_dict(busy_controller().state_dict())
    assert c.state_dict() == Controller(2).state_dict()


def places(tree, path=()):
    children = (
        tree.items()
        if isinstance(tree, dict)
        else enumerate(tree)
        if isinstance(tree, list)
        else []
    )
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def parent_of(state, path):
    for key in path[:-1]:
        state = state[key]
    return state


@pytest.mark.parametrize("damage", ["missing", "mistyped"])
def test_every_missing_or_mistyped_field_is_refused_and_changes_nothing(damage):
    c = Controller(1, *busy_controller().rules)
    before = c.state_dict()
    for path in places(busy_controller().state_dict()):
        state = busy_controller().state_dict()
        if damage == "mistyped":
            parent_of(state, path)[path[-1]] = b"1"
        elif isinstance(path[-1], str):
            del parent_of(state, path)[path[-1]]
        else:
            continue
        with pytest.raises(ValueError, match="state"):
            c.load_state_dict(state)
        assert c.state_dict() == before


def test_a_newer_version_is_refused():
    for owner in Controller(1), Trend(5):
        with pytest.raises(ValueError, match="version 5, from a newer paceline"):
            owner.load_state_dict({**owner.state_dict(), "version": 5})


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("search", [[[{"x": "y"}]], [["x", "y"]], 5])
def test_a_damaged_search_is_refused_by_a_plan_that_has_none(version, search):
    with pytest.raises(ValueError, match=r"state\['search'\]"):
        Controller(1).load_state_dict(
            {**Controller(1).state_dict(), "version": version, "search": search}
        )


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=12) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=12,
)


@pytest.mark.filterwarnings("ignore:The saved plan differs")
@given(st.sampled_from(list(places(busy_controller().state_dict()))), junk)
def test_fuzzed_state_loads_whole_or_not_at_all(path, value):
    state = busy_controller().state_dict()
    parent_of(state, path)[path[-1]] = value
    c = Controller(1, *busy_controller().rules)
    before = c.state_dict()
    try:
        c.load_state_dict(state)
    except ValueError:
        assert c.state_dict() == before
    else:
        assert c.step == state["step"]
        assert math.isfinite(c.rate)
