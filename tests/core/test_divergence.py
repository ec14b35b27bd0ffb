"""Divergence, on real logs and on generated curves."""

import math

import numpy as np
import pytest
from curves import NOISES, bump, firings, healthy, noise, real_log, vanishing

from paceline import Controller, Cut, Divergence, Rollback, Rule
from paceline._core import Stepper

NAN = math.nan


def episodes(values, **options):
    """Each firing, with its onset."""
    divergence = Divergence(**options)
    return [(at, divergence.onset) for at, value in enumerate(values) if divergence.update(value)]


def logged_episodes(data, name):
    steps, values = real_log(data, name)
    return [(steps[at], steps[onset]) for at, onset in episodes(values)]


def test_it_fires_once_on_the_llama_run(data):
    [(at, onset)] = logged_episodes(data, "llama")
    assert 400 <= onset <= 1000 < at <= 2500


def test_it_fires_on_pythias_drift(data):
    at, onset = logged_episodes(data, "drift")[0]
    assert 50_000 <= onset <= 52_000 < at <= 56_000


@pytest.mark.parametrize("name", ["spike", "wmt", "calm", "gpt2", "lightning"])
def test_it_is_quiet_on_a_real_run_that_is_sound_or_recovers(data, name):
    assert logged_episodes(data, name) == []


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("at", [200, 2000, 20_000])
def test_a_lasting_jump_fires_it_once_within_a_tenth_of_the_run(kind, at):
    [(fired, onset)] = episodes(healthy(kind, 2 * at, 0) + bump(2 * at, at, 3, math.inf))
    assert 0.93 * at <= onset <= at < fired <= 1.12 * at


@pytest.mark.parametrize("kind", NOISES)
def test_a_slow_drift_fires_it_once_with_an_onset_near_its_foot(kind):
    values = healthy(kind, 20_000, 0) + np.maximum(np.arange(20_000) - 10_000, 0) / 2000
    [(at, onset)] = episodes(values)
    assert 9500 <= onset <= 10_300 < at < 12_000


@pytest.mark.parametrize(("at", "height", "decay"), [(1300, 3, 15), (4000, 1, 100), (4000, 50, 30)])
def test_a_spike_that_passes_is_not_divergence(at, height, decay):
    assert episodes(healthy("Gaussian", 8000, 0) + bump(8000, at, height, decay)) == []


def test_a_collapse_fires_it_sooner_than_a_mild_rise():
    [[mild], [collapse]] = (
        firings(Divergence(), healthy("Gaussian", 9000, 0) + bump(9000, 7500, height, math.inf))
        for height in (1, 8)
    )
    assert 7500 < collapse < mild


def test_a_second_rise_after_a_recovery_is_a_new_episode():
    values = healthy("Gaussian", 6000, 0)
    values[1000:1500] += 3
    values[4000:] += 3
    [(_, first), (_, second)] = episodes(values)
    assert (950 < first <= 1000, 3900 < second <= 4000) == (True, True)


def test_a_run_that_dies_in_an_episode_stays_in_it():
    values = healthy("Gaussian", 6000, 0) + bump(6000, 3000, 1, math.inf)
    values[5000:] = NAN
    divergence = Divergence()
    assert (len(firings(divergence, values)), divergence.in_episode) == (1, True)


@pytest.mark.parametrize("bad", [NAN, math.inf, -math.inf])
@pytest.mark.parametrize("at", [0, 4, 30, 5000])
def test_values_that_stay_non_finite_fire_it_once_at_the_fifth(bad, at):
    assert episodes([*healthy("Gaussian", at, 0), *[bad] * 500]) == [(at + 4, at)]


def test_scattered_non_finite_values_do_not_fire_it():
    values = healthy("Gaussian", 1000, 0)
    values[np.arange(1000) % 50 < 4] = NAN
    assert episodes(values) == []


