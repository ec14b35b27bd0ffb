import math

import keras
import numpy as np
import optax
import pytest
from pytest import approx

import paceline as pace

SGDR = pace.sgdr(0.1, 1e-4, 50, peak_decay=0.97)
KNOTS = np.arange(10_000) * 100.0, np.random.default_rng(0).random(10_000)
MANY_KNOTS = pace.piecewise(np.transpose(KNOTS))
LOOKUP = ("s(12_345)", 100_000, 1)


def empty(step):
    pass


def sgdr_by_hand(step):
    cycle = int(math.log2(step / 50 + 1))
    share = (step - 50 * (2**cycle - 1)) / (50 * 2**cycle)
    return 1e-4 + (0.1 * 0.97**cycle - 1e-4) * (1 + math.cos(math.pi * share)) / 2


def sgdr_step_by_step(step):
    done, period, peak = 0, 50, 0.1
    for _ in range(step):
        done += 1
        if done == period:
            done, period, peak = 0, period * 2, peak * 0.97
    return 1e-4 + (peak - 1e-4) * (1 + math.cos(math.pi * done / period)) / 2


@pytest.mark.parametrize(
    ("work", "s", "expected", "at_most"),
    [
        ("One SGDR lookup", SGDR, sgdr_by_hand(12_345), 1.3),
        ("One SGDR lookup, growth 1", pace.sgdr(1, 0, 10, growth=1), 0.5, 2.5),
        ("One warm-up-cosine lookup", pace.cosine(1, 0, 24_190, warmup=500), 0.5, 2.5),
        ("One lookup among 10,000 knots", MANY_KNOTS, np.interp(12_345, *KNOTS), 2.5),
    ],
)
def test_a_lookup_beside_an_empty_call(race, work, s, expected, at_most):
    assert s(12_345) == approx(expected)
    theirs, names = ("empty(12_345)", 100_000, 1), {"s": s, "empty": empty}
    race(work, "an empty Python call", LOOKUP, theirs, names, at_most=at_most)


@pytest.mark.parametrize("growth", [2, 1.001])
def test_a_late_step_beside_an_early_one(race, growth):
    s = pace.sgdr(0.1, 1e-4, 50, growth=growth, peak_decay=0.97)
    assert s(10**12) == approx(sgdr_by_hand(10**12) if growth == 2 else 1e-4)
    late = ("s(10**12)", 100_000, 1)
    race(f"SGDR at step 10^12, growth {growth}", "step 12,345", late, LOOKUP, {"s": s}, at_most=1.5)


def optax_sgdr():
    fixed = {"init_value": 0, "warmup_steps": 0, "end_value": 1e-4}
    cycles = [{"peak_value": 0.1 * 0.97**k, "decay_steps": 50 * 2**k, **fixed} for k in range(9)]
    return optax.sgdr_schedule(cycles)


@pytest.mark.parametrize(
    ("peer", "make", "s", "runs"),
    [
        ("a Python function", lambda: sgdr_by_hand, SGDR, 5000),
        ("the step-by-step loop", lambda: sgdr_step_by_step, SGDR, 10),
        ("optax, eager", optax_sgdr, SGDR, 3),
        (
            "Keras, eager",
            lambda: keras.optimizers.schedules.CosineDecayRestarts(0.1, 50),
            pace.sgdr(0.1, 0, 50),
            3,
        ),
    ],
)
def test_a_lookup_beside_other_sgdrs(race, peer, make, s, runs):
    theirs = make()
    assert s(12_345) == approx(float(theirs(12_345)), rel=1e-3)
    race("One SGDR lookup", peer, LOOKUP, ("theirs(12_345)", runs, 1), {"s": s, "theirs": theirs})


@pytest.mark.parametrize("dtype", ["int64", "float64"])
@pytest.mark.parametrize(
    ("work", "peer", "s", "theirs", "faster"),
    [
        (
            "Cosine",
            "the NumPy expression",
            pace.cosine(0.1, 0, 1e6),
            lambda t: 0.05 * (1 + np.cos(t * (np.pi / 1e6))),
            9,
        ),
        ("10,000 knots", "np.interp", MANY_KNOTS, lambda t: np.interp(t, *KNOTS), 2),
    ],
)
def test_arrays_beside_numpy(race, work, peer, s, theirs, faster, dtype):
    names = {"s": s, "theirs": theirs, "t": np.arange(10**6, dtype=dtype)}
    np.testing.assert_allclose(s(names["t"]), theirs(names["t"]), atol=1e-14)
    sides = ("s(t)", 3, 1), ("theirs(t)", 3, 1)
    race(f"{work} over 10^6 steps, {dtype}", peer, *sides, names, faster=faster)


def test_a_cosine_beside_a_plain_conversion_of_its_array(race):
    """Reading the steps and writing as many floats is the least that any schedule must do."""
    names = {"s": pace.cosine(0.1, 0, 1e6), "t": np.arange(10**6)}
    assert names["s"](names["t"]).shape == names["t"].astype(float).shape
    sides = ("s(t)", 3, 1), ("t.astype(float)", 3, 1)
    race("Cosine over 10^6 steps, int64", "astype(float)", *sides, names)
