import copy
import json
import math
import pickle

import numpy as np
import pytest
import strategies
from hypothesis import given, strategies as st
from pytest import approx

import paceline as pace

NAN, INF = math.nan, math.inf


def verdicts(detector, values):
    extra = [1.0] if isinstance(detector, pace.Tiered) else []
    return [detector.update(value, *extra) for value in values]


def test_after_ten_million_values_a_trend_agrees_with_a_fresh_one():
    rng = np.random.default_rng(0)
    values = 1e3 + rng.standard_normal(10**7)
    values[: -(10**4) : 10**5] = 1e30
    old, fresh = pace.Trend(501), pace.Trend(501)
    expected = fresh.scan(values[-9000:])[500:]
    assert 0 < expected.mean() < 1
    assert np.array_equal(old.scan(values)[-8500:], expected)
    assert old.slope == approx(fresh.slope, rel=1e-9)


def test_a_trend_reports_its_slope_and_length():
    values = np.random.default_rng(1).standard_normal(130).cumsum()
    for mode in "min", "max":
        trend = pace.Trend(50, mode=mode)
        assert (len(trend), trend.slope, trend.probability_of_decrease) == (0, 0, 0.5)
        trend.scan(values)
        assert len(trend) == 50
        assert trend.slope == approx(np.polyfit(range(50), values[-50:], 1)[0], rel=1e-12)


def test_a_history_starts_empty():
    falling = np.linspace(1, 0.999, 500)
    assert not pace.Trend(500).scan(falling).any()
    assert pace.Trend(501, trim=0).scan([0, *falling])[-1]


def test_a_nan_after_rising_losses_is_still_no_decrease():
    trend = pace.Trend(100)
    assert trend.scan(range(100))[-1]
    assert verdicts(trend, [NAN, INF, -INF]) == [False] * 3
    assert (trend.steps_without_decrease(), trend.skipped, len(trend)) == (100, 3, 100)


def test_values_at_the_ends_of_the_float_range_leave_no_trace():
    values = np.random.default_rng(2).standard_normal(400)
    trend = pace.Trend(40)
    trend.scan([1.7976931348623157e308, -1.7976931348623157e308, 5e-324, 0.0, -0.0] * 30)
    assert np.array_equal(trend.scan(values)[40:], pace.Trend(40).scan(values)[40:])


def test_patience_counts_failures_in_a_row():
    assert verdicts(pace.Patience(2), [3, 3, 2, 2, NAN, 5, 1]) == [0, 0, 0, 0, 1, 1, 0]
    assert verdicts(pace.Patience(1, atol=0.5), [3, 2.5, 2.25]) == [0, 1, 0]
    assert verdicts(pace.Patience(1, rtol=0.5), [-2, -3, -3.5]) == [0, 1, 0]
    assert verdicts(pace.Patience(1), [-INF, 1, 0]) == [1, 0, 0]


@given(st.lists(st.integers(0, 6), max_size=60), st.integers(1, 7), st.sampled_from([0, 1.5]))
def test_last_k_follows_its_definition(values, k, threshold):
    expected = [
        end >= k and min(values[end - k : end]) >= values[end - k] - threshold
        for end in range(1, len(values) + 1)
    ]
    assert verdicts(pace.LastK(k, threshold), values) == expected


@pytest.mark.parametrize(
    ("previous", "value", "rate", "fires"),
    [
        (0.4, 0.39, 1e-4, True),
        (0.4, 0.38, 1e-4, False),
        (0.5, 0.5, 1e-4, False),
        (0.4, 0.39, 2e-5, False),
        (0.14, 0.135, 2e-5, True),
        (0.09, 0.088, 1e-5, True),
        (0.09, 0.088, 5e-6, False),
    ],
)
def test_tiered_has_the_mac_networks_tiers(previous, value, rate, fires):
    tiered = pace.Tiered()
    assert not tiered.update(previous, rate)
    assert not tiered.update(NAN, rate)
    assert (tiered.update(value, rate=rate), tiered.skipped) == (fires, 1)


def test_non_finite_counts_a_run():
    assert verdicts(pace.NonFinite(2), [NAN, 1, INF, NAN, NAN, 1]) == [0, 0, 0, 1, 1, 0]


@given(st.lists(strategies.losses, max_size=60))
def test_max_mode_mirrors_min_mode(values):
    for low, high in [
        (pace.Trend(9), pace.Trend(9, mode="max")),
        (pace.Patience(2, rtol=0.1), pace.Patience(2, rtol=0.1, mode="max")),
        (pace.LastK(3, 0.2), pace.LastK(3, 0.2, mode="max")),
        (pace.Tiered([(0.1, 1, 0)]), pace.Tiered([(0.1, -1, 0)], mode="max")),
    ]:
        assert verdicts(low, values) == verdicts(high, [-value for value in values])


@given(strategies.detectors, st.integers(0, 2**32), st.integers(0, 150))
def test_saving_restoring_and_resetting_leave_no_difference(detector, seed, stop):
    values = np.random.default_rng(seed).choice([NAN, *np.linspace(-1, 1, 23)], 200)
    unused, loaded, used = copy.copy(detector), copy.copy(detector), copy.copy(detector)
    expected = verdicts(unused, values)
    verdicts(used, values[:stop])
    verdicts(loaded, values[::-1])
    loaded.load_state_dict(json.loads(json.dumps(used.state_dict(), allow_nan=False)))
    for twin in loaded, pickle.loads(pickle.dumps(used, 0)), copy.deepcopy(used):
        assert verdicts(twin, values[stop:]) == expected[stop:]
        assert twin.state_dict() == unused.state_dict()
        assert getattr(twin, "slope", 0) == getattr(unused, "slope", 0)
    used.reset()
    assert used.state_dict() == detector.state_dict()
    assert verdicts(used, values) == expected


def test_the_state_of_another_detector_is_refused():
    with pytest.raises(ValueError, match=r"must be that of Trend\(6\), got Trend\(5\)"):
        pace.Trend(6).load_state_dict(pace.Trend(5).state_dict())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Trend(2)", "window must be at least 3, got 2"),
        ("Trend(10**7 + 1)", "window must be at most 10000000"),
        ("Trend(10**30)", "window must"),
        ("Trend(5.5)", "window must be a whole number, got 5.5"),
        ("Trend(5, confidence=0.5)", "confidence must be above 0.5 and below 1, got 0.5"),
        ("Trend(5, trim=1.5)", "trim must be from 0 to 1, got 1.5"),
        ("Trend(5, mode='auto')", "mode must be 'min' or 'max', got 'auto'"),
        ("Trend(5).scan([[1.0]] * __import__('numpy').ones(1))", "one dimension"),
        ("Patience(0)", "patience must be at least 1, got 0"),
        ("Patience(1, atol=-1)", "atol must be at least 0, got -1"),
        ("LastK(0)", "k must be at least 1"),
        ("Tiered([])", "number of tiers must be at least 1"),
        ("Tiered([(1, 2)])", r"must be \(drop, loss, rate\), got 2 items"),
        ("NonFinite(0)", "count must be at least 1"),
        ("probability_that_sequence_is_increasing([1, 2])", "at least 3 values, got 2"),
        ("count_steps_without_decrease([1], 1)", "probability_of_decrease must be above 0.5"),
    ],
)
def test_a_bad_argument_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        eval(text, dict(vars(pace)))
