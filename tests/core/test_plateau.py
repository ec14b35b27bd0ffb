"""Plateau, on generated curves whose bend is known, and on real logs."""

import math

import numpy as np
import pytest
from curves import NOISES, bump, firings, flattening, noise, real_log

import paceline as pace
from paceline import Controller, Cut, Plateau, Rule, Trend


def first_firing(values):
    return next(iter(firings(Plateau(), values)), math.inf)


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("flat_from", "count"), [(300, 200), (3000, 100), (100_000, 20)])
def test_it_seldom_fires_in_the_fall_and_soon_after_it(kind, flat_from, count):
    curves = flattening(kind, 20, flat_from, flat_from * 3 // 2, count, seed=7)
    found = np.array([first_firing(each) for each in curves]) / flat_from
    assert (found < 1).mean() <= 0.05
    assert np.median(found[found >= 1]) <= 1.4


@pytest.mark.parametrize("kind", NOISES)
def test_a_fall_too_slow_to_see_at_first_is_not_a_plateau(kind):
    curves = flattening(kind, 5, 30_000, 30_000, 40, seed=8)
    assert sum(first_firing(each) < math.inf for each in curves) <= 2


def test_a_fall_that_slows_and_never_stops_is_seldom_a_plateau():
    curves = noise("Gaussian", (40, 10_000), seed=0) - 3 * np.log1p(np.arange(10_000))
    assert sum(first_firing(each) < math.inf for each in curves) <= 2


@pytest.mark.parametrize("name", ["gpt2", "spike", "drift", "calm", "wmt", "deepspeech", "llama"])
def test_it_leaves_little_to_gain_on_a_real_run(data, name):
    values = real_log(data, name).values
    width = len(values) // 100
    smooth = np.convolve(values, np.ones(width) / width, "valid")
    left = [smooth[at - width] - smooth[at - width :].min() for at in firings(Plateau(), values)]
    assert max(left, default=0) <= 0.03


def test_it_fires_once_a_real_run_is_held_at_its_last_level(data):
    values = real_log(data, "gpt2").values
    held = np.random.default_rng(0).choice(values[-1000:], len(values))
    assert 18_000 < first_firing(np.concatenate([values, held])) < 1.4 * len(values)


def test_a_spike_that_fools_trend_on_a_real_run_does_not_fool_it(data):
    values = real_log(data, "gpt2").values
    spiked = values + bump(len(values), 4000, 1.0, 100)
    assert 4000 < firings(Trend(1000), spiked)[0] < 4200
    assert first_firing(spiked) > 18_000


@pytest.mark.parametrize("at", [1000, 4000])
@pytest.mark.parametrize(("height", "decay"), [(20, 100), (20, 500), (1000, 30)])
def test_a_spike_and_its_recovery_are_not_a_plateau(at, height, decay):
    curves = flattening("Gaussian", 20, 10_000, 20_000, 5, seed=1) + bump(20_000, at, height, decay)
    assert all(10_000 < first_firing(each) < 20_000 for each in curves)


@pytest.mark.parametrize(("a", "b"), [(1e-200, 0), (1e200, 0), (3, -1e4), (1e-3, 50)])
@pytest.mark.parametrize("kind", NOISES)
def test_scale_and_offset_change_no_verdict(kind, a, b):
    values = flattening(kind, 20, 1000, 6000, 1, seed=2)[0]
    assert firings(Plateau(), a * values + b) == firings(Plateau(), values) != []


@pytest.mark.parametrize(("a", "b"), [(1, 0), (0.1, 0.7), (1e-9, -3)])
def test_a_curve_with_no_noise_fires_once_a_quarter_of_it_is_level(a, b):
    values = a * np.maximum(3000 - np.arange(6000), 0) + b
    assert first_firing(values) == pytest.approx(4000, rel=0.02)


def test_mode_max_mirrors_mode_min():
    values = flattening("spiky", 20, 500, 3000, 1, seed=3)[0]
    assert firings(Plateau(mode="max"), -values) == firings(Plateau(), values) != []


def test_a_loss_that_never_fell_is_level_after_a_long_wait():
    assert 10_000 <= first_firing(noise("Gaussian", 30_000, seed=4)) < 20_000
    assert 10_000 <= first_firing(np.full(30_000, 0.1)) < 10_200


def test_a_lasting_rise_fires_it():
    values = np.abs(np.arange(4000) - 1000) / 10 + noise("Gaussian", 4000, seed=5)
    assert 1000 < first_firing(values) < 2000


def test_a_stage_with_no_fall_lasts_as_long_as_the_one_before():
    first, second = firings(Plateau(), np.maximum(1000 - np.arange(3000), 0))
    assert second == pytest.approx(2 * first, rel=0.02)


def test_each_stage_has_its_own_time_scale():
    values = flattening("Gaussian", 20, 6000, 10_000, 1, seed=6)[0]
    end = first_firing(values) + 1
    later = flattening("Gaussian", 20, 300, 600, 1, seed=7)[0] - 20
    assert 300 < firings(Plateau(), np.concatenate([values[:end], later]))[1] - end < 450


def test_a_rule_cuts_where_it_fires_alone():
    values = flattening("Gaussian", 20, 500, 3000, 1, seed=9)[0]
    c = Controller(1, Rule(Plateau(), Cut(0.5)))
    for value in values:
        c.advance(value)
    assert [event.step - 1 for event in c.events] == firings(Plateau(), values) != []


def test_a_rise_of_the_rate_starts_the_stage_afresh():
    c = Controller(pace.piecewise([(0, 0.1), (500, 1)]), Rule(Plateau(), Cut(0.5)))
    for step in range(700):
        c.advance(max(200 - step, 0))
    assert (c.events, c.rules[0].detector.stage) == ([], 200)


def test_cycles_too_short_for_it_are_reported():
    c = Controller(pace.sgdr(1, 0, 50, growth=1), Rule(Plateau(), Cut(0.5)))
    with pytest.warns(Warning, match="cannot fire.*128 values"):
        for _ in range(1000):
            c.advance(1.0)


def test_non_finite_values_are_left_out():
    values, plateau = flattening("Gaussian", 20, 300, 600, 1, seed=10)[0], Plateau()
    holed = np.insert(values, [0, 50, 200], [math.nan, math.inf, -math.inf])
    assert firings(plateau, holed) == [first_firing(values) + 3]
    assert plateau.skipped == 3


def test_its_state_does_not_grow_with_the_run():
    plateau = Plateau()
    plateau.scan(-np.arange(10**6))
    assert plateau.stage == 10**6
    assert len(repr(plateau.state_dict())) < 4000
