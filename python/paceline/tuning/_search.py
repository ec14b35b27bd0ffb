"""Which trials to run, and which rates they point to. Here a lower score is always better.

A walk tries rates along a line, until the best lies between two worse ones. The first walk has
short trials, and moves all the rates together. Several rates then each have a short walk of their
own. What is left of the budget goes to longer trials, in one more walk for each rate.

A parabola through the best trial and its neighbours, in the log of the rate, gives the best rate
for that length. `LENGTH_POWER` carries it to the next length, and at last to the whole run. With a
budget of 1, the longer trials are about a fifth of the run: three a factor of 2 apart, and a fourth
if the best is at an end. A small budget tries those factors at the short length instead, and a
large one goes on to longer trials.

With several rates, a second pass over them did no better, nor did a length power that was fitted
to the trials. Walking their ratio, in place of each rate alone, hardly moves a rate that matters
much less than the other.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paceline.tuning._bracket import (
    Scores,
    Side,
    best_rate,
    sides_at_the_best,
    sides_to_search,
    sides_to_search_beside_others,
    sides_without_a_rise,
    vertex,
)

SHORT_SHARE = 1 / 32  # A short trial's share of the run.
SHORT_STEPS = 15  # Its least length, where the budget allows.
SHORT_TRIALS = 10  # It is shortened until the budget pays for this many,
SHORT_TRIALS_PER_RATE = 4  # and for this many more for each rate after the first.
LONG_TRIALS = 4  # What is left of the budget must pay for this many trials of the next length,
LONG_TRIALS_PER_RATE = 2  # and for this many more for each rate after the first.
MOST_GROWTH = 8  # From one length to the next.
WIDE_FACTOR = 4  # Between the rates of a walk.
NARROW_FACTOR = 2  # Between the three rates that a later walk starts with.
# The best rate goes as this power of the length. Bjorck et al. (ICLR 2025) found about -0.3 for
# language models. Short trials are also held back by their short warm-ups, so this is less steep.
LENGTH_POWER = -0.25
# A shorter trial ends before a rate that is too high has done its harm, and before Adam's averages
# have settled.
TRUSTED_STEPS = 50

_FEWEST_STEPS = 5  # One to warm up, and a fifth to be scored by.
_REACH = 2e6  # How far from `start` it goes, on either side.

Rates = tuple[float, ...]  # One trial's, in the order of `start`.
# Takes each trial's rates, and a length. Gives their scores, and the steps that they took in all.
RunRound = Callable[[Sequence[Rates], int], tuple[list[float], int]]
SidesOf = Callable[[Scores], list[Side]]


class Walk(NamedTuple):
    """The scores along one rate, and the sides on which a better rate may lie.

    If both sides are open, the trials showed nothing about that rate.
    """

    scores: Scores
    open_sides: list[Side]


class Choice(NamedTuple):
    """The rates for the whole run, the last walk along each, and the length of its trials."""

    rates: Rates
    walks: list[Walk]
    steps: int


class Search:
    """Asks for trials in rounds. What it asks for depends only on the earlier rounds' scores."""

    def __init__(self, total: int, start: Rates, budget: float) -> None:
        self._total = total
        self._start = start
        self.allowance = math.floor(budget * total)  # In steps.
        self._left = self.allowance
        self._scores: dict[tuple[Rates, int], float] = {}  # By a trial's rates and its length.

        self._short_trials = SHORT_TRIALS + SHORT_TRIALS_PER_RATE * (len(start) - 1)
        self._long_trials = LONG_TRIALS + LONG_TRIALS_PER_RATE * (len(start) - 1)
        self._wanted_short = min(max(math.floor(SHORT_SHARE * total), SHORT_STEPS), total)
        self._short = min(self._wanted_short, self.allowance // self._short_trials)
        if self._short < _FEWEST_STEPS:
            raise ValueError(
                f"tune: a budget of {budget:g} runs of {total} steps is too small. It must pay for "
                f"{self._short_trials} trials of {_FEWEST_STEPS} steps, and `total` counts updates"
            )

    def choose(self, run_round: RunRound) -> Choice | None:
        """None if every trial of a last walk was ruined."""
        steps = self._short
        walks = self._walk_widely(run_round)
        while _are_closed(walks) and self._length_after(steps) > steps:
            longer = self._length_after(steps)
            centre = tuple(_scaled(vertex(walk.scores), steps, longer) for walk in walks)
            steps = longer
            walks = self._walk_each(run_round, steps, centre, NARROW_FACTOR, sides_at_the_best)
        if _are_closed(walks) and steps == self._short:
            walks = self._refine(run_round, walks)
        if any(min(walk.scores.values()) == math.inf for walk in walks):
            return None

        rates = []
        for walk, start in zip(walks, self._start, strict=True):
            shows_nothing = len(walk.open_sides) == 2
            found = rounded(_scaled(vertex(walk.scores), steps, self._total))
            rates.append(start if shows_nothing else found)
        return Choice(tuple(rates), walks, steps)

    def budget_to_trust(self, steps: int) -> float | None:
        """A budget that pays for trials of a trusted length. None if `steps` is such a length."""
        trusted = min(TRUSTED_STEPS, self._total)
        if steps >= trusted:
            return None
        short = min(self._wanted_short, trusted)
        short_count = sum(length == self._short for _, length in self._scores)
        short_count = max(short_count, self._short_trials)
        budget = (short_count * short + self._long_trials * trusted) / self._total
        unit = 10 ** (math.floor(math.log10(budget)) - 1)  # That of its second digit.
        return rounded(math.ceil(budget / unit) * unit)

    def _length_after(self, steps: int) -> int:
        return min(self._left // self._long_trials, MOST_GROWTH * steps, self._total)

    def _walk_widely(self, run_round: RunRound) -> list[Walk]:
        """Find each rate to within the wide factor, by short trials."""
        steps = self._short
        indices = range(len(self._start))
        trials = self._walk(run_round, steps, self._start, indices, WIDE_FACTOR, sides_to_search)
        open_sides = sides_without_a_rise(_along(0, trials))
        if open_sides or len(indices) == 1:
            return [Walk(_along(index, trials), open_sides) for index in indices]
        centre = _best_along(0, trials)
        walks = self._walk_each(
            run_round, steps, centre, WIDE_FACTOR, sides_to_search_beside_others
        )
        # A walk that is still open on one side may have shown nothing on the other either.
        return [
            Walk(scores, sides_without_a_rise(scores) if sides else []) for scores, sides in walks
        ]

    def _refine(self, run_round: RunRound, walks: list[Walk]) -> list[Walk]:
        """The budget pays for no longer trials, so try the narrow factor at the short length."""
        centre = tuple(best_rate(walk.scores) for walk in walks)
        finer = self._walk_each(run_round, self._short, centre, NARROW_FACTOR, sides_at_the_best)
        pairs = zip(finer, walks, strict=True)
        return [walk if fine.open_sides else fine for fine, walk in pairs]

    def _walk_each(
        self, run_round: RunRound, steps: int, centre: Rates, factor: float, sides_of: SidesOf
    ) -> list[Walk]:
        """Walk one rate after another. Each stays at its best while the later ones walk."""
        walks = []
        for index in range(len(centre)):
            later_rates = len(centre) - index - 1
            spared = LONG_TRIALS_PER_RATE * later_rates
            trials = self._walk(run_round, steps, centre, [index], factor, sides_of, spared)
            scores = _along(index, trials)
            walks.append(Walk(scores, sides_of(scores)))
            centre = _best_along(index, trials)
        return walks

    def _walk(
        self,
        run_round: RunRound,
        steps: int,
        centre: Rates,
        moving: Sequence[int],
        factor: float,
        sides_of: SidesOf,
        spared: int = 0,
    ) -> dict[Rates, float]:
        """Try `centre` and a point on either side, and go on outwards while a side is open.

        Args:
            moving: The indices of the rates that move, all by one factor.
            spared: The trials of this length that it must leave in the budget.

        Returns:
            The score of each trial of this length that lies on the line.
        """
        lead = moving[0]
        wanted = [centre[lead], centre[lead] / factor, centre[lead] * factor]
        while True:
            points = [_moved(centre, moving, rate) for rate in wanted]
            points = [point for point in points if (point, steps) not in self._scores]
            points = points[: max(self._left // steps - spared, 0)]
            if not points:
                return self._trials_on_line(steps, centre, moving)
            found, spent = run_round(points, steps)
            self._left -= spent
            for point, score in zip(points, found, strict=True):
                self._scores[point, steps] = score

            scores = _along(lead, self._trials_on_line(steps, centre, moving))
            beyond = {"lower": min(scores) / WIDE_FACTOR, "higher": max(scores) * WIDE_FACTOR}
            wanted = [beyond[side] for side in sides_of(scores)]
            wanted = [rate for rate in wanted if 1 / _REACH < rate / self._start[lead] < _REACH]

    def _trials_on_line(
        self, steps: int, centre: Rates, moving: Sequence[int]
    ) -> dict[Rates, float]:
        fixed = {index: rounded(rate) for index, rate in enumerate(centre) if index not in moving}
        return {
            rates: score
            for (rates, length), score in self._scores.items()
            if length == steps and all(rates[index] == rate for index, rate in fixed.items())
        }


def rounded(rate: float) -> float:
    """So that a rate that is printed is the rate itself."""
    return float(f"{rate:.3g}")


def _moved(centre: Rates, moving: Sequence[int], lead_rate: float) -> Rates:
    """The first of the moving rates goes to `lead_rate`, and the others keep their ratio to it."""
    rates = list(centre)
    for index in moving:
        rates[index] = lead_rate * (centre[index] / centre[moving[0]])
    return tuple(map(rounded, rates))


def _along(index: int, trials: dict[Rates, float]) -> Scores:
    return {rates[index]: score for rates, score in trials.items()}


def _best_along(index: int, trials: dict[Rates, float]) -> Rates:
    best = best_rate(_along(index, trials))
    return next(rates for rates in trials if rates[index] == best)


def _are_closed(walks: Sequence[Walk]) -> bool:
    return not any(walk.open_sides for walk in walks)


def _scaled(rate: float, steps: int, to_steps: int) -> float:
    return rate * math.pow(to_steps / steps, LENGTH_POWER)
