import copy
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import strategies
from hypothesis import given, strategies as st
from pytest import approx

import paceline as pace
from paceline import step


@pytest.mark.parametrize(
    ("shape", "quarter"),
    [
        ("hold", 16),
        ("linear", 12.25),
        ("cosine", 1 + 15 * (1 + math.sqrt(0.5)) / 2),
        ("geometric", 8),
        ("sqrt", 8.5),
    ],
)
def test_each_shape_follows_its_formula_and_is_flat_outside(shape, quarter):
    s = pace.piecewise([(10, 16), (30, 1)], shape)
    assert [s(0), s(10), s(30), s(1e12)] == [16, 16, 1, 1]
    assert s(15) == approx(quarter, rel=1e-15)
    rising = pace.piecewise([(10, 1), (30, 16)], shape)
    assert rising(15) == approx(2 if shape == "geometric" else 17 - quarter, rel=1e-15)


def test_a_cosine_keeps_its_digits_all_the_way_to_zero():
    steps = np.r_[np.arange(0, 10**9, 9973), 10**9 - np.arange(1, 100)]
    exact = [math.sin(math.pi / 2 * ((10**9 - int(t)) / 10**9)) ** 2 for t in steps]
    np.testing.assert_allclose(pace.cosine(1, 0, 10**9)(steps), exact, rtol=1.5e-15)


@given(
    st.dictionaries(st.floats(0, 1e15), strategies.rates, min_size=1, max_size=40),
    st.sampled_from(strategies.SHAPES),
)
def test_a_knot_gives_its_value_exactly(knots, shape):
    s = pace.piecewise(sorted(knots.items()), shape)
    assert {place: s(place) for place in knots} == knots


@pytest.mark.parametrize("spacing", [np.linspace, np.geomspace])
def test_many_knots_match_numpy_however_they_are_spread(spacing):
    rng = np.random.default_rng(0)
    places, values = spacing(1, 1e9, 10_000), rng.random(10_000)
    steps = np.r_[places, rng.random(20_000) * 2e9, np.geomspace(0.1, 1e9, 20_000)]
    ours = pace.piecewise(np.c_[places, values])(steps)
    np.testing.assert_allclose(ours, np.interp(steps, places, values), atol=1e-12)


def test_two_knots_on_one_step_are_a_jump():
    s = pace.piecewise([(0, 0), (10, 1), (10, 5), (20, 7)])
    assert [s(5), s(10), s(15)] == [0.5, 5, 6]


def test_stages_count_from_their_own_start():
    s = pace.chain([(0, step), (10, 7), (20, 2 * step)])
    assert s([9, 10, 19, 20, 23]).tolist() == [9, 7, 7, 0, 6]


def test_repeat_stretches_and_scales_each_cycle():
    s = pace.repeat(1 + step, 10, growth=2, gain=0.5)
    assert s([0, 9, 10, 14, 30, 38]).tolist() == [1, 10, 0.5, 1.5, 0.25, 0.75]


def test_a_step_below_zero_reads_as_zero_inside_a_composition():
    assert pace.linear(1, 0, 10)(step - 5)([0, 5, 10]).tolist() == [1, 1, 0.5]