def test_the_onset_of_an_overflow_is_where_the_loss_began_to_grow():
    [(_, onset)] = episodes([*healthy("Gaussian", 300, 0), *10.0 ** np.arange(1, 9), *[NAN] * 9])
    assert 290 <= onset <= 300


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("low", [0, 0.5])
@pytest.mark.parametrize("at", [500, 10_000])
def test_a_plunge_just_before_the_rise_is_part_of_the_trouble(kind, low, at):
    values = healthy(kind, 2 * at, 0) + bump(2 * at, at, 4, math.inf)
    values[at : at + at // 16] = low
    [(_, onset)] = episodes(values)
    assert 0.93 * at <= onset <= at


def test_a_loss_that_always_fell_fast_has_not_plunged():
    [(_, onset)] = episodes([*0.98 ** np.arange(500), *[1.0] * 200])
    assert 480 <= onset <= 500


def rollbacks(values, factor=0.5):
    """The step and the onset of each."""
    c, found = Controller(1, Rule(Divergence(), Rollback(factor))), []
    for value in values:
        c.advance(value)
        if (onset := c.take_rollback()) is not None:
            found.append((c.step, onset))
    return found


@pytest.mark.parametrize("kind", NOISES)
def test_a_model_that_dies_again_after_a_rollback_is_rolled_back_again(kind):
    dead = 11 + 0.05 * noise(kind, 300, 1)
    values = [*healthy(kind, 100, 0), *[NAN] * 5, *dead, *healthy(kind, 3000, 2)]
    first, *again = rollbacks(values)
    assert first == (105, 100)
    assert [onset for _, onset in again] == [105, again[0][0]]  # Each since the one before.
    assert again[-1][0] < 105 + len(dead)


def test_a_run_that_never_learned_is_rolled_back_until_it_is_no_worse_than_untrained():
    untrained = 2.3 + 0.02 * noise("Gaussian", 3000, 0)
    start = [*untrained[:60], *[NAN] * 5]
    assert len(rollbacks([*start, *untrained])) == 1
    assert len(rollbacks([*start, *untrained[:40] + 1, *untrained])) == 2


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("speed", [1, 0.5, 0.05])
def test_restored_weights_have_time_to_learn_again_from_the_start(kind, speed):
    def curve(steps):
        return 3 + 8 / (1 + np.exp((steps - 200) / 30)) + 0.05 * noise(kind, len(steps), 0)

    values = [*curve(np.arange(400)), *[NAN] * 5, *curve(speed * np.arange(9000))]
    assert rollbacks(values, speed) == [(405, 400)]


@pytest.mark.parametrize("start", [[], [*healthy("Gaussian", 60, 1), *[NAN] * 5]])
def test_a_lasting_change_to_data_that_cannot_be_learned_costs_one_rollback(start):
    values = [*start, *healthy("Gaussian", 700, 0), *10.5 + 0.05 * noise("Gaussian", 3000, 0)]
    assert len(rollbacks(values)) == 1 + bool(start)


def test_bad_data_that_outlasts_a_rollback_and_kills_the_model_costs_another():
    dead = 8 + 0.05 * noise("Gaussian", 100, 0)
    values = [
        *healthy("Gaussian", 1000, 0),
        *[500.0] * 60,
        *dead,
        *healthy("Gaussian", 3000, 1)[1000:],
    ]
    (first_at, _), (_, second_onset) = rollbacks(values)[:2]
    assert 1000 < first_at == second_onset < 1060


def test_a_loss_that_is_wild_from_its_second_value_fires_it():
    [(at, onset)] = episodes([2.3, *np.exp(8 + 2 * noise("Gaussian", 300, 0))])
    assert (at < 50, onset) == (True, 0)


@pytest.mark.parametrize("kind", NOISES)
def test_noise_alone_does_not_fire_it(kind):
    assert not any(firings(Divergence(), healthy(kind, 5000, seed)) for seed in range(100))


def test_noise_that_grows_as_the_model_starts_to_learn_does_not_fire_it():
    learned = 1 / (1 + np.exp((100 - np.arange(400)) / 15))
    curves = (
        1.6 - 0.5 * learned + (0.01 + 0.2 * learned) * noise("Gaussian", 400, seed)
        for seed in range(300)
    )
    assert sum(bool(firings(Divergence(), values)) for values in curves) <= 3


@pytest.mark.parametrize("length", [500, 5000])
def test_a_loss_near_zero_fires_it_only_when_much_is_undone(length):
    at = length * 4 // 5
    for seed in range(30):
        values = vanishing(length, seed) + bump(length, at // 2, 0.03, math.inf)
        [fired] = firings(Divergence(), values + bump(length, at, 2, math.inf))
        assert fired > at


def test_negative_values_and_mode_max_work_alike():
    values = healthy("Gaussian", 2000, 0) - 20 + bump(2000, 1000, 3, math.inf)
    assert episodes(-values, mode="max") == episodes(values) != []


@pytest.mark.parametrize("tail", [[NAN], [50.0], [1e3, 1e30, 1e308, math.inf], [40.0, 900.0, 70.0]])
def test_a_dead_run_is_cut_once(tail):
    c = Controller(1, Rule(Divergence(), Cut(0.5)))
    for value in [*healthy("Gaussian", 500, 0), *np.repeat(tail, 2)] + tail * 3000:
        c.advance(value)
    assert c.rate == 0.5


def test_it_sees_the_losses_of_skipped_updates():
    c = Controller(1, Rule(Divergence(), Cut(0.5)))
    stepper, rates = Stepper(c, lambda: None, float), []
    stepper.set_slots(0, (), (), (), False)
    for _ in range(7):
        stepper.step(NAN, skipped=True)
        rates.append(c.rate)
    assert rates == [1, 1, 1, 1, 0.5, 0.5, 0.5]


def test_a_jump_that_is_coming_back_has_twice_as_long_unless_the_rate_is_rising():
    values = healthy("Gaussian", 3000, 0) + bump(3000, 2000, 2, math.inf) + bump(3000, 2000, 3, 40)
    [waited], [in_warm_up] = (
        np.flatnonzero(Divergence().scan(values, rates)) for rates in (None, range(3000))
    )
    assert 2000 < in_warm_up < 2150 < waited < 2300
