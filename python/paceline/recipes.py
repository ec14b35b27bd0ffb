"""Common schedules, each a few building blocks.

Where a recipe takes `warmup`, `steps` is the whole run with the warm-up included. The rate rises
from 0, reaches its peak exactly at step `warmup`, and holds its last value for ever after `steps`.
"""

import math
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import overload

from paceline._core import (
    MAX_KNOTS,
    Schedule,
    chain,
    constant,
    piecewise,
    repeat,
    step,
    with_mistake,
)
from paceline._support.arguments import (
    Computed,
    checked_choice,
    checked_finite,
    checked_in_range,
    checked_positive,
    require,
)

__all__ = [
    "cosine",
    "cyclic",
    "exponential",
    "inverse_sqrt",
    "linear",
    "multistep",
    "one_cycle",
    "polynomial",
    "rex",
    "scale_for_batch",
    "warmup",
    "wsd",
]


def warmup(schedule: Schedule | float, steps: float, start: float = 0.0) -> Schedule:
    """Ramp from `start` to `schedule(0)` over `steps`; the schedule counts from the ramp's end.

    >>> warmup(1.0, 4)([0, 1, 4, 9]).tolist()
    [0.0, 0.25, 1.0, 1.0]
    """
    steps, start = (
        checked_in_range("warmup: steps", steps, 0),
        checked_finite("warmup: start", start),
    )
    if not isinstance(schedule, Schedule):
        schedule = constant(checked_finite("warmup: schedule", schedule))
    if steps == 0:
        return schedule
    ramped = chain([(0, piecewise([(0, start), (steps, schedule(0))])), (steps, schedule)])
    # Half an epoch may be meant, where the unit is epochs.
    return _checked("warmup", ramped, math.inf if steps < 0.5 else 0, steps=steps)


def linear(start: float, end: float, steps: float, *, warmup: float = 0) -> Schedule:
    """A straight line from `start` to `end`.

    >>> linear(1, 0, 10, warmup=2)([1, 2, 6, 10, 99]).tolist()
    [0.5, 1.0, 0.5, 0.0, 0.0]
    """
    start, end = checked_finite("linear: start", start), checked_finite("linear: end", end)
    steps, ramp = _run("linear", steps, warmup)
    line = _from_zero([(ramp, start), (steps, end)], ["linear"])
    return _checked("linear", line, steps, warmup=warmup)


def cosine(high: float, low: float, steps: float, *, warmup: float = 0) -> Schedule:
    """Half a cosine: low + (high - low) * (1 + cos(pi * p)) / 2, with p the share that is done.

    >>> cosine(1, 0, 100, warmup=20)([20, 60, 100, 200]).tolist()
    [1.0, 0.5, 0.0, 0.0]
    """
    high, low = checked_finite("cosine: high", high), checked_finite("cosine: low", low)
    steps, ramp = _run("cosine", steps, warmup)
    curve = _from_zero([(ramp, high), (steps, low)], ["cosine"])
    return _checked("cosine", curve, steps, warmup=warmup)


def polynomial(
    start: float, end: float, steps: float, power: float, *, warmup: float = 0
) -> Schedule:
    """end + (start - end) * (1 - p)**power, with p the share of the decay that is done.

    >>> polynomial(1, 0, 10, 2)(5)
    0.25
    """
    start, end = checked_finite("polynomial: start", start), checked_finite("polynomial: end", end)
    kept = step ** checked_positive("polynomial: power", power)
    curve = _decay(start, end, kept, *_run("polynomial", steps, warmup))
    return _checked("polynomial", curve, steps, warmup=warmup)


def rex(high: float, low: float, steps: float, *, warmup: float = 0) -> Schedule:
    """low + (high - low) * (1 - p) / (1 - p/2) (Chen, Wolfe and Kyrillidis, arXiv:2107.04197).

    >>> rex(3, 0, 10)(5)
    2.0
    """
    high, low = checked_finite("rex: high", high), checked_finite("rex: low", low)
    curve = _decay(high, low, 2 * step / (1 + step), *_run("rex", steps, warmup))
    return _checked("rex", curve, steps, warmup=warmup)


