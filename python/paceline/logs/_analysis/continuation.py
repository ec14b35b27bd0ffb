"""How a run's logged rates will go on.

Rates that follow a recipe go on with it. If they have left it, the latest ones show how:

- After a cut, they are a steady multiple of the recipe. A logged decision gives that at once.
- In an anneal, they lie on a falling line, and the run ends where that reaches 0.
- Otherwise, a rate that has not moved for a while is taken to stay.
"""

import functools
import math
import warnings
from typing import NamedTuple

import numpy as np

from paceline._core import Schedule, constant
from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.trend import CLEAR_CHANGE
from paceline.forecasting._rates import RateFunction
from paceline.logs._analysis.check import OFFSETS, rates_at_offset
from paceline.logs._analysis.decisions import LoggedDecision, logged_decisions
from paceline.logs._analysis.fitting import Target
from paceline.logs._analysis.lengths import known_length
from paceline.logs._analysis.recognition import (
    ROUGH_TOLERANCE,
    Recognition,
    continuing_recipe,
    loosened,
    shows_its_decay,
    target_of,
)
from paceline.logs._log import Log
from paceline.parsing import parse
from paceline.recipes import linear

# A rate is held if it has not moved in this last part of the run. A slow decay that is printed with
# few digits also repeats a value.
_HELD_PART = 10
_FEWEST_ON_A_LINE = 3
# These decisions multiply the rate, if they change it.
_CUTS = ("cut", "rollback", "scale", "shift")


class Continuation(NamedTuple):
    """A run's rates, with those that are still to come.

    Attributes:
        text: The schedule's text, or a few words where it has none.
        rate_at: The rate at any step.
        schedule: What the rates follow from the last logged one on.
        stops_at: The step at which an anneal will end the run.
    """

    text: str
    rate_at: RateFunction
    schedule: Schedule
    stops_at: float | None = None


def continue_logged_rates(log: Log, rate: Curve, recognition: Recognition) -> Continuation | None:
    """Return None unless the log shows how its rates go on."""
    nearest = recognition.nearest
    leaves_at = None if nearest is None else nearest.leaves_at
    text = nearest.text if nearest and leaves_at else continuing_recipe(rate, recognition)
    if text is None:
        anneal_start = _logged_anneal(log, rate)
        return _held(log, rate) if anneal_start is None else _annealing(log, rate, anneal_start)

    recipe = parse(text)
    plain = Continuation(text, recipe, recipe)
    if nearest is not None and nearest.joins_at is not None:  # The recipe misses the warm-up.
        rate_at = functools.partial(_logged_until, nearest.joins_at, rate, recipe)
        plain = plain._replace(rate_at=rate_at)
    return _with_changes(log, rate, plain, leaves_at) or _held(log, rate)


def continue_given_schedule(
    log: Log, rate: Curve | None, schedule: Schedule, text: str
) -> Continuation | None:
    """Return the schedule that the user gave, with any cut or anneal that the log shows.

    It is None if the logged rates have fallen below it, and do not show how they go on.
    """
    as_given = Continuation(text, schedule, schedule)
    if rate is None:
        return as_given
    target = loosened(target_of(log, rate))
    follows = np.zeros(len(rate.steps), np.bool_)
    for offset in OFFSETS:
        expected = rates_at_offset(schedule, target.steps, offset)
        follows |= np.abs(expected - target.rates) <= target.tolerances
    if follows.all():
        return _with_changes(log, rate, as_given, leaves_at=None)
    if not follows[0]:  # These rates are another group's, or are not the run's.
        return as_given

    leaves_at = rate.step(int(follows.argmin()))
    continuation = _with_changes(log, rate, as_given, leaves_at)
    has_fallen = _is_clearly_below(rate, schedule, rate.step(-1))
    if continuation is not None or has_fallen or _logged_anneal(log, rate) is not None:
        return continuation
    # Some programs log the rate that they began with, whatever their schedule does.
    warnings.warn(
        f"the logged rates leave the given schedule at {leaves_at:,}. The forecast goes by the "
        "schedule",
        stacklevel=2,
    )
    return as_given


def planned_length(log: Log, curve: Curve, continuation: Continuation | None) -> float | None:
    """Return the step at which the run is to end, if the log or its rates say."""
    if continuation is None:
        return known_length(log, curve, None)
    ends = [known_length(log, curve, continuation.schedule), continuation.stops_at]
    return min((end for end in ends if end is not None), default=None)


def logged_rates(rate: Curve, steps: Floats) -> Floats:
    """Return the rates at any steps. After the last logged one, it is held."""
    return np.interp(steps, rate.steps, rate.values)


def _with_changes(
    log: Log, rate: Curve, plain: Continuation, leaves_at: float | None
) -> Continuation | None:
    """Carry on a recipe that the rates follow until `leaves_at`, or else to their end."""
    recipe = plain.schedule
    anneal_start = _logged_anneal(log, rate)
    if anneal_start is not None:
        # A recipe may have an anneal of another shape in it, as `wsd` does.
        fall = logged_rates(rate, np.array([anneal_start])).item() - rate.values[-1]
        has_the_anneal = leaves_at is None and fall > CLEAR_CHANGE * rate.values.max()
        return _annealing(log, rate, anneal_start) or (plain if has_the_anneal else None)
    if leaves_at is not None and not _is_clearly_below(rate, recipe, leaves_at):
        return _annealing(log, rate, leaves_at)  # Rates that drift away from it were not cut.

    change = _recent_change(log, rate)
    if change is not None:
        factor = _factor_after(change, recipe)
        if factor == 1 and leaves_at is None:
            return plain
        return None if factor is None else _scaled(rate, plain, factor)
    if leaves_at is None:
        return plain
    factor = _steady_factor(target_of(log, rate), recipe)
    return _annealing(log, rate, leaves_at) if factor is None else _scaled(rate, plain, factor)


