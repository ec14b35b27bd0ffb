"""Which schedule logged rates follow, or where they leave it."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve
from paceline.logs._analysis.check import compare_rates, rate_tolerances
from paceline.logs._analysis.families import (
    Family,
    smooth_families,
    spell_out_levels,
    staircase_families,
)
from paceline.logs._analysis.fitting import Target, fit_family
from paceline.logs._log import Log, Series
from paceline.parsing import parse

ROUGH_TOLERANCE = 0.005  # A recipe fits roughly if it is within this share of the peak.
_LARGEST_RATE = 1e100  # A fit to larger numbers would overflow.
# Rates can be said to leave a schedule only if at least this many of them follow it, and more than
# this share of them.
_FEWEST_FOLLOWING = 8
_LEAST_FOLLOWING_SHARE = 1 / 16
_MOST_BISECTIONS = 7


class Resemblance(NamedTuple):
    """A schedule that the rates follow up to a step, or else only roughly.

    Attributes:
        text: The schedule's text.
        leaves_at: The first step at which the rates differ from it, or None for a rough fit.
        logged: The logged rate at that step.
        expected: The schedule's rate at that step.
    """

    text: str
    leaves_at: float | None = None
    logged: float | None = None
    expected: float | None = None


class Recognition(NamedTuple):
    """What logged rates follow. At most one of the fields is set."""

    exact: str | None = None  # The text of a schedule that `check` accepts.
    nearest: Resemblance | None = None


def recognise(log: Log, rate: Curve) -> Recognition:
    """Find a schedule that fits every logged rate, or else one that fits in part or roughly."""
    peak = rate.values.max()
    if not 0 < peak < _LARGEST_RATE or rate.values.min() < 0 or len(rate.values) < 2:
        return Recognition()
    series = log._find(rate.name)
    finite_series = series._replace(steps=rate.steps, values=rate.values)
    target = Target(rate.steps, rate.values, rate_tolerances(finite_series, rate.values))

    with _ignore_trial_warnings():
        for text in _exact_candidates(target):
            if compare_rates(series, parse(text)).first_difference is None:
                return Recognition(exact=text)
        departure = _find_departure(series, target)
        if departure is not None:
            return Recognition(nearest=departure)
        rough_tolerances = np.maximum(target.tolerances, ROUGH_TOLERANCE * peak)
        rough_text = next(_fitting_recipes(target._replace(tolerances=rough_tolerances)), None)
    return Recognition(nearest=None if rough_text is None else Resemblance(rough_text))


def continuing_recipe(rate: Curve, recognition: Recognition) -> str | None:
    """Return the recipe that says how the logged rates will go on, if one does."""
    text, nearest = recognition
    if nearest is not None and nearest.leaves_at is None:
        text = nearest.text
    if text is None or not ("multistep" in text or "piecewise" in text):
        return text

    # The first few rows of a decay also fit a staircase, which would hold the last of them.
    is_decaying = len(rate.values) > 2 and np.all(np.diff(rate.values[-3:]) < 0)
    if is_decaying:
        tolerances = np.full(len(rate.values), ROUGH_TOLERANCE * rate.values.max())
        target = Target(rate.steps, rate.values, tolerances)
        with _ignore_trial_warnings():
            return next(_fit_families(smooth_families(rate.steps, rate.values), target), None)
    if "piecewise" in text:  # Levels that are spelled out say no more than the log does.
        return None
    return text


@contextlib.contextmanager
def _ignore_trial_warnings() -> Iterator[None]:
    """The numbers that a fit tries may overflow, and may make the recipes warn."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _exact_candidates(target: Target) -> Iterator[str]:
    """Yield the recipes that fit, and last of all the levels spelled out, if there are few."""
    yield from _fitting_recipes(target)
    levels = spell_out_levels(target.steps, target.rates)
    if levels is not None:
        yield levels


def _fitting_recipes(target: Target) -> Iterator[str]:
    """Yield the text of each recipe that fits, simplest first. Each is fitted only on demand."""
    peak = target.rates.max()
    if peak == target.rates.min():
        if peak > 0:
            yield f"constant({peak:.7g})"
        return
    yield from _fit_families(staircase_families(target.steps, target.rates), target)
    # A curve with as many unknowns as there are different rates would pass through any of them.
    distinct_count = len(np.unique(target.rates))
    families = smooth_families(target.steps, target.rates)
    simple_enough = (family for family in families if family.unknown_count < distinct_count)
    yield from _fit_families(simple_enough, target)


def _fit_families(families: Iterable[Family], target: Target) -> Iterator[str]:
    sample = target.sample()
    for family in families:
        text = fit_family(family, target, sample)
        if text is not None:
            yield text


def _find_departure(series: Series, target: Target) -> Resemblance | None:
    """Bisect for the longest opening that a recipe fits, and say where the rates leave it."""
    best = None
    fitting_length = 0  # A recipe is known to hold for this many rates.
    failing_length = len(target.rates)  # No better one was found for this many.
    too_short = max(_FEWEST_FOLLOWING - 1, int(_LEAST_FOLLOWING_SHARE * len(target.rates)))
    length = failing_length // 2
    for _ in range(_MOST_BISECTIONS):
        if not max(fitting_length, too_short) < length < failing_length:
            break
        resemblance, reach = _fit_opening(series, target, length)
        if reach <= fitting_length:
            failing_length = length
            length = (fitting_length + failing_length) // 2
            continue
        best = resemblance
        fitting_length = reach
        # A recipe that holds well past what it was fitted to is likely right, so look just beyond.
        is_likely_right = reach > 1.05 * length
        length = reach + 3 if is_likely_right else (fitting_length + failing_length) // 2
    return best


def _fit_opening(series: Series, target: Target, length: int) -> tuple[Resemblance | None, int]:
    """Fit a recipe to the first `length` rates. Return it, and the number that it holds for."""
    text = next(_fitting_recipes(target.select(slice(length))), None)
    if text is None:
        return None, 0
    difference = compare_rates(series, parse(text)).first_difference
    if difference is None:
        return None, 0
    return Resemblance(text, *difference), int(np.searchsorted(target.steps, difference.step))
