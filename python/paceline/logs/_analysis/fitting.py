"""Fitting the numbers of one recipe to logged rates, and rounding them as a person would have."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Floats, Indices, Steps
from paceline._support.extras import needs_extra
from paceline.logs._analysis.check import OFFSETS, rates_at_offset
from paceline.logs._analysis.families import Family, Numbers

_SAMPLE_SIZE = 300  # The solver sees about this many rates. Its answer is then checked on all.
_MOST_EVALUATIONS = 200
_LARGEST_ERROR = 1e30  # In tolerances. The solver needs finite errors.
_MOST_DIGITS = 10
_NEGLIGIBLE_COST = 2  # Fixing a number at its true value seldom adds more to the squared errors.
# These numbers are rates that may be 0, so the solver moves them in units of the peak.
_RATE_NAMES = ("start", "low", "end")


class Target(NamedTuple):
    """Logged rates, and how far a schedule may be from each."""

    steps: Steps
    rates: Floats
    tolerances: Floats

    def select(self, chosen: slice | Indices) -> "Target":
        """Return the rates at those indices."""
        return Target(self.steps[chosen], self.rates[chosen], self.tolerances[chosen])

    def sample(self) -> "Target":
        """Return a sample that is denser at the ends and round the peak, where short phases lie."""
        count = len(self.rates)
        last = count - 1
        peak_index = int(self.rates.argmax())
        evenly_spaced = np.linspace(0, last, _SAMPLE_SIZE).astype(np.intp)
        distances = np.geomspace(1, count, _SAMPLE_SIZE // 10).astype(np.intp) - 1
        near_ends = [distances, last - distances]
        near_peak = [peak_index - distances, peak_index + distances]
        indices = np.concatenate([evenly_spaced, *near_ends, *near_peak])
        return self.select(np.unique(indices.clip(0, last)))


class _Solution(NamedTuple):
    numbers: Numbers
    cost: float  # The sum of the squared errors over the sample, in tolerances.


class Fit(NamedTuple):
    """A recipe that fits the rates."""

    text: str
    digits: int  # The significant digits of all its fitted numbers. Fewer are likelier.


def fit_family(family: Family, target: Target, sample: Target) -> Fit | None:
    """Return the family's recipe with the roundest numbers that fit, or None if none do.

    Args:
        family: The recipe to fit.
        target: All the logged rates.
        sample: The result of `target.sample()`.
    """
    unknown_count = family.unknown_count
    if len(sample.rates) <= unknown_count or len(np.unique(sample.rates)) < unknown_count:
        return None  # Anything would fit.
    first_fitter = _Fitter(family, target, sample, offset=0)
    solutions = [first_fitter.solve(guess, fixed=()) for guess in family.guesses]
    start = min(solutions, key=lambda solution: solution.cost).numbers

    # A decay that is cut short fixes its slope and not its end, so either may be the round one.
    orders = [list(start)]
    rates_last = sorted(start, key=lambda name: name in _RATE_NAMES)
    if rates_last not in orders:
        orders.append(rates_last)

    candidates = []
    # A rate may be logged a step early or late, but not a whole epoch where those are fractional.
    offsets = (0,) if np.any(target.steps % 1) else OFFSETS
    for offset in offsets:
        fitter = _Fitter(family, target, sample, offset)
        for order in orders:
            numbers = fitter.round_numbers(start, order)
            if numbers is not None:
                candidates.append(numbers)
    if not candidates:
        return None
    roundest = min(candidates, key=_count_digits)
    return Fit(_format_recipe(family, roundest), _count_digits(roundest))


class _Fitter:
    """Fits one family, taking the rate logged at step t for the schedule's at t + offset."""

    def __init__(self, family: Family, target: Target, sample: Target, offset: int) -> None:
        self._family = family
        self._target = target
        self._sample = sample
        self._offset = offset
        self._peak = float(sample.rates.max())

    def round_numbers(self, start: Numbers, order: list[str]) -> Numbers | None:
        """Fix each number in turn at its roundest value that lets the rest be fitted.

        Returns:
            The numbers, or None if they do not fit every rate.
        """
        # A fit at another offset may have pushed a restart across a logged step, from where the
        # solver cannot bring it back. So one of the first guesses may be the better start.
        start = min([start, *self._family.guesses], key=self._cost)
        best = self.solve(start, fixed=())
        if not best.cost <= len(self._sample.rates):
            return None
        # Least squares may leave one rate just outside, until all the numbers are round. So the
        # first try also takes a rounding that only keeps the errors about as small.
        for is_lenient in (True, False):
            numbers = self._round_in_turn(best, order, is_lenient)
            if self._fits(numbers):
                return numbers
        return None

    def _round_in_turn(self, solution: _Solution, order: list[str], is_lenient: bool) -> Numbers:
        fixed = set()
        for name in order:
            fixed.add(name)
            for value in [*self._likely_values(name), *_roundings(solution.numbers[name])]:
                trial = self.solve({**solution.numbers, name: value}, fixed)
                is_as_near = is_lenient and trial.cost <= solution.cost + _NEGLIGIBLE_COST
                if is_as_near or self._fits(trial.numbers):
                    solution = trial
                    break
        return solution.numbers

    def solve(self, start: Numbers, fixed: Collection[str]) -> _Solution:
        """Find the least squares over the numbers that are not fixed, with none below 0."""
        with needs_extra("logs"):
            from scipy.optimize import leastsq  # It is slow to import.

        scales = {name: self._scale(name, start[name]) for name in start if name not in fixed}

        def numbers_at(position: Floats) -> Numbers:
            numbers = dict(start)
            for name, coordinate in zip(scales, position.tolist(), strict=True):
                numbers[name] = abs(start[name] + (coordinate - 1) * scales[name])
            return numbers

        def errors_at(position: Floats) -> Floats:
            return self._sample_errors(numbers_at(position))

        # The position starts at 1 and not at 0, which gives the solver's finite differences a size.
        position = np.ones(len(scales))
        if scales:
            position, *_ = leastsq(
                errors_at,
                position,
                ftol=1e-3,
                xtol=1e-12,
                maxfev=_MOST_EVALUATIONS,
                full_output=True,
            )
        numbers = numbers_at(position)
        return _Solution(numbers, self._cost(numbers))

    def _scale(self, name: str, value: float) -> float:
        """Return the unit in which the solver moves a number."""
        if name in _RATE_NAMES:
            return self._peak
        return value or 1

    def _likely_values(self, name: str) -> list[float]:
        """A rate often ends at 0, and a run often ends within one more line of its log."""
        if name in _RATE_NAMES:
            return [0.0]
        if name == "total":
            previous_step, last_step = self._target.steps[-2:].tolist()
            next_step = 2 * last_step - previous_step
            for total in _roundings(last_step + 1):
                if last_step <= total <= next_step:
                    return [total]
        return []

    def _fits(self, numbers: Numbers) -> bool:
        """Whether every rate is within its tolerance. The sample is tried first, as it is quick."""
        targets = (self._sample, self._target)
        return all(np.abs(self._errors(numbers, target)).max() <= 1 for target in targets)

    def _cost(self, numbers: Numbers) -> float:
        return float(np.square(self._sample_errors(numbers)).sum())

    def _sample_errors(self, numbers: Numbers) -> Floats:
        return np.fmin(self._errors(numbers, self._sample), _LARGEST_ERROR)

    def _errors(self, numbers: Numbers, target: Target) -> Floats:
        """Return the errors in tolerances. They are infinite if the recipe refuses the numbers."""
        try:
            schedule = self._family.build(**numbers)
            rates = rates_at_offset(schedule, target.steps, self._offset)
        except ValueError:
            return np.full(len(target.rates), np.inf)
        return np.asarray((rates - target.rates) / target.tolerances)


def _roundings(value: float) -> list[float]:
    """Return the value rounded to 1, 2, 3 and more significant digits, without repeats."""
    rounded = [float(f"{value:.{decimals}e}") for decimals in range(_MOST_DIGITS)]
    return list(dict.fromkeys(rounded))


def _count_digits(numbers: Numbers) -> int:
    """Return how many significant digits the numbers have in all."""
    mantissas = [f"{value:.11e}".partition("e")[0] for value in numbers.values()]
    return sum(len(mantissa.replace(".", "").rstrip("0")) for mantissa in mantissas)


def _format_recipe(family: Family, numbers: Numbers) -> str:
    """Fill in the family's text, and leave out the keywords that are at their default of 0."""
    text = family.text.format(**{name: f"{value:.12g}" for name, value in numbers.items()})
    return text.replace(", low=0)", ")").replace(", low=0,", ",").replace(", start=0)", ")")
