"""How a run's logged rates will go on.

Rates that follow a recipe go on with it. If they have left it, the latest ones show how:

- After a cut, they are a steady multiple of the recipe.
- In an anneal, they lie on a falling line, and the run ends where that reaches 0.
- Otherwise, a rate that has not moved for a while is taken to stay.
"""

import functools
import warnings
from typing import NamedTuple

import numpy as np

from paceline._core import Schedule, constant
from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.trend import CLEAR_CHANGE
from paceline.forecasting._rates import RateFunction
from paceline.logs._analysis.check import OFFSETS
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
    anneal_start = _logged_anneal(log, rate)
    if anneal_start is not None and recognition.exact is None:
        return _annealing(log, rate, anneal_start)
    continuation = _following(log, rate, recognition) or _held(rate)
    if continuation is None or _has_unlogged_change(log, rate, continuation):
        return None
    return continuation


def continue_given_schedule(
    log: Log, rate: Curve | None, schedule: Schedule, text: str
) -> Continuation:
    """Return the schedule that the user gave, with any cut or anneal that the log shows."""
    as_given = Continuation(text, schedule, schedule)
    if rate is None:
        return as_given
    target = loosened(target_of(log, rate))
    follows = np.zeros(len(rate.steps), np.bool_)
    for offset in OFFSETS:
        follows |= np.abs(_rates_at(schedule, target, offset) - target.rates) <= target.tolerances
    # Rates that do not even begin with the schedule are another group's, or are not the run's.
    if follows.all() or not follows[0]:
        return as_given

    leaves_at = rate.step(int(follows.argmin()))
    anneal_start = _logged_anneal(log, rate)
    if anneal_start is None:
        continuation = _after_leaving(log, rate, schedule, text, leaves_at)
    else:
        continuation = _annealing(log, rate, anneal_start)
    if continuation is not None:
        return continuation
    warnings.warn(
        f"the logged rates leave the given schedule at {leaves_at:,}, and not by a cut or an "
        "anneal. The forecast goes by the schedule",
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


def _following(log: Log, rate: Curve, recognition: Recognition) -> Continuation | None:
    """Carry on the recipe that the rates follow, or that they began with."""
    nearest = recognition.nearest
    if nearest is not None and nearest.leaves_at is not None:
        return _after_leaving(log, rate, parse(nearest.text), nearest.text, nearest.leaves_at)
    text = continuing_recipe(rate, recognition)
    if text is None:
        return None
    recipe = parse(text)
    if nearest is None or nearest.joins_at is None:
        return Continuation(text, recipe, recipe)
    after_warmup = functools.partial(_logged_until, nearest.joins_at, rate, recipe)
    return Continuation(text, after_warmup, recipe)


def _after_leaving(
    log: Log, rate: Curve, recipe: Schedule, text: str, leaves_at: float
) -> Continuation | None:
    # Rates that drift away from a recipe were not cut, but never truly followed it.
    logged = logged_rates(rate, np.array([leaves_at])).item()
    was_cut = logged < (1 - CLEAR_CHANGE) * recipe(leaves_at)
    factor = _steady_factor(target_of(log, rate), recipe) if was_cut else None
    if factor is None:
        return _annealing(log, rate, leaves_at)
    words = text if factor == 1 else f"{factor:.3g} times {text}"
    return _after_logged_rates(rate, words, factor * recipe)


def _annealing(log: Log, rate: Curve, start: float) -> Continuation | None:
    """Return None unless the rates since step `start` fall along a line."""
    is_cooling = (rate.steps >= start) & (rate.values > 0)
    cooling = target_of(log, rate).select(np.flatnonzero(is_cooling))
    if len(np.unique(cooling.steps)) < _FEWEST_ON_A_LINE or not shows_its_decay(cooling):
        return None
    slope, intercept = np.polyfit(cooling.steps, cooling.rates, 1).tolist()
    errors = np.abs(intercept + slope * cooling.steps - cooling.rates)
    if not slope < 0 or np.any(errors > 2 * cooling.tolerances):
        return None
    end = max(round(-intercept / slope), 1)
    continuation = _after_logged_rates(rate, f"a line to 0 at {end:,}", linear(intercept, 0, end))
    return continuation._replace(stops_at=end)


def _held(rate: Curve) -> Continuation | None:
    latest_rates = rate.values[-max(len(rate.values) // _HELD_PART, 2) :]
    if len(latest_rates) < 2 or np.ptp(latest_rates) > 0 or latest_rates[-1] < 0:
        return None
    held_rate = latest_rates[-1].item()
    return _after_logged_rates(rate, f"{held_rate:.6g}", constant(held_rate))


def _steady_factor(target: Target, recipe: Schedule) -> float | None:
    """Return the factor by which the latest rates are below the recipe, if it is steady.

    It must have held since an abrupt change, or else for long: an anneal also begins slowly.
    """
    tolerances = np.maximum(2 * target.tolerances, ROUGH_TOLERANCE * target.rates)
    for offset in OFFSETS:
        expected = _rates_at(recipe, target, offset)
        decaying = np.flatnonzero(expected > 0)  # A finished decay fits any factor.
        if len(decaying) == 0:
            continue
        factor = float(target.rates[decaying[-1]] / expected[decaying[-1]])
        if abs(factor - 1) <= ROUGH_TOLERANCE:
            factor = 1
        excesses = np.abs(factor * expected - target.rates) - tolerances
        last_misfit = int(np.flatnonzero(excesses > 0).max(initial=-1))
        steady_count = decaying[-1] - last_misfit
        is_abrupt = excesses[last_misfit] > CLEAR_CHANGE * target.rates[last_misfit]
        is_lasting = steady_count >= len(expected) // _HELD_PART
        if 0 < factor <= 1 and steady_count >= 2 and (is_abrupt or is_lasting):
            return factor
    return None


def _logged_anneal(log: Log, rate: Curve) -> float | None:
    """Return the first step whose rate is that of an anneal, if the log has such a decision."""
    anneals = [each for each in _decisions_on(log, rate) if each.decision.kind == "anneal"]
    return max((anneal.decided_at + 1 for anneal in anneals), default=None)


def _has_unlogged_change(log: Log, rate: Curve, continuation: Continuation) -> bool:
    """Whether a decision has changed the rate since it was last logged."""
    for each in _decisions_on(log, rate):
        if each.decided_at >= rate.step(-1):
            expected = continuation.schedule(each.decided_at)
            has_jumped = abs(each.decision.new_rate - expected) > CLEAR_CHANGE * expected
            if has_jumped or each.decision.kind == "anneal":
                return True
    return False


def _decisions_on(log: Log, rate: Curve) -> list[LoggedDecision]:
    if rate.unit != "steps":
        return []
    return [each for each in logged_decisions(log) if rate.name.startswith(each.run_folder)]


def _after_logged_rates(rate: Curve, words: str, schedule: Schedule) -> Continuation:
    rate_at = functools.partial(_logged_until, rate.step(-1), rate, schedule)
    return Continuation(f"the logged rates, and then {words}", rate_at, schedule)


def _logged_until(end: float, rate: Curve, schedule: Schedule, steps: Floats) -> Floats:
    return np.where(steps < end, logged_rates(rate, steps), schedule(steps))


def _rates_at(schedule: Schedule, target: Target, offset: int) -> Floats:
    return np.asarray(schedule(np.maximum(target.steps + offset, 0)))
