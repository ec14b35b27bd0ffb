"""The walker, and what the guard asks of a `TrainingState` that is no framework's."""

import collections
import math
import random

import numpy as np
import pytest
from guard_support import TreeHost

import paceline as pace
from paceline._driver.driver import Driver
from paceline._driver.options import Options
from paceline._driver.plans import RunInfo
from paceline._driver.resume import HostState
from paceline._state.objects import AttributePolicy, Policy, Walker


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Average:
    """Its state says less than its attributes do."""

    def __init__(self):
        self.values = [1.0]
        self.reads = 0

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


class Everything(AttributePolicy):
    def asks(self, owner, value):
        return True

    def opens(self, owner, value):
        return isinstance(value, Thing | Average)


def test_each_attribute_gets_its_very_object_back_with_the_contents_that_it_had():
    array, history, window = np.zeros(2), [1], collections.deque([1, 2], maxlen=2)
    thing = Thing(array=array, history=history, window=window, table={"a": (history, 1)}, count=0)
    copy = Walker().copy(thing, Everything())
    batch = np.ones(2)
    for _ in range(2):  # A copy can be restored again.
        array += 5
        history.append(2)
        window.append(3)
        thing.table["b"] = thing.added = 1
        thing.array, thing.count = batch, 7
        copy.restore(thing)
        assert (thing.array is array, thing.history is history) == (True, True)
        assert (array.tolist(), history, list(window)) == ([0, 0], [1], [1, 2])
        assert (thing.table, thing.count) == ({"a": ([1], 1)}, 0)
        assert not hasattr(thing, "added")
    assert batch.tolist() == [1, 1]


def test_an_object_that_has_a_state_dict_is_asked_and_not_opened():
    thing = Thing(average=Average())
    copy = Walker().copy(thing, Everything())
    thing.average.values.append(2.0)
    thing.average.reads = 3
    copy.restore(thing)
    assert vars(thing.average) == {"values": [1.0], "reads": 3}


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_draws_the_same_again(make):
    state = {"generator": make(0)}
    copy = Walker().copy(state, Policy())
    first = state["generator"].random()
    assert copy.restore(state)["generator"].random() == first


def test_a_circle_and_a_long_chain_are_walked():
    first = last = Thing(count=0)
    for _ in range(5000):
        last.next = Thing(count=0)
        last = last.next
    last.next = first
    copy = Walker().copy(first, Everything())
    last.count = 1
    copy.restore(first)
    assert last.count == 0


def test_the_guard_and_a_branch_need_nothing_but_the_protocol():
    host = TreeHost()
    options = Options(rules="Rule(NonFinite(1), Rollback())", snapshots=pace.Snapshots(9, every=4))
    session = Driver(0.1, TreeHost, options).start(host, RunInfo.from_arguments(), HostState(0))
    session.begin()

    def train(session, factors):
        for factor in factors:
            (loss,) = host.state.tree
            host.state.tree = (loss * factor,)
            session.step(loss)

    train(session, [0.5] * 10 + [math.nan, 0.5])
    assert host.state.tree == (0.5**8,)
    with session.branch(pace.Anneal(3)) as branch:
        train(branch, [0.5] * 3)
        assert (branch.controller.stopped, host.state.tree) == (True, (0.5**11,))
    assert (session.controller.step, host.state.tree) == (12, (0.5**8,))
