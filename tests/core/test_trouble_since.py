"""When a detector says that a run is in trouble, before it fires and after."""

import math

import numpy as np
import pytest
from curves import NOISES, bump, healthy, real_log

from paceline import Controller, Divergence, NonFinite, Rollback, Rule, Spike

NAN = math.nan
finite_kinds = pytest.mark.parametrize("kind", [Divergence, Spike])
all_kinds = pytest.mark.parametrize("kind", [Divergence, Spike, NonFinite])


def answers(rule, values):
    """After each value."""
    c, found = Controller(1, rule), []
    for value in values:
        c.advance(value)
        c.take_rollback()
        found.append(c.rules[0].detector.trouble_since)
    return found


def share_in_trouble(detector, values):
    count = 0
    for value in values.tolist():
        detector.update(value)
        count += detector.trouble_since is not None
    return count / len(values)


@all_kinds
@pytest.mark.parametrize("count", [1, 3])
def test_non_finite_values_are_trouble_from_the_first_until_a_finite_one(kind, count):
    found = answers(Rule(kind()), [*healthy("Gaussian", 200, 0), *[NAN] * count, 4.7])
    assert found[199:] == [None, *[200] * count, None]


@pytest.mark.parametrize("cooldown", [0, 5])
def test_non_finite_trouble_outlasts_a_firing_and_ends_in_a_cooldown(cooldown):
    found = answers(Rule(NonFinite(2), cooldown=cooldown), [1, NAN, NAN, NAN, NAN, 1])
    assert found == [None, 1, 1, 1, 1, None]


@finite_kinds
@pytest.mark.parametrize("at", [100, 1001, 5002, 5003])
def test_a_jump_is_trouble_from_its_third_value_until_it_has_passed(kind, at):
    values = healthy("Gaussian", at + 500, 0)
    values[at : at + 50] += 5
    found = answers(Rule(kind()), values)
    assert set(found[: at + 1]) == {None}
    assert all(0.95 * at <= since <= at for since in found[at + 2 : at + 50])
    assert found[-1] is None


def test_a_rise_too_small_for_single_values_is_suspected_before_it_fires():
    values = healthy("Gaussian", 6000, 0) + bump(6000, 5000, 0.22, math.inf)
    [fired] = np.flatnonzero(Divergence().scan(values))
    assert None not in answers(Rule(Divergence()), values)[fired - 100 :]


@finite_kinds
def test_one_odd_batch_is_no_trouble(kind):
    values = healthy("Gaussian", 1000, 0)
    values[50::97] = 1e6
    assert set(answers(Rule(kind()), values)) == {None}


@all_kinds
def test_a_rollback_ends_the_trouble(kind):
    values = [*healthy("Gaussian", 200, 0), 1e3, 1e30, *[NAN] * 9]
    c = Controller(1, Rule(kind(), Rollback()))
    for value in values:
        c.advance(value)
        if c.take_rollback() is not None:
            break
    assert c.events[-1].kind == "rollback"
    assert c.rules[0].detector.trouble_since is None


@finite_kinds
@pytest.mark.parametrize("noise", NOISES)
def test_a_sound_curve_is_hardly_ever_in_trouble(kind, noise):
    assert share_in_trouble(kind(), healthy(noise, 20_000, 0)) < 1e-3


@finite_kinds
@pytest.mark.parametrize("name", ["calm", "gpt2", "lightning"])
def test_a_sound_real_run_is_never_in_trouble(kind, name, data):
    assert share_in_trouble(kind(), real_log(data, name).values) == 0
