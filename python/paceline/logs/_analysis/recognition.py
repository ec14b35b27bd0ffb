"""Which schedule logged rates follow, or where they leave it."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from paceline.logs._analysis.check import check, tolerances
from paceline.logs._analysis.curves import Curve
from paceline.logs._analysis.families import families, held_levels, staircases
from paceline.logs._analysis.fitting import Target, fitted
from paceline.logs._log import Log, Series
from paceline.parsing import parse

ROUGHLY = 0.005  # Of the peak.
_FEWEST = 8  # Values that must follow a schedule before they can be said to leave it.
_ATTEMPTS = 7


class Resemblance(NamedTuple):
    """A schedule that the rates follow up to a step, or else only roughly."""

    text: str
    leaves_at: float | None = None
    logged: float | None = None
    expected: float | None = None


def recognise(log: Log, rate: Curve) -> tuple[str | None, Resemblance | None]:
    """Text that `check` accepts, or else the nearest thing to it."""
    if not 0 < rate.values.max() < 1e100 or rate.values.min() < 0 or len(rate.values) < 2:
        return None, None
    series = log._find(rate.name)
    finite = series._replace(steps=rate.steps, values=rate.values)
    target = Target(rate.steps, rate.values, tolerances(finite, rate.values))
    # Trial numbers overflow, and draw advice from the recipes.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for text in chain(_texts(target), filter(None, [held_levels(rate.steps, rate.values)])):
            if check(series, parse(text)).first_difference is None:
                return text, None
        if (departure := _departure(series, target)) is not None:
            return None, departure
        loose = np.maximum(target.tolerances, ROUGHLY * rate.values.max())
        return None, next(map(Resemblance, _texts(target._replace(tolerances=loose))), None)


def continuation(rate: Curve, exact: str | None, nearest: Resemblance | None) -> str | None:
    """Given what `recognise` found, the recipe that says how the rates will go on, if one does."""
    text = exact or (nearest.text if nearest and nearest.leaves_at is None else None)
    if text is None or not ("multistep" in text or "piecewise" in text):
        return text
    # The first few rows of a decay also fit a staircase, which would hold the last of them.
    if len(rate.values) > 2 and np.all(np.diff(rate.values[-3:]) < 0):
        loose = np.full(len(rate.values), ROUGHLY * rate.values.max())
        target = Target(rate.steps, rate.values, loose)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            texts = (fitted(each, target, target.sample()) for each in families(*target[:2]))
            return next(filter(None, texts), None)
    return None if "piecewise" in text else text  # Held levels say no more than the log does.


def _texts(target: Target) -> Iterator[str]:
    if (peak := target.rates.max()) == target.rates.min():
        yield from [f"constant({peak:.7g})"] if peak > 0 else []
        return
    sample = target.sample()
    count = len(np.unique(target.rates))  # A curve with as many unknowns passes through any.
    curves = (each for each in families(*target[:2]) if len(each.guesses[0]) < count)
    for family in chain(staircases(*target[:2]), curves):
        if (text := fitted(family, target, sample)) is not None:
            yield text


def _departure(series: Series, target: Target) -> Resemblance | None:
    """Bisects for the longest opening that a recipe fits. A fit shows how far it holds."""
    best, fits, fails = None, 0, len(target.rates)
    length = fails // 2
    for _ in range(_ATTEMPTS):
        if not max(fits, _FEWEST - 1, len(target.rates) // 16) < length < fails:
            break
        text = next(_texts(target.part(slice(length))), None)
        difference = None if text is None else check(series, parse(text)).first_difference
        reach = 0 if difference is None else int(np.searchsorted(target.steps, difference.step))
        if text is None or difference is None or reach <= fits:
            fails = length
            length = (fits + fails) // 2
            continue
        best, fits = Resemblance(text, *difference), reach
        # If it held well past what it was fitted to, it is likely right: look just beyond.
        length = fits + 3 if fits > 1.05 * length else (fits + fails) // 2
    return best