def wsd(
    peak: float,
    steps: float,
    *,
    warmup: float,
    decay: float,
    low: float = 0.0,
    shape: str = "linear",
) -> Schedule:
    """Warm up, stay at `peak`, and go to `low` over the last `decay` steps.

    >>> wsd(1, 100, warmup=10, decay=20)([5, 10, 80, 90, 100]).tolist()
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    peak, low = checked_finite("wsd: peak", peak), checked_finite("wsd: low", low)
    steps, ramp = _run("wsd", steps, warmup)
    fall = checked_in_range("wsd: decay", decay, 0)
    # 0.2 * total and 0.8 * total may add up to a rounding more than the total.
    if fall > (steps - ramp) * (1 + 1e-12):
        checked_in_range("wsd: decay", fall, 0, steps - ramp)
    knots = [(ramp, peak), (max(ramp, steps - fall), peak), (steps, low)]
    return _checked("wsd", _from_zero(knots, ["linear", shape]), steps, warmup=warmup, decay=decay)


def inverse_sqrt(peak: float, warmup: float) -> Schedule:
    """Warm up to `peak`, then peak * sqrt(warmup / step) (Vaswani et al., arXiv:1706.03762).

    >>> inverse_sqrt(1, 100)([50, 100, 400]).tolist()
    [0.5, 1.0, 0.5]
    """
    peak, warmup = (
        checked_finite("inverse_sqrt: peak", peak),
        checked_positive("inverse_sqrt: warmup", warmup),
    )
    ramp = piecewise([(0, 0), (warmup, peak)])
    return chain([(0, ramp), (warmup, peak * (warmup / (step + warmup)) ** 0.5)])


def exponential(
    start: float, factor: float, every: float = 1, *, staircase: bool = False
) -> Schedule:
    """start * factor**(step / every); with `staircase`, the exponent is rounded down.

    >>> exponential(1, 0.5, 10, staircase=True)([9, 10, 25]).tolist()
    [1.0, 0.5, 0.25]
    """
    start, factor = (
        checked_finite("exponential: start", start),
        checked_in_range("exponential: factor", factor, 0),
    )
    every = checked_positive("exponential: every", every)
    require(staircase in (True, False), "exponential: staircase", "be True or False", staircase)
    return start * factor ** (step // every if staircase else step / every)


def multistep(start: float, milestones: Iterable[float], factor: float = 0.1) -> Schedule:
    """Multiply by `factor` at each milestone. A milestone that is listed twice counts twice.

    >>> multistep(1, [30, 60], 0.5)([29, 30, 60]).tolist()
    [1.0, 0.5, 0.25]
    """
    knots = [(0.0, checked_finite("multistep: start", start))]
    factor = checked_in_range("multistep: factor", factor, 0)
    for given in islice(milestones, MAX_KNOTS):  # One more than fits, for piecewise to refuse.
        previous, value = knots[-1]
        milestone = checked_in_range("multistep: each of milestones", given, 0)
        require(milestone >= previous, "multistep: milestones", "be in order", milestone)
        knots.append((milestone, value * factor))
    last = {"each of milestones": knots[-1][0]}
    return _checked("multistep", piecewise(knots, "hold"), math.inf, **last)


def cyclic(
    low: float, high: float, up: float, down: float | None = None, *, gain: float = 1
) -> Schedule:
    """Triangles from `low` to `high` and back (Smith, arXiv:1506.01186).

    Each rises for `up` steps and falls for `down`, which defaults to `up`. Triangle k stands
    gain**k as high above `low` as the first.

    >>> cyclic(1, 3, 10, gain=0.5)([0, 10, 20, 30]).tolist()
    [1.0, 3.0, 1.0, 2.0]
    """
    low, high = checked_finite("cyclic: low", low), checked_finite("cyclic: high", high)
    up = checked_positive("cyclic: up", up)
    period = up + (up if down is None else checked_in_range("cyclic: down", down, 0))
    if checked_in_range("cyclic: gain", gain, 0) == 1:
        return repeat(piecewise([(0, low), (up, high), (period, low)]), period)
    return low + repeat(piecewise([(0, 0), (up, high - low), (period, 0)]), period, gain=gain)


def one_cycle(
    peak: float,
    steps: float,
    *,
    rise: float = 0.3,
    start: float | None = None,
    end: float | None = None,
    shape: str = "cosine",
) -> Schedule:
    """Rise from `start` to `peak`, then fall to `end` (Smith and Topin, arXiv:1708.07120).

    As in torch, the peak is at step rise * steps - 1 and the end at steps - 1; `start` defaults to
    peak / 25, and `end` to peak / 25e4.

    >>> one_cycle(1, 10)([0, 2, 9, 11]).tolist()
    [0.04, 1.0, 4e-06, 4e-06]
    """
    peak, steps = (
        checked_finite("one_cycle: peak", peak),
        checked_in_range("one_cycle: steps", steps, 1),
    )
    start = peak / 25 if start is None else checked_finite("one_cycle: start", start)
    end = peak / 25e4 if end is None else checked_finite("one_cycle: end", end)
    top = checked_in_range("one_cycle: rise", rise, 0, 1) * steps - 1
    return piecewise([(min(top, 0), start), (top, peak), (steps - 1, end)], shape)


@overload
def scale_for_batch(
    rate: Schedule, batch: float, reference: float = 256, rule: str = "linear"
) -> Schedule: ...
@overload
def scale_for_batch(
    rate: float, batch: float, reference: float = 256, rule: str = "linear"
) -> float: ...
def scale_for_batch(
    rate: Schedule | float, batch: float, reference: float = 256, rule: str = "linear"
) -> Schedule | float:
    """Multiply a rate or a schedule by batch / reference, or by its root with rule="sqrt".

    >>> scale_for_batch(0.1, 1024)
    0.4
    """
    ratio = checked_positive("scale_for_batch: batch", batch) / checked_positive(
        "scale_for_batch: reference", reference
    )
    if checked_choice("scale_for_batch: rule", rule, "linear", "sqrt") == "sqrt":
        ratio = math.sqrt(ratio)
    if isinstance(rate, Schedule):
        return rate * ratio
    return checked_finite(
        "scale_for_batch: the result", checked_finite("scale_for_batch: rate", rate) * ratio
    )


def _run(recipe: str, steps: float, warmup: float) -> tuple[float, float]:
    steps, warmup = (
        checked_positive(f"{recipe}: steps", steps),
        checked_in_range(f"{recipe}: warmup", warmup, 0),
    )
    rule = f"be no longer than the run ({steps:.16g} steps)"
    require(warmup <= steps, f"{recipe}: warmup", rule, warmup)
    return steps, warmup


def _checked(recipe: str, schedule: Schedule, run: float, /, **lengths: float) -> Schedule:
    """Note a length that is a share of the run. In a short run, a part of an epoch may be meant."""
    for name, length in lengths.items():
        if run >= 100 and 0 < float(length) < 1 and not isinstance(length, Computed):
            # Only a warning, since a schedule's steps may be of any unit. A Scheduler knows that
            # its steps are whole, and refuses a schedule that has this note.
            note = (
                f"{recipe}: {name} counts steps, so {float(length):g} is less than one. For that "
                f"share of the run, write {float(length):g} * total"
            )
            warnings.warn(note, stacklevel=3)
            schedule = with_mistake(schedule, note)
    return schedule


def _from_zero(knots: list[tuple[float, float]], shapes: list[str]) -> Schedule:
    """These knots, after a ramp from 0 if the first is not at step 0."""
    if knots[0][0] == 0:
        return piecewise(knots, shapes)
    return piecewise([(0, 0), *knots], ["linear", *shapes])


def _decay(start: float, end: float, kept: Schedule, steps: float, ramp: float) -> Schedule:
    """`kept` maps the share of the decay that is left to the share of the range that is kept."""
    left = piecewise([(0, 1), (steps - ramp, 0)])
    # Weighted so that both ends are exact.
    blend = start * step + end * (1 - step)
    decay = blend(kept(left))
    return decay if ramp == 0 else chain([(0, piecewise([(0, 0), (ramp, start)])), (ramp, decay)])