def _scaled(rate: Curve, plain: Continuation, factor: float) -> Continuation:
    words = plain.text if factor == 1 else f"{factor:.3g} times {plain.text}"
    return _after_logged_rates(rate, words, factor * plain.schedule)


def _annealing(log: Log, rate: Curve, start: float) -> Continuation | None:
    """Return None unless the rates since step `start` fall along a line."""
    is_cooling = (rate.steps >= start) & (rate.values > 0)
    cooling = target_of(log, rate).select(np.flatnonzero(is_cooling))
    if len(np.unique(cooling.steps)) < _FEWEST_ON_A_LINE or not shows_its_decay(cooling):
        return None
    weights = cooling.tolerances.min() / cooling.tolerances  # Small rates have finer digits.
    slope, intercept = np.polyfit(cooling.steps, cooling.rates, 1, w=weights).tolist()
    errors = np.abs(intercept + slope * cooling.steps - cooling.rates)
    if not slope < 0 or np.any(errors > 2 * cooling.tolerances):
        return None
    end = max(round(-intercept / slope), 1)
    continuation = _after_logged_rates(rate, f"a line to 0 at {end:,}", linear(intercept, 0, end))
    return continuation._replace(stops_at=end)


def _held(log: Log, rate: Curve) -> Continuation | None:
    latest_rates = rate.values[-max(len(rate.values) // _HELD_PART, 2) :]
    if len(latest_rates) < 2 or np.ptp(latest_rates) > 0 or latest_rates[-1] < 0:
        return None
    held_rate = latest_rates[-1].item()
    change = _recent_change(log, rate)
    if change is not None and _factor_after(change, constant(held_rate)) != 1:
        return None
    return _after_logged_rates(rate, f"{held_rate:.6g}", constant(held_rate))


def _factor_after(change: LoggedDecision, recipe: Schedule) -> float | None:
    """Return the factor by which a decision has left the rate below the recipe, if it was a cut."""
    expected = recipe(change.decided_at)
    if change.decision.kind not in _CUTS or not (expected > 0 and change.decision.new_rate > 0):
        return None
    return _rounded(change.decision.new_rate / expected)


def _rounded(factor: float) -> float:
    """A factor is likely round, and its estimate is off by the last digit of a printed rate."""
    round_factor = float(f"{factor:.2g}")
    return round_factor if math.isclose(factor, round_factor, rel_tol=ROUGH_TOLERANCE) else factor


def _is_clearly_below(rate: Curve, recipe: Schedule, step: float) -> bool:
    return bool(logged_rates(rate, np.array([step])).item() < (1 - CLEAR_CHANGE) * recipe(step))


def _steady_factor(target: Target, recipe: Schedule) -> float | None:
    """Return the factor by which the latest rates are below the recipe, if it is steady.

    It must have held since an abrupt change, or else for long: an anneal also begins slowly.
    """
    tolerances = np.maximum(2 * target.tolerances, ROUGH_TOLERANCE * target.rates)
    for offset in OFFSETS:
        expected = rates_at_offset(recipe, target.steps, offset)
        decaying = np.flatnonzero(expected > 0)  # A finished decay fits any factor.
        if len(decaying) == 0:
            continue
        factor = float(target.rates[decaying[-1]] / expected[decaying[-1]])
        excesses = np.abs(factor * expected - target.rates) - tolerances
        last_misfit = int(np.flatnonzero(excesses > 0).max(initial=-1))
        steady_count = decaying[-1] - last_misfit
        is_abrupt = excesses[last_misfit] > CLEAR_CHANGE * target.rates[last_misfit]
        is_lasting = steady_count >= len(expected) // _HELD_PART
        if 0 < _rounded(factor) <= 1 and steady_count >= 2 and (is_abrupt or is_lasting):
            return _rounded(factor)
    return None


def _logged_anneal(log: Log, rate: Curve) -> float | None:
    """Return the first step whose rate is that of an anneal, if the log has such a decision."""
    anneals = [each for each in _decisions_on(log, rate) if each.decision.kind == "anneal"]
    return max((anneal.decided_at + 1 for anneal in anneals), default=None)


def _recent_change(log: Log, rate: Curve) -> LoggedDecision | None:
    """Return the latest decision on the rate, if fewer than two rates have been logged since."""
    changes = [
        each
        for each in _decisions_on(log, rate)
        if np.count_nonzero(rate.steps[-2:] > each.decided_at) < 2
        and each.decision.kind != "stop"
        # A printed cut that gives no rate has left it as it was.
        and not (each.decision.kind in _CUTS and math.isnan(each.decision.new_rate))
    ]
    return max(changes, key=lambda change: change.decided_at, default=None)


def _decisions_on(log: Log, rate: Curve) -> list[LoggedDecision]:
    """In a log that counts epochs, a decision's place is too rough to give a rate."""
    decisions = logged_decisions(log) if rate.unit == "steps" else []
    return [each for each in decisions if each.concerns(rate.name, rate.unit)]


def _after_logged_rates(rate: Curve, words: str, schedule: Schedule) -> Continuation:
    rate_at = functools.partial(_logged_until, rate.step(-1), rate, schedule)
    return Continuation(f"the logged rates, and then {words}", rate_at, schedule)


def _logged_until(end: float, rate: Curve, schedule: Schedule, steps: Floats) -> Floats:
    return np.where(steps < end, logged_rates(rate, steps), schedule(steps))
