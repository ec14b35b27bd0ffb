"""Which schedule logged rates follow, or where they leave it.

Each recipe of `families` is tried, with the roundest numbers that fit, and the simplest wins. Up to
12 held levels that follow none are spelled out with `piecewise`. With a known length, a linear or
cosine decay is recognised from its first few rates. Without one, a decay is named only once the
rate has fallen far enough to show where it ends.

If nothing fits every rate, the answer is a decay that the rates follow after a warm-up of their
own, or a recipe that fits roughly, or else the recipe that the run began with.

A recipe's peak was logged, or lies between two lines. Only for a log that begins in mid-decay, as
that of a resumed job does, is a round one inferred.
"""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve
from paceline.logs._analysis.check import compare_rates, rate_tolerances
from paceline.logs._analysis.families import (
    Family,
    decays_of_any_length,
    decays_of_length,
    smooth_families,
    spell_out_levels,
    staircase_families,
)
from paceline.logs._analysis.fitting import Fit, Target, fit_family
from paceline.logs._log import Log, Series
from paceline.parsing import parse

ROUGH_TOLERANCE = 0.005  # A recipe fits roughly if it is within this share of the peak.
_LARGEST_RATE = 1e100  # A fit to larger numbers would overflow.
# Rates can be said to leave a schedule only if at least this many of them follow it, and more than
# this share of them.
_FEWEST_FOLLOWING = 8
_LEAST_FOLLOWING_SHARE = 1 / 16
_MOST_BISECTIONS = 7
_FEWEST_IN_A_DECAY = 2  # A decay that is fitted alone needs this many rates.
# A fall of at most this many tolerances may be a slow decay that was rounded, and not a cut.
_LEAST_CUT = 2
# A fall of this many tolerances fixes a decay's length to within a few percent.
_LEAST_SHOWN_DECAY = 50
# A peak may be this many of the moves from one line to the next above the highest logged rate.
_MOVES_TO_PEAK = 2
# A recipe's peak is looked for at these multiples of the steps so far.
_PEAK_PROBES = np.append(0, np.geomspace(1e-4, 100, 4000))


class Resemblance(NamedTuple):
    """A schedule that the rates follow up to a step, or from a step on, or else only roughly.

    Attributes:
        text: The schedule's text.
        leaves_at: The first step at which the rates differ from it, if they began with it.
        logged: The logged rate at that step.
        expected: The schedule's rate at that step.
        joins_at: The step from which the rates follow it, if their warm-up does not.
    """

    text: str
    leaves_at: float | None = None
    logged: float | None = None
    expected: float | None = None
    joins_at: float | None = None


class Recognition(NamedTuple):
    """What logged rates follow. At most one of the fields is set."""

    exact: str | None = None  # The text of a schedule that `check` accepts.
    nearest: Resemblance | None = None


def recognise(log: Log, rate: Curve, total: float | None = None) -> Recognition:
    """Find a schedule that fits every logged rate, or else one that fits in part or roughly.

    Args:
        log: The log.
        rate: Its finite learning rates.
        total: The run's length. By default it is the one that the log states, if any.
    """
    peak = rate.values.max()
    if not 0 < peak < _LARGEST_RATE or rate.values.min() < 0 or len(rate.values) < 2:
        return Recognition()
    if rate.step(-1) <= max(rate.step(0), 0):
        return Recognition()
    total = total or log._lengths.get(rate.unit)
    series = log._find(rate.name)
    target = target_of(log, rate)
    rough_target = loosened(target)

    with _ignore_trial_warnings():
        for text in _exact_candidates(target, total):
            if compare_rates(series, parse(text)).first_difference is None:
                return Recognition(exact=text)
        nearest = (
            _fit_after_warmup(target, total)
            or _fit_after_warmup(rough_target, total)
            or _fit_roughly(rough_target, total)
            or _find_departure(series, target, total)
        )
    return Recognition(nearest=nearest)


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
        target = loosened(Target(rate.steps, rate.values, np.zeros(len(rate.values))))
        with _ignore_trial_warnings():
            fits = _fit_families(smooth_families(rate.steps, rate.values), target)
            return next((fit.text for fit in fits), None)
    if "piecewise" in text:  # Levels that are spelled out say no more than the log does.
        return None
    return text


def target_of(log: Log, rate: Curve) -> Target:
    """Return a log's finite rates, with the precision to which it printed them."""
    finite_series = log._find(rate.name)._replace(steps=rate.steps, values=rate.values)
    return Target(rate.steps, rate.values, rate_tolerances(finite_series, rate.values))


def loosened(target: Target) -> Target:
    """Return the target of a rough fit."""
    tolerances = np.maximum(target.tolerances, ROUGH_TOLERANCE * target.rates.max())
    return target._replace(tolerances=tolerances)


def shows_its_decay(target: Target) -> bool:
    """Whether the rate has fallen far enough to show where its decay will end."""
    lowest = target.rates[target.rates.argmax() :].min()
    has_halved = lowest <= target.rates.max() / 2
    return bool(has_halved or _fall_in_tolerances(target) >= _LEAST_SHOWN_DECAY)


