"""The speed and the memory of Trend and of the drop-ins for dlib's functions, beside dlib's."""

import collections
import gc
import time
import timeit

import dlib
import numpy as np
import pytest
from measuring import BOTH_COUNTS, DLIB, Side, allocated_bytes, curve, duration

import paceline as pace

DLIB_COUNTS = BOTH_COUNTS.format("dlib")  # It reads the window from the list `held`.
MAX_BYTES_PER_VALUE = 200


def full_trend(window: int, values: list[float]) -> pace.Trend:
    """A Trend that has taken all the values. Its last verdict is checked against dlib's."""
    trend = pace.Trend(window)
    last_verdict = trend.scan(values)[-1]
    dlib_counts = eval(DLIB_COUNTS, {"dlib": dlib, "held": values[-window:]})
    assert last_verdict == (dlib_counts == (window, window))
    return trend


def chunks(values: list[float], size: int) -> list[list[float]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


@pytest.mark.parametrize(
    ("kind", "window", "faster"),
    [
        ("flat noise", 501, 850),
        ("bfloat16 ties", 501, 200),
        ("falling", 501, 600),
        ("flat noise", 20_001, 7000),
        ("bfloat16 ties", 20_001, None),
        ("flat noise", 100, None),
        ("flat noise", 10_000, None),
        ("flat noise", 10**6, None),
    ],
)
def test_an_update_beside_dlib(race, kind, window, faster):
    # The curve is longer than the window, so the value that leaves is not the one that enters.
    values = curve(kind, 50_000 + window)
    trend = full_trend(window, values)
    names = {"trend": trend, "values": values, "dlib": dlib, "held": values[-window:]}
    ours = Side("for value in values: trend.update(value)", units=len(values))
    theirs = Side(DLIB_COUNTS, runs=50_000 // window + 1)
    work = f"Trend.update, window {window:,}, {kind}"
    rounds = 31 if window < 10**6 else 7
    race(work, DLIB, ours, theirs, names, rounds=rounds, faster=faster)


def test_a_quantile_that_swings_across_ties_beside_flat_noise(race):
    # A tenth of the values are high, so the trimmed quantile keeps moving between two tied values.
    swinging = ([2.0] + [1.0] * 9) * 15_000
    flat = curve("flat noise", 150_000)
    names = {
        "ours": full_trend(100_001, swinging),
        "theirs": full_trend(100_001, flat),
        "swinging": swinging,
        "flat": flat,
    }
    ours = Side("for value in swinging: ours.update(value)", units=len(swinging))
    theirs = Side("for value in flat: theirs.update(value)", units=len(flat))
    work = "Trend.update, window 100,001, every tenth value high"
    race(work, "flat noise", ours, theirs, names, rounds=7, at_most=4)


@pytest.mark.parametrize("kind", ["flat noise", "falling"])
def test_a_scan_beside_updates(race, kind):
    values = curve(kind, 100_000)
    scanned = pace.Trend(501)
    updated = pace.Trend(501)
    names = {"a": scanned, "b": updated, "array": np.array(values), "values": values}
    scan = Side("a.scan(array)", units=len(values))
    updates = Side("for value in values: b.update(value)", units=len(values))
    race(f"Trend.scan, window 501, {kind}", "an update for each value", scan, updates, names)
    assert scanned.state_dict() == updated.state_dict()


@pytest.mark.parametrize("kind", ["flat noise", "falling"])
def test_the_drop_ins_beside_dlib(race, kind):
    windows = chunks(curve(kind, 100 * 501), 501)
    names = {"lists": windows, "dlib": dlib, "pace": pace}
    ours = Side(f"[({BOTH_COUNTS.format('pace')}) for held in lists]", units=len(windows))
    theirs = Side(f"[({DLIB_COUNTS}) for held in lists]", units=len(windows))
    assert eval(ours.statement, dict(names)) == eval(theirs.statement, dict(names))
    race(f"The two counts on a list of 501, {kind}", DLIB, ours, theirs, names, faster=8)


def test_advance_beside_its_parts(race):
    # Each of the 31 rounds, and the warm-up, takes the next part of one steadily falling curve. So
    # the window stays full, and the rule never fires.
    updates_in_a_round = 50_000
    parts = chunks(curve("falling", 32 * updates_in_a_round), updates_in_a_round)
    schedule = pace.cosine(0.1, 0, 10**8)
    controller = pace.Controller(schedule, pace.Rule(pace.Trend(501), pace.Cut(0.5)))
    trend = pace.Trend(501)
    names = {
        "c": controller,
        "trend": trend,
        "s": schedule,
        "ours": iter(parts),
        "theirs": iter(parts),
    }
    ours = Side("for value in next(ours): c.advance(value)", units=updates_in_a_round)
    theirs = Side(
        "for value in next(theirs): trend.update(value); s(12_345)", units=updates_in_a_round
    )
    work = "Controller.advance with a Trend"
    race(work, "update plus a lookup", ours, theirs, names, at_most=1.3)
    assert controller.rules[0].detector.state_dict() == trend.state_dict()


def seconds_of_slowest_update(window: int, values: list[float]) -> float:
    """An update's time is its least in three identical runs, which leaves out interruptions."""
    clock = time.perf_counter_ns
    timestamps = [0] * len(values)
    nanoseconds_by_run = []
    for _ in range(3):
        update = pace.Trend(window).update
        for i, value in enumerate(values):
            update(value)
            timestamps[i] = clock()
        nanoseconds_by_run.append(np.diff(timestamps))
    return np.min(nanoseconds_by_run, axis=0).max() * 1e-9


@pytest.mark.parametrize("window", [100, 4096, 10**6])
@pytest.mark.parametrize("kind", ["flat noise", "bfloat16 ties"])
def test_the_worst_single_update(note, window, kind):
    values = curve(kind, 2 * window + 100_000)
    our_seconds = seconds_of_slowest_update(window, values)
    full_trend(window, values)  # This checks that both sides give the same verdict.
    names = {"dlib": dlib, "held": values[-window:]}
    their_seconds = min(timeit.repeat(DLIB_COUNTS, number=1, repeat=5, globals=names))
    work = f"The worst update, window {window:,}, {kind}"
    note(work, DLIB, duration(our_seconds), duration(their_seconds), our_seconds / their_seconds)


@pytest.mark.parametrize("window", [100, 10_000, 10**6])
def test_memory_per_value(note, window):
    values = np.array(curve("flat noise", 2 * window))
    copies = 10**6 // window  # Enough detectors to hold a million values in all.
    gc.collect()
    bytes_before = allocated_bytes()
    trends = [pace.Trend(window) for _ in range(copies)]
    for trend in trends:
        trend.scan(values)
    our_bytes = (allocated_bytes() - bytes_before) / (copies * window)
    assert 8 <= our_bytes <= MAX_BYTES_PER_VALUE

    deque = collections.deque(values.tolist(), maxlen=window)
    their_bytes = deque.__sizeof__() / window + deque[0].__sizeof__()
    note(
        f"Memory per value, window {window:,}",
        "a deque of floats",
        f"{our_bytes:.0f} B",
        f"{their_bytes:.0f} B",
        our_bytes / their_bytes,
        at_most=round(MAX_BYTES_PER_VALUE / their_bytes, 1),
    )
