"""What Spike and Divergence both take for trouble, and what they both let pass."""

import math

import numpy as np
import pytest
from curves import bump, firings, healthy, noise

import paceline as pace
from paceline import Controller, Divergence, Rewarm, Rule, Spike

NAN = math.nan
both = pytest.mark.parametrize("kind", [Spike, Divergence])


def alarms(kind, schedule, values):
    """The updates whose losses fired a rule."""
    c = Controller(schedule, Rule(kind()))
    for value in values:
        c.advance(value)
    return [event.step - 1 for event in c.events if event.kind != "nonfinite"]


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
