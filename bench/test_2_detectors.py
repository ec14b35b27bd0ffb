import collections
import gc
import time
import timeit

import dlib
import numpy as np
import pytest
from measuring import BOTH_COUNTS, DLIB, allocated_bytes, curve, duration

import paceline as pace


def filled(window, values):
    """A full Trend, whose last verdict is checked against dlib's, and the values that it holds."""
    trend, held = pace.Trend(window), values[-window:]
    counts = eval(BOTH_COUNTS.format("dlib"), {"dlib": dlib, "held": held})
    assert trend.scan(values)[-1] == (counts == (window, window))
    return trend, held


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
    # Longer than the window, so that the value which leaves is not the one which enters.
    values = curve(kind, 50_000 + window)
    trend, held = filled(window, values)
    names = {"trend": trend, "values": values, "dlib": dlib, "held": held}
    ours = ("for value in values: trend.update(value)", 1, len(values))
    theirs = (BOTH_COUNTS.format("dlib"), 50_000 // window + 1, 1)
    work, rounds = f"Trend.update, window {window:,}, {kind}", 31 if window < 10**6 else 7
    race(work, DLIB, ours, theirs, names, rounds=rounds, faster=faster)


def test_a_quantile_that_swings_across_ties_beside_flat_noise(race):
    swinging, flat = [2.0, *[1.0] * 9] * 15_000, curve("flat noise", 150_000)
    names = {"ours": filled(100_001, swinging)[0], "theirs": filled(100_001, flat)[0]}
    names |= {"swinging": swinging, "flat": flat}
    ours = "for value in swinging: ours.update(value)", 1, len(swinging)
    theirs = "for value in flat: theirs.update(value)", 1, len(flat)
    work = "Trend.update, window 100,001, every tenth value high"
    race(work, "flat noise", ours, theirs, names, rounds=7, at_most=4)


@pytest.mark.parametrize("kind", ["flat noise", "falling"])
def test_a_scan_beside_updates(race, kind):
    values = curve(kind, 100_000)
    names = {
        "a": pace.Trend(501),
        "b": pace.Trend(501),
        "array": np.array(values),
        "values": values,
    }
    sides = ("a.scan(array)", 1, 100_000), ("for value in values: b.update(value)", 1, 100_000)
    race(f"Trend.scan, window 501, {kind}", "an update for each value", *sides, names)
    assert names["a"].state_dict() == names["b"].state_dict()


@pytest.mark.parametrize("kind", ["flat noise", "falling"])
def test_the_drop_ins_beside_dlib(race, kind):
    values = curve(kind, 50_100)
    lists = [values[i : i + 501] for i in range(0, 50_100, 501)]
    names = {"lists": lists, "dlib": dlib, "pace": pace}
    ours, theirs = (
        f"[({BOTH_COUNTS.format(name)}) for held in lists]" for name in ("pace", "dlib")
    )
    assert eval(ours, dict(names)) == eval(theirs, dict(names))
    work = f"The two counts on a list of 501, {kind}"
    race(work, DLIB, (ours, 1, 100), (theirs, 1, 100), names, faster=8)


def test_advance_beside_its_parts(race):
    # A steady fall keeps the window full, and the rule quiet.
    s, values = pace.cosine(0.1, 0, 10**8), curve("falling", 32 * 50_000)
    c, trend = pace.Controller(s, pace.Rule(pace.Trend(501), pace.Cut(0.5))), pace.Trend(501)
    parts = [values[i : i + 50_000] for i in range(0, len(values), 50_000)]
    names = {"c": c, "trend": trend, "s": s, "ours": iter(parts), "theirs": iter(parts)}
    ours = ("for value in next(ours): c.advance(value)", 1, 50_000)
    theirs = ("for value in next(theirs): trend.update(value); s(12_345)", 1, 50_000)
    race(
        "Controller.advance with a Trend", "update plus a lookup", ours, theirs, names, at_most=1.3
    )
    assert c.rules[0].detector.state_dict() == trend.state_dict()


@pytest.mark.parametrize("window", [100, 4096, 10**6])
@pytest.mark.parametrize("kind", ["flat noise", "bfloat16 ties"])
def test_the_worst_single_update(note, window, kind):
    """Each step's least time over three identical runs, which leaves out interruptions."""
    values, clock, runs = curve(kind, 2 * window + 100_000), time.perf_counter_ns, []
    stamps = [0] * len(values)
    for _ in range(3):
        update = pace.Trend(window).update
        for i, value in enumerate(values):
            update(value)
            stamps[i] = clock()
        runs.append(np.diff(stamps))
    worst = np.min(runs, axis=0).max() * 1e-9
    names = {"dlib": dlib, "held": filled(window, values)[1]}
    theirs = min(timeit.repeat(BOTH_COUNTS.format("dlib"), number=1, repeat=5, globals=names))
    work = f"The worst update, window {window:,}, {kind}"
    note(work, DLIB, duration(worst), duration(theirs), worst / theirs)


@pytest.mark.parametrize("window", [100, 10_000, 10**6])
def test_memory_per_value(note, window):
    values, copies = np.array(curve("flat noise", 2 * window)), 10**6 // window
    gc.collect()
    before, trends = allocated_bytes(), [pace.Trend(window) for _ in range(copies)]
    for trend in trends:
        trend.scan(values)
    ours = (allocated_bytes() - before) / (copies * window)
    held = collections.deque(values.tolist(), window)
    theirs = held.__sizeof__() / window + held[0].__sizeof__()
    assert 8 <= ours <= 200
    cells = f"{ours:.0f} B", f"{theirs:.0f} B", ours / theirs
    note(
        f"Memory per value, window {window:,}", "a deque of floats", *cells, round(200 / theirs, 1)
    )
