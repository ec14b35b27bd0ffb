import json
import math
import os
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
import strategies
from hypothesis import given, strategies as st
from pytest import approx

import paceline as pace

# On Windows, Python and the module may each have a `pow` of their own.
POW_ERROR = 1e-12 if os.name == "nt" else 0


def exact_cycles(period, growth, pause, most=700):
    start, length = Fraction(0), Fraction(str(period))
    for _ in range(most):
        if start + length >= 2**53:
            return
        yield start, length
        start, length = start + length + pause, length * Fraction(str(growth))


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize("growth", [1, 1.000001, 1.001, 1.01, 1.1, 1.5, 2, 3, 7, 10])
@pytest.mark.parametrize("period", [1, 2.2, 10, 50, 391])
def test_no_restart_is_missed(period, growth, inclusive):
    s = pace.sgdr(1, 0, period, growth=growth, peak_decay=0.99, inclusive=inclusive)
    for k, (start, length) in enumerate(exact_cycles(period, growth, inclusive)):
        if start > 1e11 and (growth % 1 or period % 1):
            break  # A float cannot hold such a start's fraction.
        first, last = math.ceil(start), math.ceil(start + length + inclusive) - 1
        for t in first, (first + last) // 2, last:
            share = min((t - start) / length, 1)
            assert s(t) == approx(0.99**k * (1 + math.cos(math.pi * share)) / 2, abs=1e-9), (k, t)
        if first == start:
            assert s(first) == approx(0.99**k, rel=POW_ERROR, abs=0)


@pytest.mark.parametrize("growth", [1 + 1e-12, 1 + 1e-9, 1 + 1e-7])
def test_growth_near_one_is_right_at_step_ten_to_the_twelve(growth):
    with localcontext() as context:
        context.prec = 60
        g, t = Decimal(growth), 10**12
        k = int((1 + t * (g - 1) / 1000).ln() / g.ln())
        share = (t - 1000 * (g**k - 1) / (g - 1)) / (1000 * g**k)
    expected = (1 + math.cos(math.pi * float(share))) / 2
    assert pace.sgdr(1, 0, 1000, growth=growth)(t) == approx(expected, abs=1e-6)


@given(strategies.sgdrs(), st.floats(0, 1e308))
def test_any_step_gives_a_value_between_low_and_high(s, t):
    assert 1e-6 <= s(t) <= s(0)


@pytest.mark.parametrize(
    ("arguments", "t", "right"),
    [
        ({"period": 1, "growth": 3}, 121, 0.1),
        ({"period": 10, "growth": 10}, 1110, 0.1),
        ({"period": 10}, 81_910, 0.1),
        ({"period": 10, "growth": 1.5}, 25, 0.1),
        ({"period": 10, "growth": 1.5}, 47.5, 0.1),
        ({"period": 10, "growth": 1.5}, 48, approx(0.0999459, abs=5e-8)),
        ({"period": 10, "peak_decay": 0.5}, 10, 0.05),
        ({"period": 10, "peak_decay": 0.5}, 30, 0.025),
        ({"period": 10, "low": 0.001, "inclusive": True}, 10, 0.001),
        ({"period": 10, "low": 0.04, "peak_decay": 0.5}, 30, 0.04),
    ],
)
def test_the_inputs_that_peers_get_wrong(arguments, t, right):
    assert pace.sgdr(**{"high": 0.1, "low": 0, **arguments})(t) == right


def test_the_original_cosine_lr_schedule_is_reproduced(data):
    for case in json.loads((data / "cosine-lr-schedule.json").read_text()):
        given = {"initial_period": 50, "period_mult": 2, "high_lr_mult": 0.97, **case["arguments"]}
        s = pace.sgdr(
            given["lr_high"],
            given["lr_low"],
            given["initial_period"],
            growth=given["period_mult"],
            peak_decay=given["high_lr_mult"],
            inclusive=True,
        )
        np.testing.assert_allclose(s(range(400)), case["values_from_epoch_0"], 1e-12, 1e-16)
