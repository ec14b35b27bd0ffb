"""Common schedules, each made of a few building blocks.

Where a recipe takes `warmup`, `steps` is the whole run with the warm-up included. The rate rises in
a line from 0, reaches its peak exactly at step `warmup`, and holds its last value for ever after
`steps`. In the formulas, p is the share of the decay that is done:

    p = (step - warmup) / (steps - warmup)

Every recipe raises ValueError for a bad value and TypeError for a wrong type, naming the argument.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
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

# In a run of at least this many steps, a length between 0 and 1 is taken for a share of the run
# that was written by mistake. A shorter run may count epochs, and a part of an epoch may be meant.
_SHORTEST_RUN_FOR_WARNING = 100

# `warmup` does not know the run's length. It accepts a ramp of this length or more without a
# warning, since half an epoch may be meant.
_SHORTEST_PLAUSIBLE_WARMUP = 0.5

# 0.2 * total and 0.8 * total may add up to slightly more than total, by this share at most.
_ROUNDING_TOLERANCE = 1e-12

# By default, `one_cycle` starts and ends at its peak divided by these, as torch's OneCycleLR does.
_ONE_CYCLE_START_DIVISOR = 25
_ONE_CYCLE_END_DIVISOR = 25e4


def warmup(schedule: Schedule | float, steps: float, start: float = 0.0) -> Schedule:
    """Put a linear warm-up before a schedule.

    The rate goes in a line from `start` to `schedule(0)`. From then on it is
    `schedule(step - steps)`, so the schedule counts its steps from the end of the warm-up.

    Args:
        schedule: The schedule that follows the warm-up, or a constant rate.
        steps: The length of the warm-up. With 0, the result is `schedule` itself.
        start: The rate at step 0.

    Example:
        >>> warmup(1.0, 4)([0, 1, 4, 9]).tolist()
        [0.0, 0.25, 1.0, 1.0]
    """
    steps = checked_in_range("warmup: steps", steps, 0)
    start = checked_finite("warmup: start", start)
    if not isinstance(schedule, Schedule):
        schedule = constant(checked_finite("warmup: schedule", schedule))
    if steps == 0:
        return schedule

    ramp = piecewise([(0, start), (steps, schedule(0))])
    warmed_up = chain([(0, ramp), (steps, schedule)])
    if steps >= _SHORTEST_PLAUSIBLE_WARMUP:
        return warmed_up
    return _flag_mistaken_shares("warmup", warmed_up, {"steps": steps})


def linear(start: float, end: float, steps: float, *, warmup: float = 0) -> Schedule:
    """A straight line from `start` to `end`.

    The rate is `end + (start - end) * (1 - p)`, where `p = (step - warmup) / (steps - warmup)`.

    Args:
        start: The rate at the end of the warm-up, or at step 0 if there is none.
        end: The rate at step `steps`, and for ever after.
        steps: The length of the whole run, with the warm-up included.
        warmup: The number of steps over which the rate first rises in a line from 0 to `start`.

    Example:
        >>> linear(1, 0, 10, warmup=2)([1, 2, 6, 10, 99]).tolist()
        [0.5, 1.0, 0.5, 0.0, 0.0]
    """
    start = checked_finite("linear: start", start)
    end = checked_finite("linear: end", end)
    steps, warmup_steps = _checked_lengths("linear", steps, warmup)
    schedule = _piecewise_with_warmup([(warmup_steps, start), (steps, end)], ["linear"])
    return _flag_mistaken_shares("linear", schedule, {"warmup": warmup}, run_length=steps)


def cosine(high: float, low: float, steps: float, *, warmup: float = 0) -> Schedule:
    """Half a cosine from `high` to `low`.

    The rate is `low + (high - low) * (1 + cos(pi * p)) / 2`, where
    `p = (step - warmup) / (steps - warmup)`.

    Args:
        high: The rate at the end of the warm-up, or at step 0 if there is none.
        low: The rate at step `steps`, and for ever after.
        steps: The length of the whole run, with the warm-up included.
        warmup: The number of steps over which the rate first rises in a line from 0 to `high`.

    Example:
        >>> cosine(1, 0, 100, warmup=20)([20, 60, 100, 200]).tolist()
        [1.0, 0.5, 0.0, 0.0]
    """
    high = checked_finite("cosine: high", high)
    low = checked_finite("cosine: low", low)
    steps, warmup_steps = _checked_lengths("cosine", steps, warmup)
    schedule = _piecewise_with_warmup([(warmup_steps, high), (steps, low)], ["cosine"])
    return _flag_mistaken_shares("cosine", schedule, {"warmup": warmup}, run_length=steps)


def polynomial(
    start: float, end: float, steps: float, power: float, *, warmup: float = 0
) -> Schedule:
    """A polynomial decay from `start` to `end`.

    The rate is `end + (start - end) * (1 - p)**power`, where
    `p = (step - warmup) / (steps - warmup)`.

    Args:
        start: The rate at the end of the warm-up, or at step 0 if there is none.
        end: The rate at step `steps`, and for ever after.
        steps: The length of the whole run, with the warm-up included.
        power: The exponent, which must be positive. 1 gives a straight line, and a higher one
            falls sooner.
        warmup: The number of steps over which the rate first rises in a line from 0 to `start`.

    Example:
        >>> polynomial(1, 0, 10, 2)(5)
        0.25
    """
    start = checked_finite("polynomial: start", start)
    end = checked_finite("polynomial: end", end)
    power = checked_positive("polynomial: power", power)
    steps, warmup_steps = _checked_lengths("polynomial", steps, warmup)
    schedule = _decay_with_warmup(start, end, steps, warmup_steps, profile=step**power)
    return _flag_mistaken_shares("polynomial", schedule, {"warmup": warmup}, run_length=steps)


def rex(high: float, low: float, steps: float, *, warmup: float = 0) -> Schedule:
    """The reflected exponential decay (Chen, Wolfe and Kyrillidis, arXiv:2107.04197).

    The rate is `low + (high - low) * (1 - p) / (1 - p / 2)`, where
    `p = (step - warmup) / (steps - warmup)`. It stays above a straight line, and falls fastest at
    the end.

    Args:
        high: The rate at the end of the warm-up, or at step 0 if there is none.
        low: The rate at step `steps`, and for ever after.
        steps: The length of the whole run, with the warm-up included.
        warmup: The number of steps over which the rate first rises in a line from 0 to `high`.

    Example:
        >>> rex(3, 0, 10)(5)
        2.0
    """
    high = checked_finite("rex: high", high)
    low = checked_finite("rex: low", low)
    steps, warmup_steps = _checked_lengths("rex", steps, warmup)
    # With x = 1 - p, the formula's (1 - p) / (1 - p / 2) is 2 * x / (1 + x).
    profile = 2 * step / (1 + step)
    schedule = _decay_with_warmup(high, low, steps, warmup_steps, profile=profile)
    return _flag_mistaken_shares("rex", schedule, {"warmup": warmup}, run_length=steps)


def wsd(
    peak: float,
    steps: float,
    *,
    warmup: float,
    decay: float,
    low: float = 0.0,
    shape: str = "linear",
) -> Schedule:
    """Warm-up, stable, decay: rise to `peak`, stay there, and fall to `low` at the end of the run.

    Args:
        peak: The rate from step `warmup` to step `steps - decay`.
        steps: The length of the whole run, with the warm-up and the decay included.
        warmup: The number of steps over which the rate first rises in a line from 0 to `peak`.
        decay: The number of last steps over which the rate goes from `peak` to `low`. It may be
            at most `steps - warmup`.
        low: The rate at step `steps`, and for ever after.
        shape: The shape of the decay, as in `piecewise`: "linear", "cosine", "sqrt" (the "1-sqrt"
            cooldown), "geometric" or "hold".

    Example:
        >>> wsd(1, 100, warmup=10, decay=20)([5, 10, 80, 90, 100]).tolist()
        [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    peak = checked_finite("wsd: peak", peak)
    low = checked_finite("wsd: low", low)
    steps, warmup_steps = _checked_lengths("wsd", steps, warmup)
    decay_steps = checked_in_range("wsd: decay", decay, 0)
    longest_decay = steps - warmup_steps
    decay_fits = decay_steps <= longest_decay * (1 + _ROUNDING_TOLERANCE)
    require(decay_fits, "wsd: decay", f"be at most {longest_decay:.16g}", decay_steps)

    decay_start = max(warmup_steps, steps - decay_steps)
    knots = [(warmup_steps, peak), (decay_start, peak), (steps, low)]
    schedule = _piecewise_with_warmup(knots, ["linear", shape])
    lengths = {"warmup": warmup, "decay": decay}
    return _flag_mistaken_shares("wsd", schedule, lengths, run_length=steps)


def inverse_sqrt(peak: float, warmup: float) -> Schedule:
    """A warm-up, and then a decay by the step's square root (Vaswani et al., arXiv:1706.03762).

    After the warm-up, the rate is `peak * sqrt(warmup / step)`. It needs no length of the run.

    Args:
        peak: The rate at step `warmup`.
        warmup: The number of steps over which the rate first rises in a line from 0 to `peak`. It
            must be positive.

    Example:
        >>> inverse_sqrt(1, 100)([50, 100, 400]).tolist()
        [0.5, 1.0, 0.5]
    """
    peak = checked_finite("inverse_sqrt: peak", peak)
    warmup = checked_positive("inverse_sqrt: warmup", warmup)
    ramp = piecewise([(0, 0), (warmup, peak)])
    step_of_run = step + warmup  # A stage of a chain counts its steps from its own start.
    decay = peak * (warmup / step_of_run) ** 0.5
    return chain([(0, ramp), (warmup, decay)])


def exponential(
    start: float, factor: float, every: float = 1, *, staircase: bool = False
) -> Schedule:
    """An exponential decay.

    The rate is `start * factor**(step / every)`.

    Args:
        start: The rate at step 0.
        factor: What the rate is multiplied by in `every` steps. It must not be negative.
        every: The number of steps in which the rate changes by `factor`.
        staircase: Whether to round the exponent down, so that the rate changes only at multiples
            of `every`.

    Example:
        >>> exponential(1, 0.5, 10, staircase=True)([9, 10, 25]).tolist()
        [1.0, 0.5, 0.25]
    """
    start = checked_finite("exponential: start", start)
    factor = checked_in_range("exponential: factor", factor, 0)
    every = checked_positive("exponential: every", every)
    require(staircase in (True, False), "exponential: staircase", "be True or False", staircase)
    exponent = step // every if staircase else step / every
    return start * factor**exponent


def multistep(start: float, milestones: Iterable[float], factor: float = 0.1) -> Schedule:
    """A constant rate that is multiplied by `factor` at each milestone.

    The rate is `start * factor**n`, where n is the number of milestones that are at or before the
    step.

    Args:
        start: The rate before the first milestone.
        milestones: The steps at which the rate changes, in order. A step that is listed twice
            counts twice.
        factor: What the rate is multiplied by at a milestone. It must not be negative.

    Example:
        >>> multistep(1, [30, 60], 0.5)([29, 30, 60]).tolist()
        [1.0, 0.5, 0.25]
    """
    rate = checked_finite("multistep: start", start)
    factor = checked_in_range("multistep: factor", factor, 0)

    last_milestone = 0.0
    knots = [(last_milestone, rate)]
    # `milestones` may be endless. This reads one more than fits, so that `piecewise` refuses it.
    for given in islice(milestones, MAX_KNOTS):
        milestone = checked_in_range("multistep: each of milestones", given, 0)
        require(milestone >= last_milestone, "multistep: milestones", "be in order", milestone)
        rate *= factor
        knots.append((milestone, rate))
        last_milestone = milestone

    schedule = piecewise(knots, "hold")
    # If the last milestone is below 1, they all are, and look like shares of the run.
    return _flag_mistaken_shares("multistep", schedule, {"each of milestones": last_milestone})


def cyclic(
    low: float, high: float, up: float, down: float | None = None, *, gain: float = 1
) -> Schedule:
    """Triangles from `low` to `high` and back, without end (Smith, arXiv:1506.01186).

    Triangle k, counted from 0, peaks at `low + (high - low) * gain**k`.

    Args:
        low: The rate at the start and at the end of every triangle.
        high: The rate at the peak of the first triangle.
        up: The number of steps for which a triangle rises.
        down: The number of steps for which a triangle falls. By default it equals `up`.
        gain: What the height above `low` is multiplied by, from one triangle to the next.

    Example:
        >>> cyclic(1, 3, 10, gain=0.5)([0, 10, 20, 30]).tolist()
        [1.0, 3.0, 1.0, 2.0]
    """
    low = checked_finite("cyclic: low", low)
    high = checked_finite("cyclic: high", high)
    up = checked_positive("cyclic: up", up)
    down = up if down is None else checked_in_range("cyclic: down", down, 0)
    gain = checked_in_range("cyclic: gain", gain, 0)

    period = up + down
    if gain == 1:
        triangle = piecewise([(0, low), (up, high), (period, low)])
        return repeat(triangle, period)
    # The gain must not scale `low`, so only the height above it is repeated.
    height = piecewise([(0, 0), (up, high - low), (period, 0)])
    return low + repeat(height, period, gain=gain)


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

    As in torch, the peak is at step `rise * steps - 1`, and the end is at step `steps - 1`.

    Args:
        peak: The highest rate.
        steps: The length of the whole run.
        rise: The share of the run, from 0 to 1, in which the rate rises.
        start: The rate at step 0. By default it is `peak / 25`.
        end: The rate at step `steps - 1`, and for ever after. By default it is `peak / 25e4`.
        shape: The shape of both the rise and the fall, as in `piecewise`: "cosine" or "linear",
            for example.

    Example:
        >>> one_cycle(1, 10)([0, 2, 9, 11]).tolist()
        [0.04, 1.0, 4e-06, 4e-06]
    """
    peak = checked_finite("one_cycle: peak", peak)
    steps = checked_in_range("one_cycle: steps", steps, 1)
    if start is None:
        start = peak / _ONE_CYCLE_START_DIVISOR
    if end is None:
        end = peak / _ONE_CYCLE_END_DIVISOR
    start = checked_finite("one_cycle: start", start)
    end = checked_finite("one_cycle: end", end)
    rise = checked_in_range("one_cycle: rise", rise, 0, 1)

    peak_step = rise * steps - 1
    first_step = min(peak_step, 0)  # A rise of less than one step peaks before step 0.
    return piecewise([(first_step, start), (peak_step, peak), (steps - 1, end)], shape)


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
    """Adapt a learning rate that was chosen for one batch size to another batch size.

    Args:
        rate: The rate or the schedule that suits the batch size `reference`.
        batch: The batch size of this run.
        reference: The batch size for which `rate` was chosen.
        rule: "linear" for `rate * batch / reference`, or "sqrt" for
            `rate * sqrt(batch / reference)`.

    Returns:
        A schedule if `rate` is one, or else a number.

    Example:
        >>> scale_for_batch(0.1, 1024)
        0.4
        >>> scale_for_batch(0.1, 1024, rule="sqrt")
        0.2
    """
    batch = checked_positive("scale_for_batch: batch", batch)
    reference = checked_positive("scale_for_batch: reference", reference)
    rule = checked_choice("scale_for_batch: rule", rule, "linear", "sqrt")

    multiplier = batch / reference
    if rule == "sqrt":
        multiplier = math.sqrt(multiplier)
    if isinstance(rate, Schedule):
        return rate * multiplier
    rate = checked_finite("scale_for_batch: rate", rate)
    return checked_finite("scale_for_batch: the result", rate * multiplier)


def _checked_lengths(recipe: str, steps: float, warmup: float) -> tuple[float, float]:
    """Check the lengths of a run and of its warm-up, and return them as floats."""
    steps = checked_positive(f"{recipe}: steps", steps)
    warmup = checked_in_range(f"{recipe}: warmup", warmup, 0)
    rule = f"be no longer than the run ({steps:.16g} steps)"
    require(warmup <= steps, f"{recipe}: warmup", rule, warmup)
    return steps, warmup


def _flag_mistaken_shares(
    recipe: str, schedule: Schedule, lengths: Mapping[str, float], run_length: float = math.inf
) -> Schedule:
    """Warn of a length that looks like a share of the run, as `warmup=0.1` does.

    It is only a warning here, since a schedule's steps may be of any unit. The schedule also keeps
    the warning as a note. A Scheduler knows that its steps are whole, and refuses such a schedule.

    The recipe must call this directly, so that the warning points at the recipe's caller.

    Args:
        recipe: The name of the recipe, for the message.
        schedule: What the recipe has built.
        lengths: The arguments that count steps, by name. A length that a plan's text computed from
            a name, such as `0.1 * total`, is of the type `Computed`, and is no mistake.
        run_length: The number of steps in the run, if the recipe knows it.

    Returns:
        `schedule`, with the note if there was a warning.
    """
    if run_length < _SHORTEST_RUN_FOR_WARNING:
        return schedule
    for name, given_length in lengths.items():
        length = float(given_length)
        if 0 < length < 1 and not isinstance(given_length, Computed):
            note = (
                f"{recipe}: {name} counts steps, so {length:g} is less than one. For that share "
                f"of the run, write {length:g} * total"
            )
            warnings.warn(note, stacklevel=3)
            schedule = with_mistake(schedule, note)
    return schedule


def _piecewise_with_warmup(knots: list[tuple[float, float]], shapes: list[str]) -> Schedule:
    """`piecewise(knots, shapes)`, after a line from 0 to the first knot if that is after step 0."""
    first_step, _ = knots[0]
    if first_step == 0:
        return piecewise(knots, shapes)
    return piecewise([(0, 0), *knots], ["linear", *shapes])


def _decay_with_warmup(
    start: float, end: float, steps: float, warmup_steps: float, *, profile: Schedule
) -> Schedule:
    """A linear warm-up from 0 to `start`, and then a decay to `end` at `steps`.

    `profile` is a schedule that serves as a plain function, with `step` as its variable. It takes
    the share of the decay that is left, 1 - p, and gives the share of `start - end` that is kept.
    """
    share_left = piecewise([(0, 1), (steps - warmup_steps, 0)])
    share_kept = profile(share_left)
    # This too is a plain function of `step`. As a weighted mean, it is exact at both ends.
    interpolate = start * step + end * (1 - step)
    decay = interpolate(share_kept)
    if warmup_steps == 0:
        return decay
    ramp = piecewise([(0, 0), (warmup_steps, start)])
    return chain([(0, ramp), (warmup_steps, decay)])
