"""Divergence, on real logs and on generated curves; and what it shares with Spike."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
from curves import NOISES, bump, firings, healthy, noise, real_log, vanishing
from hypothesis import given, strategies as st

import paceline as pace
from paceline import Controller, Cut, Divergence, Plateau, Rewarm, Rollback, Rule, Spike
from paceline._core import Reins

NAN = math.nan
both = pytest.mark.parametrize("kind", [Spike, Divergence])
all_three = pytest.mark.parametrize("kind", [Plateau, Spike, Divergence])


def episodes(values, **options):
    """Each firing, with its onset."""
    divergence = Divergence(**options)
    return [(at, divergence.onset) for at, value in enumerate(values) if divergence.update(value)]


def logged_episodes(data, name):
    steps, values = real_log(data, name)
    return [(steps[at], steps[onset]) for at, onset in episodes(values)]


def alarms(kind, schedule, values):
    """The updates whose losses fired a rule."""
    c = Controller(schedule, Rule(kind()))
    for value in values:
        c.advance(value)
    return [event.step - 1 for event in c.events if event.kind != "nonfinite"]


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


def test_a_run_that_lives_on_after_a_mild_rise_can_still_die():
    values = healthy("Gaussian", 6000, 0) + bump(6000, 3000, 1, math.inf)
    values[5000:] = NAN
    assert episodes(values)[1:] == [(5004, 5000)]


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


def test_a_plunge_that_opens_with_a_shock_needs_no_steady_level():
    for seed in range(20):
        values = np.maximum(vanishing(600, seed), 1e-3)
        values[300:303], values[303:330], values[330:] = 14, 0, 2.3
        [(_, onset)] = episodes(values)
        assert 280 <= onset <= 300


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
    rates = []
    for _ in range(7):
        Reins(c).skip(NAN)
        rates.append(c.rate)
    assert rates == [1, 1, 1, 1, 0.5, 0.5, 0.5]


@both
def test_the_onset_counts_every_value_and_outlasts_the_firing(kind):
    values = healthy("Gaussian", 500, 0) + bump(500, 400, 6, math.inf)
    values[::2], detector = NAN, kind()
    detector.scan(values[:400])
    assert detector.onset is None
    assert detector.scan(values[400:]).sum() == 1
    assert 385 <= detector.onset <= 401
    detector.reset()
    assert detector.state_dict() == kind().state_dict()


def restarting(schedule, length):
    """A loss that follows the rate, after a lag, as real ones do."""
    rates = np.array([schedule(step) for step in range(length)])
    lagged = np.convolve(rates / rates.max(), np.full(10, 0.1))[:length]
    return healthy("Gaussian", length, 0) + 1.5 * lagged


RESTARTS = [
    pace.sgdr(0.1, 0, 1000, growth=2),
    pace.sgdr(0.1, 0, 700, growth=1),
    pace.repeat(pace.cosine(0.1, 0, 3000, warmup=100), 3000),
]


@both
@pytest.mark.parametrize("schedule", RESTARTS)
def test_a_warm_restart_is_no_trouble_though_the_same_losses_at_one_rate_are(kind, schedule):
    values = restarting(schedule, 8000)
    assert alarms(kind, schedule, values) == []
    assert alarms(Divergence, 0.1, values) != []


@both
@pytest.mark.parametrize("after", [5, 400])
def test_a_blow_up_after_a_warm_restart_is_caught(kind, after):
    values = restarting(RESTARTS[0], 4500) + bump(4500, 3000 + after, 7, math.inf)
    [at] = alarms(kind, RESTARTS[0], values)
    assert 0 < at - 3000 - after < 300


@both
def test_the_bump_of_a_rewarm_is_no_trouble(kind):
    values, c = healthy("Gaussian", 3000, 0) + bump(3000, 2020, 1, 500), Controller(1, Rule(kind()))
    for update, value in enumerate(values):
        if update == 2000:
            c.apply(Rewarm(100))
        c.advance(value)
    assert [event.kind for event in c.events] == ["rewarm"]
    assert firings(kind(), values) != []


@both
def test_a_blow_up_in_a_warm_up_is_caught(kind):
    values = healthy("Gaussian", 1000, 0) + bump(1000, 400, 2, math.inf)
    [at] = alarms(kind, pace.warmup(0.1, 1000), values)
    assert 400 < at < 450


@both
@pytest.mark.parametrize("epoch", [50, 500])
def test_an_epochs_boundary_is_no_trouble(kind, epoch):
    # The loss drops as seen data comes round, and creeps back up. The short last batch is odd.
    steps = np.arange(10 * epoch)
    creep = 0.08 * (steps % epoch) / epoch * (steps >= epoch)
    values = 3 * 0.85 ** (steps // epoch) * (1 + creep)
    values[epoch - 1 :: epoch] *= 3
    assert firings(kind(), values + 0.03 * noise("Gaussian", len(steps), 0)) == []


def train_digits(schedule, corrupt=()):
    """The losses of a real network, with one hidden layer, under SGD with momentum."""
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.125, (64, 64)), rng.normal(0, 0.125, (64, 10))]
    speeds, losses = [0, 0], []
    for step in range(1500):
        rows = rng.integers(len(x), size=32)
        inputs, labels = x[rows] / 16, rng.integers(10, size=32) if step in corrupt else y[rows]
        hidden = np.maximum(inputs @ weights[0], 0)
        logits = hidden @ weights[1]
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        losses.append(-logits[np.arange(32), labels].mean())
        error = (np.exp(logits) - np.eye(10)[labels]) / 32
        slopes = inputs.T @ (error @ weights[1].T * (hidden > 0)), hidden.T @ error
        speeds = [0.9 * speed + slope for speed, slope in zip(speeds, slopes, strict=True)]
        weights = [w - schedule(step) * speed for w, speed in zip(weights, speeds, strict=True)]
    return losses


def test_a_real_network_fires_neither_under_sgdr_and_both_on_corrupt_batches():
    schedule = pace.sgdr(0.15, 0, 200, growth=2)
    sound, corrupted = train_digits(schedule), train_digits(schedule, range(900, 1000))
    assert alarms(Spike, schedule, sound) == alarms(Divergence, schedule, sound) == []
    assert alarms(Spike, schedule, corrupted) == [902]
    [at] = alarms(Divergence, schedule, corrupted)
    assert 900 < at < 1000


@pytest.mark.parametrize("factor", [10, 30])
def test_a_real_network_whose_peak_is_far_too_high_fires_it(factor):
    schedule = pace.cosine(0.15 * factor, 0, 1500, warmup=150)
    assert alarms(Divergence, schedule, train_digits(schedule))[0] < 400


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
