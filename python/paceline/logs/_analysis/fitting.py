"""Fitting the numbers of one recipe to logged rates, and rounding them as a person would have."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.extras import needs_extra
from paceline.logs._analysis.check import OFFSETS
from paceline.logs._analysis.families import Family, Numbers

_SAMPLES = 300
_EVALUATIONS = 200
_REFUSED = 1e30  # In tolerances. The solver needs finite errors.
_DIGITS = 10
_LEVELS = ("start", "low", "end")  # Rates that may be 0, and so are measured against the peak.


class Target(NamedTuple):
    steps: NDArray[Any]
    rates: NDArray[np.float64]
    tolerances: NDArray[np.float64]

    def part(self, chosen: slice | NDArray[np.intp]) -> "Target":
        return Target(self.steps[chosen], self.rates[chosen], self.tolerances[chosen])

    def sample(self) -> "Target":
        """Evenly spaced, and denser at the ends and round the peak, where short phases lie."""
        count, top = len(self.rates), int(self.rates.argmax())
        near = np.geomspace(1, count, _SAMPLES // 10).astype(np.intp) - 1
        even = np.linspace(0, count - 1, _SAMPLES).astype(np.intp)
        chosen = np.concatenate([even, near, count - 1 - near, top - near, top + near])
        return self.part(np.unique(chosen.clip(0, count - 1)))


def fitted(family: Family, target: Target, sample: Target) -> str | None:
    """The family's text with the roundest numbers that fit, at whichever offset is roundest."""
    unknowns = len(family.guesses[0])
    if len(sample.rates) <= unknowns or len(np.unique(sample.rates)) < unknowns:
        return None  # Anything would fit.
    rough = _Fit(family, target, sample, 0)
    start, _ = min((rough.solved(each, set()) for each in family.guesses), key=lambda fit: fit[1])
    # A decay that is cut short fixes its slope and not its end, so either may be the round one.
    orders = dict.fromkeys([tuple(start), tuple(sorted(start, key=_LEVELS.__contains__))])
    found = [
        numbers
        for offset, order in itertools.product(OFFSETS, orders)
        if (numbers := _Fit(family, target, sample, offset).rounded(start, order)) is not None
    ]
    if not found:
        return None
    best = min(found, key=lambda numbers: sum(map(_figures, numbers.values())))
    text = family.text.format(**{name: f"{value:.12g}" for name, value in best.items()})
    return text.replace(", low=0)", ")").replace(", low=0,", ",").replace(", start=0)", ")")


class _Fit:
    def __init__(self, family: Family, target: Target, sample: Target, offset: int) -> None:
        self._family, self._target, self._sample, self._offset = family, target, sample, offset
        self._peak = float(sample.rates.max())

    def rounded(self, start: Numbers, order: tuple[str, ...]) -> Numbers | None:
        """Fixes each number in turn at its roundest value that lets the rest be fitted."""
        # A fit at another offset may have pushed a restart across a logged step, for good.
        start = min([start, *self._family.guesses], key=lambda each: self.solved(each, {*each})[1])
        numbers, cost = self.solved(start, set())
        if not cost <= len(self._sample.rates):
            return None
        fixed: set[str] = set()
        for name in order:
            fixed.add(name)
            for value in [*self._likely(name), *_roundings(numbers[name])]:
                trial, trial_cost = self.solved({**numbers, name: value}, fixed)
                # Least squares may leave one value just outside, until the rest are round too.
                is_near = trial_cost <= cost + 1 and not self._fits(numbers)
                if is_near or self._fits(trial):
                    numbers, cost = trial, trial_cost
                    break
        return numbers if self._fits(numbers) else None

    def solved(self, start: Numbers, fixed: set[str]) -> tuple[Numbers, float]:
        """The least squares over the numbers that are not fixed, with none below 0."""
        with needs_extra("logs"):
            from scipy.optimize import leastsq  # It is slow to import.

        free = [name for name in start if name not in fixed]
        scales = [self._peak if name in _LEVELS else start[name] or 1 for name in free]

        def moved(by: NDArray[np.float64]) -> Numbers:
            """`by` starts at 1, which gives the solver's finite differences a size."""
            moves = zip(free, (by - 1).tolist(), scales, strict=True)
            return start | {name: abs(start[name] + move * scale) for name, move, scale in moves}

        def errors(by: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.fmin(self._errors(moved(by), self._sample), _REFUSED)

        best = np.ones(len(free))
        if free:
            best = leastsq(
                errors, best, ftol=1e-3, xtol=1e-12, maxfev=_EVALUATIONS, full_output=True
            )[0]
        return moved(best), float(np.square(errors(best)).sum())

    def _likely(self, name: str) -> list[float]:
        """A rate often ends at 0, and a run within one more line of its log."""
        if name != "total":
            return [0.0] if name in _LEVELS else []
        before, last = self._target.steps[-2:].tolist()
        return [end for end in _roundings(last + 1) if last <= end <= 2 * last - before][:1]

    def _fits(self, numbers: Numbers) -> bool:
        return all(
            np.abs(self._errors(numbers, each)).max() <= 1 for each in (self._sample, self._target)
        )

    def _errors(self, numbers: Numbers, target: Target) -> NDArray[np.float64]:
        """In tolerances. They are infinite for numbers that the recipe refuses."""
        try:
            values = self._family.build(**numbers)(np.maximum(target.steps + self._offset, 0))
        except ValueError:
            return np.full(len(target.rates), np.inf)
        return np.asarray((values - target.rates) / target.tolerances)


def _roundings(value: float) -> list[float]:
    return list(dict.fromkeys(float(f"{value:.{digits}e}") for digits in range(_DIGITS)))


def _figures(value: float) -> int:
    return len(f"{value:.11e}".partition("e")[0].replace(".", "").rstrip("0"))