@contextlib.contextmanager
def _ignore_trial_warnings() -> Iterator[None]:
    """The numbers that a fit tries may overflow, and may make the recipes warn."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _exact_candidates(target: Target, total: float | None) -> Iterator[str]:
    """Yield the recipes that fit, and last of all the levels spelled out, if there are few."""
    yield from _fitting_recipes(target, total)
    levels = spell_out_levels(target.steps, target.rates)
    if levels is not None and _has_only_clear_cuts(target):
        yield levels


def _fit_roughly(rough_target: Target, total: float | None) -> Resemblance | None:
    text = next(_fitting_recipes(rough_target, total), None)
    return None if text is None else Resemblance(text)


def _fit_after_warmup(target: Target, total: float | None) -> Resemblance | None:
    """Fit the decay alone, since trainers have many ways to warm up."""
    peak_index = int(target.rates.argmax())
    decay = target.select(slice(peak_index + 1, None))
    is_at_peak_at_first = target.rates[peak_index] - target.rates[0] <= target.tolerances[0]
    if is_at_peak_at_first or len(decay.rates) < _FEWEST_IN_A_DECAY:
        return None
    choices = []
    if total is not None:
        choices.append(decays_of_length(target.steps, target.rates, total))
    if shows_its_decay(target):
        choices.append(decays_of_any_length(target.steps, target.rates))
    for families in choices:
        fits = list(_fit_families(families, target, part=decay))
        if fits:
            # A line fits with any warm-up, and only the true one gives it a round peak.
            roundest = min(fits, key=lambda fit: fit.digits)
            return Resemblance(roundest.text, joins_at=decay.steps[0].item())
    return None


def _fitting_recipes(target: Target, total: float | None = None) -> Iterator[str]:
    """Yield the text of each recipe that fits, simplest first. Each is fitted only on demand."""
    peak = target.rates.max()
    if peak == target.rates.min():
        if peak > 0:
            yield f"constant({peak:.7g})"
        return
    for fit in _fit_families(_families_for(target, total), target):
        yield fit.text


def _families_for(target: Target, total: float | None) -> Iterator[Family]:
    """Yield the families that the rates could tell from the others."""
    steps = target.steps
    rates = target.rates
    if steps[-1] <= 0:
        return
    fall = _fall_in_tolerances(target)
    if _has_only_clear_cuts(target):
        yield from staircase_families(steps, rates)
    if fall > 0 and total is not None:
        yield from decays_of_length(steps, rates, total)
    if fall > 0 and not shows_its_decay(target):
        return  # Almost any decay would fit.

    # A curve with as many unknowns as there are different rates would pass through any of them.
    distinct_count = len(np.unique(rates))
    for family in smooth_families(steps, rates):
        if family.unknown_count < distinct_count:
            yield family


def _has_only_clear_cuts(target: Target) -> bool:
    """A slow decay that is printed with few digits also falls in steps, of one last digit each."""
    falls = -np.diff(target.rates) / target.tolerances[1:]
    return not np.any((falls > 0) & (falls <= _LEAST_CUT))


def _fall_in_tolerances(target: Target) -> float:
    """Return how far the rate has fallen since its peak, in the tolerances of its lowest value."""
    since_peak = target.select(slice(int(target.rates.argmax()), None))
    lowest = int(since_peak.rates.argmin())
    return float((since_peak.rates[0] - since_peak.rates[lowest]) / since_peak.tolerances[lowest])


def _fit_families(
    families: Iterable[Family], target: Target, part: Target | None = None
) -> Iterator[Fit]:
    """Yield the recipes that fit the target, or that part of it, and that keep to its peak."""
    fitted = target if part is None else part
    sample = fitted.sample()
    for family in families:
        fit = fit_family(family, fitted, sample)
        if fit is not None and _has_a_credible_peak(fit.text, target):
            yield fit


def _has_a_credible_peak(text: str, target: Target) -> bool:
    """Whether the recipe goes no higher than the rates can have gone between two lines.

    The log of a resumed job begins after the peak. There, only a round one is believed.
    """
    peak = float(parse(text)(_PEAK_PROBES * target.steps[-1]).max())
    index = int(target.rates.argmax())
    largest_move = np.abs(np.diff(target.rates[max(index - 1, 0) : index + 2])).max()
    if peak <= target.rates[index] + target.tolerances[index] + _MOVES_TO_PEAK * largest_move:
        return True
    is_round = math.isclose(peak, float(f"{peak:.2g}"), rel_tol=1e-3)
    return index == 0 and is_round and shows_its_decay(target)


def _find_departure(series: Series, target: Target, total: float | None) -> Resemblance | None:
    """Bisect for the longest opening that a recipe fits, and say where the rates leave it."""
    best = None
    fitting_length = 0  # A recipe is known to hold for this many rates.
    failing_length = len(target.rates)  # No better one was found for this many.
    too_short = max(_FEWEST_FOLLOWING - 1, int(_LEAST_FOLLOWING_SHARE * len(target.rates)))
    length = failing_length // 2
    for _ in range(_MOST_BISECTIONS):
        if not max(fitting_length, too_short) < length < failing_length:
            break
        resemblance, reach = _fit_opening(series, target, length, total)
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


def _fit_opening(
    series: Series, target: Target, length: int, total: float | None
) -> tuple[Resemblance | None, int]:
    """Fit a recipe to the first `length` rates. Return it, and the number that it holds for."""
    text = next(_fitting_recipes(target.select(slice(length)), total), None)
    if text is None:
        return None, 0
    difference = compare_rates(series, parse(text)).first_difference
    if difference is None:
        return None, 0
    return Resemblance(text, *difference), int(np.searchsorted(target.steps, difference.step))
