"""Fitting the numbers of one recipe to logged rates, and rounding them as a person would have."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.logs._analysis.check import OFFSETS
from paceline.logs._analysis.families import Family, Numbers

_SAMPLES = 300
_ITERATIONS = 40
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
        """Levenberg and Marquardt's least squares, with no number below 0."""
        free = [name for name in start if name not in fixed]
        numbers, errors = start, self._errors(start, self._sample)
        cost, damping = float(errors @ errors), 1e-6
        for _ in range(_ITERATIONS if free and math.isfinite(cost) else 0):
            slopes = np.column_stack([self._slope(numbers, name, errors) for name in free])
            # One that is pressed against 0 would spoil the step of the others.
            slopes[:, (slopes.T @ errors > 0) & [numbers[name] == 0 for name in free]] = 0
            norms = np.linalg.norm(slopes, axis=0) + 1e-300
            slopes /= norms
            normal, gradient = slopes.T @ slopes, slopes.T @ errors
            while damping < 1e3:
                moves = np.linalg.solve(normal + damping * np.eye(len(free)), gradient) / norms
                moved = zip(free, moves.tolist(), strict=True)
                trial = numbers | {name: max(numbers[name] - move, 0.0) for name, move in moved}
                trial_errors = self._errors(trial, self._sample)
                if (trial_cost := float(trial_errors @ trial_errors)) < cost:
                    break
                damping *= 30
            else:
                break
            has_settled = trial_cost > 0.995 * cost or trial_cost < 1e-6
            numbers, errors, cost = trial, trial_errors, trial_cost
            damping = max(damping / 30, 1e-14)
            if has_settled:
                break
        return numbers, cost

    def _likely(self, name: str) -> list[float]:
        """A rate often ends at 0, and a run within one more line of its log."""
        if name != "total":
            return [0.0] if name in _LEVELS else []
        before, last = self._target.steps[-2:].tolist()
        return [end for end in _roundings(last + 1) if last <= end <= 2 * last - before][:1]

    def _slope(
        self, numbers: Numbers, name: str, errors: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        size = 1e-7 * (self._peak if name in _LEVELS else numbers[name] or 1)
        for nudge in size, -size:
            nudged = self._errors({**numbers, name: numbers[name] + nudge}, self._sample)
            if np.isfinite(slope := (nudged - errors) / nudge).all():
                return slope
        return np.zeros(len(errors))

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
