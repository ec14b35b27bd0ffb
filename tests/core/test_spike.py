"""Spike, on real logs and on generated curves."""

import math

import numpy as np
import pytest
from curves import NOISES, bump, firings, healthy, noise, real_log, vanishing

from paceline import Spike


def episodes(values, **options):
    """Each firing, with its onset."""
    spike = Spike(**options)
    return [(at, spike.onset) for at, value in enumerate(values) if spike.update(value)]


def logged_episodes(data, name):
    steps, values = real_log(data, name)
    return [(steps[at], steps[onset]) for at, onset in episodes(values)]


def test_it_fires_once_on_pythias_spike_and_no_later_than_mean_plus_six_sigma(data):
    [(at, onset)] = logged_episodes(data, "spike")
    assert 1300 <= onset <= 1310 < at <= 1318


def test_it_fires_on_wmts_two_lasting_spikes_and_not_on_its_one_high_value(data):
    assert logged_episodes(data, "wmt") == [(27_000, 26_800), (43_100, 42_900)]


@pytest.mark.parametrize("name", ["calm", "gpt2", "lightning"])
def test_it_is_quiet_on_a_sound_real_run(data, name):
    assert logged_episodes(data, name) == []


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("decay", [10, 100, 2000])
def test_it_fires_once_per_spike_at_its_third_value(kind, decay):
    values = healthy(kind, 20_000, 0) + bump(20_000, 1000, 2, decay) + bump(20_000, 9000, 2, decay)
    found = episodes(values)
    assert [at for at, _ in found] == [1002, 9002]
    assert all(at - 30 < onset <= at - 2 for at, onset in found)


def test_the_onset_of_a_gradual_rise_is_near_its_foot():
    values = healthy("Gaussian", 2020, 0)
    values[2000:] += 0.1 * np.arange(20)
    [(at, onset)] = episodes(values)
    assert 1998 <= onset <= 2003 < at


def test_a_jump_that_lasts_is_one_episode_and_hides_no_later_one():
    values = healthy("Gaussian", 3000, 0) + bump(3000, 1000, 2, math.inf) + bump(3000, 2000, 4, 20)
    assert firings(Spike(), values) == [1002, 2002]


@pytest.mark.parametrize("odd", [9.0, 1e308, -1e308])
@pytest.mark.parametrize("at", [0, 5, 500, 511])
def test_one_odd_batch_neither_fires_it_nor_blinds_it(odd, at):
    values = healthy("Gaussian", 700, 0) + bump(700, 540, 2, 20)
    values[at] = odd
    assert firings(Spike(), values) == [542]


def test_two_high_values_are_not_enough():
    assert firings(Spike(), [2.0] * 50 + [9.0] * 2 + [2.0] * 50) == []


def test_a_rise_that_is_small_for_the_level_is_no_spike_however_little_the_noise():
    assert firings(Spike(), [2.0] * 50 + [2.08] * 20) == []
    assert firings(Spike(), [2.0] * 50 + [2.12] * 20) == [52]


def test_an_overflow_carries_on_a_jump_but_does_not_begin_one():
    assert episodes([2.0] * 50 + [1e30, math.inf, math.nan]) == [(52, 50)]
    assert episodes([2.0] * 50 + [math.nan] * 20) == []


@pytest.mark.parametrize("kind", NOISES)
def test_noise_alone_seldom_fires_it(kind):
    assert sum(bool(firings(Spike(), healthy(kind, 5000, seed))) for seed in range(100)) <= 3


@pytest.mark.parametrize("length", [500, 5000])
def test_a_loss_near_zero_fires_it_only_when_much_is_undone(length):
    at = length * 4 // 5
    for seed in range(30):
        assert firings(Spike(), vanishing(length, seed) + bump(length, at, 2, 20)) == [at + 2]


def test_negative_values_and_mode_max_work_alike():
    values = noise("Gaussian", 500, 0) - 50 + bump(500, 300, 30, 20)
    assert episodes(-values, mode="max") == episodes(values) == [(302, 300)]
