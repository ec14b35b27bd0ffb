"""Hypothesis strategies for schedules and controllers."""

import math
import operator

from hypothesis import strategies as st

import paceline as pace

SHAPES = ["hold", "linear", "cosine", "geometric", "sqrt"]

rates = st.floats(1e-6, 10)
periods = st.integers(1, 300) | st.floats(0.5, 300)
growths = st.sampled_from([1, 1 + 1e-9, 1.001, 1.1, 1.5, 2, 3])
steps = st.integers(0, 2000) | st.floats(0, 2000) | st.integers(0, 2**53)


@st.composite
def piecewises(draw):
    places = sorted(
        draw(st.lists(st.integers(0, 1000) | st.floats(0, 1000), min_size=1, max_size=6))
    )
    shapes = [draw(st.sampled_from(SHAPES)) for _ in places[1:]]
    return pace.piecewise([(place, draw(rates)) for place in places], shapes)


@st.composite
def sgdrs(draw):
    low, high = sorted([draw(rates), draw(rates)])
    return pace.sgdr(
        high,
        low,
        draw(periods),
        growth=draw(growths),
        peak_decay=draw(st.sampled_from([1, 0.5, 0.97])),
        inclusive=draw(st.booleans()),
    )


OPERATIONS = [
    *(getattr(operator, name) for name in ["add", "sub", "mul", "truediv", "floordiv", "pow"]),
    pace.minimum,
    pace.maximum,
    lambda outer, inner: outer(inner),
]


def _combined(parts):
    return (
        st.builds(lambda apply, a, b: apply(a, b), st.sampled_from(OPERATIONS), parts, parts)
        | st.builds(lambda a, start, b: pace.chain([(0, a), (start, b)]), parts, periods, parts)
        | st.builds(pace.repeat, parts, periods, growth=growths, gain=st.sampled_from([1, 0.9]))
    )


schedules = st.recursive(
    st.just(pace.step) | st.floats(-5, 5).map(pace.constant) | piecewises() | sgdrs(),
    _combined,
    max_leaves=6,
)

modes = st.sampled_from(["min", "max"])
detectors = st.one_of(
    st.builds(pace.Plateau, mode=modes),
    st.builds(pace.Trend, st.integers(3, 40), mode=modes),
    st.builds(pace.Patience, st.integers(1, 5), atol=st.sampled_from([0, 0.1]), mode=modes),
    st.builds(pace.LastK, st.integers(1, 6), mode=modes),
    st.builds(pace.Tiered, st.just([(0.1, 2.0, 1e-3)]), mode=modes),
    st.builds(pace.NonFinite, st.integers(1, 3)),
    st.builds(pace.Trial, st.integers(1, 50)),
    st.builds(pace.Spike, mode=modes),
    st.builds(pace.Divergence, mode=modes),
)
actions = st.one_of(
    st.builds(
        pace.Cut, st.just(0.5), floor=st.sampled_from([0, 0.01]), stop_at_floor=st.booleans()
    ),
    st.builds(pace.Anneal, st.integers(1, 50), st.sampled_from(["linear", "cosine", "sqrt"])),
    st.builds(pace.Stop, after=st.sampled_from([0, 7])),
)
rules = st.builds(
    pace.Rule,
    detectors,
    st.none() | actions,
    metric=st.sampled_from(["loss", "loss", "val"]),
    cooldown=st.integers(0, 3),
)
plans = st.tuples(piecewises() | sgdrs(), st.lists(rules, max_size=3))
losses = st.floats(-3, 3) | st.sampled_from([1.0, 1.0, math.nan, math.inf])