@given(st.integers(0, 2**53) | st.floats(0, 1e9), st.sampled_from([391, 3, 0.1, 2.5, -7, 1e-3]))
def test_floor_division_is_exact(t, divisor):
    exact = Fraction(t) // Fraction(divisor)
    assert (step // divisor)(t) == (exact if abs(exact) <= 2**53 else approx(exact))


def test_operators_take_numbers_on_either_side():
    got = [2 + step, 2 - step, np.float32(2) * step, 2 / step, 9 // step, 2**step, step**2, -step]
    assert [s(4) for s in got] == [6, -2, 8, 0.5, 2, 16, 16, -4]
    assert [pace.minimum(step, 3)(4), pace.maximum(3, step)(4)] == [3, 4]


def value_or_error(s, t):
    try:
        return s(t)
    except ValueError:
        return None


@given(strategies.schedules, st.lists(strategies.steps, max_size=30), st.integers(0, 500))
def test_arrays_equal_scalars_to_the_bit(s, scattered, first):
    steps = [*scattered, *sorted(scattered), *range(first, first + 600)]
    scalars = [value_or_error(s, t) for t in steps]
    if None in scalars:
        with pytest.raises(ValueError, match="must be finite"):
            s(np.array(steps, float))
    kept = [(t, value) for t, value in zip(steps, scalars, strict=True) if value is not None]
    assert s(np.array([t for t, _ in kept], float)).tobytes() == (
        np.array([value for _, value in kept], float).tobytes()
    )


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", ">i8", "i8", "u8", "f2", "f4", "f8", "g"])
def test_arrays_may_have_any_shape_stride_or_real_dtype(dtype):
    s = pace.sgdr(0.1, 0, 7)
    whole = np.arange(120).reshape(4, 5, 6).astype(dtype)
    for steps in whole, whole.T, whole[::-1, 1::2], whole[:0], whole[1, 2, 3, ...]:
        before, values = steps.copy(), s(steps)
        assert (values.dtype, values.shape) == (np.float64, steps.shape)
        assert values.ravel().tolist() == [s(float(t)) for t in steps.ravel()]
        assert np.array_equal(steps, before)
    assert type(s(whole[0, 0, 1])) is float


def test_unaligned_and_huge_integer_arrays_are_read_correctly():
    steps = np.array([3, 2**52, 2**53 - 1, 2**62])
    unaligned = np.frombuffer(b"x" + steps.tobytes(), steps.dtype, offset=1)
    assert step(steps).tolist() == step(unaligned).tolist() == steps.tolist()


@given(strategies.schedules)
def test_text_pickles_and_copies_give_an_equal_schedule(s):
    for twin in pace.parse(repr(s)), pickle.loads(pickle.dumps(s)), copy.deepcopy(s):
        assert twin == s
        assert hash(twin) == hash(s)
        assert all(value_or_error(twin, t) == value_or_error(s, t) for t in (0, 3, 47.5, 1234))


def test_different_schedules_are_unequal():
    assert pace.sgdr(1, 0, 10) != pace.sgdr(1, 0, 10, inclusive=True)
    assert pace.constant(1) != 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sgdr(0.1, 0, -5)", "sgdr: period must be positive, got -5"),
        ("sgdr(0.1, 0, 100, growth=0.5)", "sgdr: growth must be at least 1, got 0.5"),
        ("sgdr(0.1, 0.2, 100)", r"sgdr: high must be at least low \(0.2\), got 0.1"),
        ("sgdr(1e999, 0, 100)", "sgdr: high must be finite, got inf"),
        ("repeat(step, 0)", "repeat: period must be positive, got 0"),
        ("piecewise([])", "at least one knot"),
        ("piecewise([(5, 1), (4, 1)])", r"in order of step, got \(5, 1\) then \(4, 1\)"),
        ("piecewise([(0, 1), (4, 0)], 'geometric')", "must not touch or cross 0"),
        ("piecewise([(0, 1), (4, -1)], 'geometric')", "must not touch or cross 0"),
        ("piecewise([(0, 1), (4, 0)], 'cos')", "shape must be one of .*, got 'cos'"),
        ("piecewise([(0, 1), (4, 0)], ['hold', 'hold'])", "each of the 1 segments, got 2"),
        ("piecewise([(0, 1, 2)])", "must be a pair"),
        ("chain([(1, 0.1)])", "the first start must be 0, got 1"),
        ("chain([(0, 1), (9, 1), (5, 1)])", "starts must be in order, got 9 then 5"),
        ("cosine(0.1, 0, 100, warmup=101)", "cosine: warmup must be no longer than .*got 101"),
        ("linear(0.1, 0, 0)", "linear: steps must be positive, got 0"),
        ("wsd(0.1, 100, warmup=10, decay=91)", "wsd: decay must be at most 90, got 91"),
        ("multistep(0.1, [60, 30])", "milestones must be in order, got 30"),
        ("scale_for_batch(0.1, 64, rule='log')", "rule must be one of linear, sqrt, got 'log'"),
    ],
)
def test_a_bad_argument_is_named_with_its_rule_and_value(text, message):
    with pytest.raises(ValueError, match=message):
        eval(text, dict(vars(pace)))


@pytest.mark.parametrize("bad", [-1, -1e-9, math.nan, math.inf, 10**400])
def test_a_bad_step_is_refused(bad):
    with pytest.raises(ValueError, match="step must"):
        step(bad)
    if bad != 10**400:
        with pytest.raises(ValueError, match="step must"):
            step(np.array([*range(700), bad]))


@pytest.mark.parametrize("bad", ["3", b"3", None, 1j, [1j], ["3"], {}, np.array([1], "M8[s]")])
def test_a_step_of_the_wrong_type_is_refused(bad):
    with pytest.raises(TypeError, match="step"):
        step(bad)


@pytest.mark.parametrize(
    "s", [1 / step, pace.minimum(step / step, 1), pace.maximum(1, step / step), step(1 / step)]
)
def test_a_non_finite_result_is_refused(s):
    for steps in 0, np.arange(5):
        with pytest.raises(ValueError, match="value at step 0 must be finite"):
            s(steps)


def test_the_limits_are_exactly_as_stated():
    s = step
    for _ in range(100):
        s = pace.chain([(0, s)])
    assert pace.parse(repr(s)) == s
    with pytest.raises(ValueError, match="100 levels of nesting"):
        s + 1
    widest = pace.chain([(i, pace.sgdr(1, 0, 5)) for i in range(9_999)])
    assert pace.parse(repr(widest)) == widest
    with pytest.raises(ValueError, match="10000 nodes"):
        widest(step)
    knots = [(i / 3, -1e-5 / (i + 3)) for i in range(100_000)]
    longest = pace.piecewise(knots, ["geometric", "cosine", "geometric"] * 33_333)
    assert pace.parse(repr(longest)) == longest
    with pytest.raises(ValueError, match="100000 knots in all"):
        longest + pace.piecewise([(0, 1)])
