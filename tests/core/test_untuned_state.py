"""The stored state of Plateau, Spike and Divergence."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
from curves import bump, firings, healthy
from hypothesis import given, strategies as st

import paceline as pace
from paceline import Controller, Divergence, Plateau, Rule, Spike

NAN = math.nan
all_three = pytest.mark.parametrize("kind", [Plateau, Spike, Divergence])


def eventful():
    """A plateau, huge values, a spike, NaNs, a lasting rise and a recovery."""
    values = healthy("spiky", 3000, 0) + bump(3000, 1500, 3, 20)
    values[:600] = np.maximum(values[:600], 5)
    values[[700, 701, 900]] = 1e308, 1e308, -1e308
    values[1100:1108] = NAN
    values[2000:2400] += 4
    return values


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


@all_three
def test_a_rule_restored_at_any_point_goes_on_bit_for_bit(kind):
    def build():
        return Controller(pace.sgdr(1, 0, 1300, growth=1), Rule(kind()))

    unbroken, resumed = build(), build()
    for update, value in enumerate(eventful()):
        if update % 23 == 0:
            state, resumed = through_json(resumed.state_dict()), build()
            assert state == through_json(unbroken.state_dict())
            resumed.load_state_dict(state)
        unbroken.advance(value)
        resumed.advance(value)
    assert any(event.kind != "nonfinite" for event in unbroken.events)


@all_three
@given(st.lists(st.tuples(st.floats(), st.integers(1, 150)), max_size=8))
def test_any_values_leave_a_state_that_survives_json_and_pickle(kind, runs):
    detector, loaded = kind(mode="max"), kind(mode="max")
    for value, count in runs:
        detector.scan([value] * count)
    loaded.load_state_dict(through_json(detector.state_dict()))
    twins = [detector, loaded, pickle.loads(pickle.dumps(detector)), eval(f"pace.{detector!r}")]
    assert repr(twins.pop()) == f"{kind.__name__}(mode='max')"
    endings = [(firings(twin, -eventful()), twin.state_dict()) for twin in twins]
    assert endings == endings[:1] * 3


def places(tree, path=()):
    """The paths into a state, with only the first few items of a long list."""
    if isinstance(tree, list | dict):
        for key in tree if isinstance(tree, dict) else range(min(len(tree), 4)):
            yield (*path, key)
            yield from places(tree[key], (*path, key))


@all_three
@pytest.mark.parametrize("length", [2, 303, 1103])
def test_damaged_state_is_refused_whole_or_does_no_harm(kind, length):
    values, source, refused = eventful(), kind(), 0
    source.scan(values[:length])
    saved = source.state_dict()
    junk = None, -1, 0, 3, 127, 2**44, 2**53, 1e308, -1e308, "nan", True, [], [1.0] * 127, [0] * 200
    for *parents, key in places(saved):
        for value in junk:
            state = part = copy.deepcopy(saved)
            for parent in parents:
                part = part[parent]
            part[key], detector = value, kind()
            try:
                detector.load_state_dict(state)
            except ValueError:
                refused += 1
                assert detector.state_dict() == kind().state_dict()
            else:
                detector.scan(values[1000:2200])
                through_json(detector.state_dict())
    assert refused > 50
