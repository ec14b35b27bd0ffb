"""What Spike and Divergence both take for trouble, and what they both let pass."""

import json
import math

import numpy as np
import pytest
from curves import bump, firings, healthy, noise
from numpy_runs import POLICY_LOSSES, Policy, memorise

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
    values, c = healthy("Gaussian", 3000, 0) + bump(3000, 2020, 1, 200), Controller(1, Rule(kind()))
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


def test_a_real_run_that_memorises_and_forgets_in_each_epoch_is_no_trouble():
    values, divergence = memorise(8000, 0.2), Divergence()
    assert values[450:500].mean() > 1.1 * values[250:300].mean()  # Within the second epoch.
    for value in values:
        assert not divergence.update(value)
        assert divergence.trouble_since is None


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


@both
@pytest.mark.parametrize("schedule", RESTARTS[::2])
def test_a_scan_with_the_rates_fires_as_a_rule_does(kind, schedule):
    values = restarting(schedule, 8000) + bump(8000, 6500, 7, math.inf)
    fired = kind().scan(values, [schedule(step) for step in range(8000)])
    assert np.flatnonzero(fired).tolist() == alarms(kind, schedule, values) != []


@pytest.mark.parametrize("detector", [pace.Plateau(), pace.Trend(200)])
def test_a_scan_starts_afresh_at_a_rise_of_the_rate(detector):
    values = [max(1000 - step, 0) for step in range(2000)]
    assert not detector.scan(values, rates=range(2000)).any()
    detector.reset()
    assert detector.scan(values, rates=range(2000, 0, -1)).any()


@pytest.mark.parametrize("rates", [[1], [1, 1, 1], [1, NAN], [1, -1], [1, math.inf]])
def test_a_scan_refuses_bad_rates_and_takes_no_value(rates):
    detector = Divergence()
    with pytest.raises(ValueError, match=r"scan: .*rate"):
        detector.scan([1, 2], rates)
    assert detector.state_dict() == Divergence().state_dict()


@both
def test_it_is_in_an_episode_from_its_firing_to_the_recovery(kind):
    detector, values = kind(), healthy("Gaussian", 800, 0)
    values[400:440] += 6
    states = []
    for part in np.split(values, [400, 440]):
        detector.scan(part)
        states.append(detector.in_episode)
    assert states == [False, True, False]


def grpo_log(data, name):
    history = json.loads((data / "trl-grpo-trainer-state.json").read_text())["log_history"]
    return np.array([entry[name] for entry in history if name in entry])


@both
def test_a_real_grpo_log_is_no_trouble(kind, data):
    assert firings(kind(), grpo_log(data, "loss")) == []
    assert firings(kind(mode="max"), grpo_log(data, "reward")) == []


@pytest.mark.parametrize("loss", POLICY_LOSSES)
@pytest.mark.parametrize("seed", [0, 1])
def test_a_real_policy_gradient_run_is_no_trouble_until_it_turns_nan(loss, seed):
    policy = Policy(loss, seed)
    values = [policy(0.02) for _ in range(1000)]
    assert policy.reward > 0.9
    assert firings(Spike(), values + [NAN] * 9) == []
    divergence = Divergence()
    assert (firings(divergence, values + [NAN] * 9), divergence.onset) == ([1004], 1000)


@both
@pytest.mark.parametrize("first", [0, -0.0, 3e-9, -3e-9, 2e-5])
def test_a_loss_that_opens_at_about_0_may_rise_and_jump(kind, first):
    values = np.arange(2000) * 1e-5 * np.exp(noise("Gaussian", 2000, 0)) + bump(2000, 900, 50, 20)
    values[0] = first
    assert firings(kind(), values) == []


@both
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_value_that_improved_from_0_and_then_collapses_is_trouble(kind, mode):
    reward = np.minimum(np.arange(1000) / 400, 1) * (np.arange(1000) < 700)
    reward[1:] += 0.03 * noise("Gaussian", 999, 0)
    [at] = firings(kind(mode=mode), reward if mode == "max" else -reward)
    assert 700 < at < 740


@both
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_loss_that_has_fallen_is_judged_alike_in_any_unit(kind, unit):
    values = healthy("Gaussian", 1000, 0) + bump(1000, 400, 6, math.inf)
    assert firings(kind(), unit * values) == firings(kind(), values) != []
