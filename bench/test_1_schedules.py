"""The speed of evaluating a schedule, at one step and over an array of steps."""

import math
from collections.abc import Callable

import keras
import numpy as np
import optax
import pytest
from measuring import Side
from pytest import approx

import paceline as pace

SGDR = pace.sgdr(0.1, 1e-4, 50, peak_decay=0.97)

KNOT_STEPS = np.arange(10_000) * 100.0
KNOT_VALUES = np.random.default_rng(0).random(10_000)
MANY_KNOTS = pace.piecewise(np.column_stack([KNOT_STEPS, KNOT_VALUES]))

# In every timed statement of this file, `s` is our schedule, and `t` is an array of steps.
LOOKUP = Side("s(12_345)", runs=100_000)
ARRAY_LOOKUP = Side("s(t)", runs=3)


def empty(step: int) -> None:
    """The cheapest Python function that takes a step, as a schedule does."""


def sgdr_by_hand(step: int) -> float:
    """`SGDR` in closed form, as a user would write it in Python."""
    cycle = int(math.log2(step / 50 + 1))
    share = (step - 50 * (2**cycle - 1)) / (50 * 2**cycle)
    return 1e-4 + (0.1 * 0.97**cycle - 1e-4) * (1 + math.cos(math.pi * share)) / 2


def sgdr_step_by_step(step: int) -> float:
    """`SGDR` by counting up from step 0, as a scheduler that keeps a counter must do to seek."""
    done = 0  # The steps of the current cycle.
    period = 50
    peak = 0.1
    for _ in range(step):
        done += 1
        if done == period:
            done = 0
            period *= 2
            peak *= 0.97
    return 1e-4 + (peak - 1e-4) * (1 + math.cos(math.pi * done / period)) / 2


def optax_sgdr() -> Callable[[int], float]:
    """`SGDR` in optax, which needs a list of the cycles. Nine reach past the timed step."""
    cycles = [
        {
            "init_value": 0,
            "warmup_steps": 0,
            "peak_value": 0.1 * 0.97**cycle,
            "decay_steps": 50 * 2**cycle,
            "end_value": 1e-4,
        }
        for cycle in range(9)
    ]
    return optax.sgdr_schedule(cycles)


def keras_sgdr() -> Callable[[int], float]:
    return keras.optimizers.schedules.CosineDecayRestarts(0.1, 50)


def numpy_cosine(steps: np.ndarray) -> np.ndarray:
    return 0.05 * (1 + np.cos(steps * (np.pi / 1e6)))


def numpy_many_knots(steps: np.ndarray | int) -> np.ndarray:
    return np.interp(steps, KNOT_STEPS, KNOT_VALUES)


@pytest.mark.parametrize(
    ("work", "schedule", "expected", "at_most"),
    [
        ("One SGDR lookup", SGDR, sgdr_by_hand(12_345), 1.3),
        ("One SGDR lookup, growth 1", pace.sgdr(1, 0, 10, growth=1), 0.5, 2.5),
        ("One warm-up-cosine lookup", pace.cosine(1, 0, 24_190, warmup=500), 0.5, 2.5),
        ("One lookup among 10,000 knots", MANY_KNOTS, numpy_many_knots(12_345), 2.5),
    ],
)
def test_a_lookup_beside_an_empty_call(race, work, schedule, expected, at_most):
    assert schedule(12_345) == approx(expected)
    empty_call = Side("empty(12_345)", runs=100_000)
    names = {"s": schedule, "empty": empty}
    race(work, "an empty Python call", LOOKUP, empty_call, names, at_most=at_most)


@pytest.mark.parametrize("growth", [2, 1.001])
def test_a_late_step_beside_an_early_one(race, growth):
    schedule = pace.sgdr(0.1, 1e-4, 50, growth=growth, peak_decay=0.97)
    # At the slower growth, so many cycles have passed that the peak has decayed to the low rate.
    expected = sgdr_by_hand(10**12) if growth == 2 else 1e-4
    assert schedule(10**12) == approx(expected)
    late_lookup = Side("s(10**12)", runs=100_000)
    work = f"SGDR at step 10^12, growth {growth}"
    race(work, "step 12,345", late_lookup, LOOKUP, {"s": schedule}, at_most=1.5)


@pytest.mark.parametrize(
    ("peer", "make_theirs", "schedule", "their_runs"),
    [
        ("a Python function", lambda: sgdr_by_hand, SGDR, 5000),
        ("the step-by-step loop", lambda: sgdr_step_by_step, SGDR, 10),
        ("optax, eager", optax_sgdr, SGDR, 3),
        ("Keras, eager", keras_sgdr, pace.sgdr(0.1, 0, 50), 3),
    ],
)
def test_a_lookup_beside_other_sgdrs(race, peer, make_theirs, schedule, their_runs):
    theirs = make_theirs()
    assert schedule(12_345) == approx(float(theirs(12_345)), rel=1e-3)
    their_lookup = Side("theirs(12_345)", runs=their_runs)
    race("One SGDR lookup", peer, LOOKUP, their_lookup, {"s": schedule, "theirs": theirs})


@pytest.mark.parametrize("dtype", ["int64", "float64"])
@pytest.mark.parametrize(
    ("work", "peer", "schedule", "theirs", "faster"),
    [
        ("Cosine", "the NumPy expression", pace.cosine(0.1, 0, 1e6), numpy_cosine, 9),
        ("10,000 knots", "np.interp", MANY_KNOTS, numpy_many_knots, 2),
    ],
)
def test_arrays_beside_numpy(race, work, peer, schedule, theirs, faster, dtype):
    steps = np.arange(10**6, dtype=dtype)
    np.testing.assert_allclose(schedule(steps), theirs(steps), atol=1e-14)
    names = {"s": schedule, "theirs": theirs, "t": steps}
    their_lookup = Side("theirs(t)", runs=3)
    race(f"{work} over 10^6 steps, {dtype}", peer, ARRAY_LOOKUP, their_lookup, names, faster=faster)


def test_a_cosine_beside_a_plain_conversion_of_its_array(race):
    """Reading the steps and writing as many floats is the least that any schedule must do."""
    schedule = pace.cosine(0.1, 0, 1e6)
    steps = np.arange(10**6)
    assert schedule(steps).shape == steps.astype(float).shape
    names = {"s": schedule, "t": steps}
    conversion = Side("t.astype(float)", runs=3)
    race("Cosine over 10^6 steps, int64", "astype(float)", ARRAY_LOOKUP, conversion, names)
