"""Which trials to run, and which rate they point to. Here a lower score is always better."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

SHORT_SHARE = 1 / 32  # A short trial's share of the run.
SHORT_STEPS = 15  # Its least length, where the budget allows.
SHORT_TRIALS = 10  # It is shortened until the budget pays for this many.
LONG_TRIALS = 4  # What is left of the budget must pay for this many trials of the next length.
MOST_GROWTH = 8  # From one length to the next.
WIDE_FACTOR = 4  # Between the rates of a walk.
NARROW_FACTOR = 2  # Between the three rates that a later walk starts with.
CLEARLY_WORSE = 0.01  # A share of the best score.
# The best rate goes as this power of the length. Bjorck et al. (ICLR 2025) found about -0.3 for
# language models. Short trials are also held back by their short warm-ups, so this is less steep.
LENGTH_POWER = -0.25

_FEWEST_STEPS = 5  # One to warm up, and a fifth to be scored by.
_REACH = 2e6  # How far from `start` it goes, on either side.

Scores = Mapping[float, float]  # By rate. A ruined trial's is infinite.
Side = Literal["lower", "higher"]
# Takes rates and a length. Gives the trials' scores in that order, and the steps that they took.
RunRound = Callable[[Sequence[float], int], tuple[list[float], int]]


class Choice(NamedTuple):
    """A rate for the whole run, and the sides on which a better one may lie.

    If both sides are open, the trials showed nothing, and the rate is `start`.
    """

    rate: float
    open_sides: list[Side]


class Search:
    """Asks for trials in rounds. What it asks for depends only on the earlier rounds' scores."""

    def __init__(self, total: int, start: float, budget: float) -> None:
        self._total = total
        self._start = start
        self.allowance = math.floor(budget * total)  # In steps.
        self._left = self.allowance
        wanted = max(math.floor(SHORT_SHARE * total), SHORT_STEPS)
        self._short = min(wanted, self.allowance // SHORT_TRIALS, total)
        self._scores: dict[int, dict[float, float]] = {}
        if self._short < _FEWEST_STEPS:
            raise ValueError(
                f"tune: a budget of {budget:g} runs of {total} steps is too small. It must pay for "
                f"{SHORT_TRIALS} trials of {_FEWEST_STEPS} steps, and `total` counts updates"
            )

    def choose(self, run_round: RunRound) -> Choice | None:
        """None if every trial of the last length was ruined."""
        steps = self._short
        scores = self._walk(run_round, steps, self._start, WIDE_FACTOR, _sides_to_search)
        open_sides = _sides_without_a_rise(scores)
        while not open_sides and self._length_after(steps) > steps:
            longer = self._length_after(steps)
            centre = _scaled(_vertex(scores), steps, longer)
            steps = longer
            scores = self._walk(run_round, steps, centre, NARROW_FACTOR, _sides_at_the_best)
            open_sides = _sides_at_the_best(scores)
        if not open_sides and steps == self._short:
            scores = self._walk(run_round, steps, _best(scores), NARROW_FACTOR, _sides_at_the_best)
        if min(scores.values()) == math.inf:
            return None
        if len(open_sides) == 2:
            return Choice(self._start, open_sides)
        return Choice(_rounded(_scaled(_vertex(scores), steps, self._total)), open_sides)

    def _length_after(self, steps: int) -> int:
        return min(self._left // LONG_TRIALS, MOST_GROWTH * steps, self._total)

    def _walk(
        self,
        run_round: RunRound,
        steps: int,
        centre: float,
        factor: float,
        open_sides: Callable[[Scores], list[Side]],
    ) -> Scores:
        """Try `centre` and a rate on either side, and go on outwards while a side is open."""
        scores = self._scores.setdefault(steps, {})
        rates = self._affordable([centre, centre / factor, centre * factor], steps)
        while rates:
            found, spent = run_round(rates, steps)
            scores.update(zip(rates, found, strict=True))
            self._left -= spent
            beyond = {"lower": min(scores) / WIDE_FACTOR, "higher": max(scores) * WIDE_FACTOR}
            wanted = [beyond[side] for side in open_sides(scores)]
            wanted = [rate for rate in wanted if 1 / _REACH < rate / self._start < _REACH]
            rates = self._affordable(wanted, steps)
        return scores

    def _affordable(self, wanted: list[float], steps: int) -> list[float]:
        """The first of the rates that are new at this length, as far as the budget goes."""
        rates = [rate for rate in map(_rounded, wanted) if rate not in self._scores[steps]]
        return rates[: max(self._left // steps, 0)]


def _best(scores: Scores) -> float:
    """Of equally good rates, the middle one."""
    least = min(scores.values())
    tied = sorted(rate for rate in scores if scores[rate] == least)
    return tied[(len(tied) - 1) // 2]


def _sides_at_the_best(scores: Scores) -> list[Side]:
    """The sides on which no other rate has been tried. If all were ruined, the way is down."""
    best = _best(scores)
    if scores[best] == math.inf or best == min(scores):
        return ["lower"]
    return ["higher"] if best == max(scores) else []


def _sides_without_a_rise(scores: Scores) -> list[Side]:
    """The sides on which the score has not been shown to get worse.

    Far from the best rate the scores are level, since the model is untrained or dead, and a dip
    there is noise. So a side needs a clearly worse score. But training may gain less than that
    margin in all, so three lower rates that each do worse than the last will do too.
    """
    best = _best(scores)
    least = scores[best]
    if least == math.inf:
        return ["lower"]
    below = [scores[rate] for rate in sorted(scores, reverse=True) if rate < best]
    above = [scores[rate] for rate in scores if rate > best]
    clearly_worse = least + CLEARLY_WORSE * abs(least)
    is_steady = len(below) >= 3 and least < below[0] < below[1] < below[2]
    sides: list[Side] = []
    if not is_steady and max(below, default=least) <= clearly_worse:
        sides.append("lower")
    if max(above, default=least) <= clearly_worse:
        sides.append("higher")
    return sides


def _sides_to_search(scores: Scores) -> list[Side]:
    """Past the best rate if that is at an end, since the other side may then need no more."""
    return _sides_at_the_best(scores) or _sides_without_a_rise(scores)


def _vertex(scores: Scores) -> float:
    """The bottom of the parabola through the best rate and its neighbours, on a log axis."""
    rates = sorted(scores)
    best = _best(scores)
    if best in (rates[0], rates[-1]):
        return best
    lower = rates[rates.index(best) - 1]
    higher = rates[rates.index(best) + 1]
    below = math.log(best / lower)
    above = math.log(higher / best)
    fall = (scores[lower] - scores[best]) / below
    rise = (scores[higher] - scores[best]) / above
    if fall == rise == 0 or fall == math.inf:
        return best
    # A chord's slope is the parabola's at the chord's middle, and the slope is 0 at the bottom.
    return best * math.exp(-below / 2 + (below + above) / 2 * fall / (fall + rise))


def _scaled(rate: float, steps: int, to_steps: int) -> float:
    return rate * math.pow(to_steps / steps, LENGTH_POWER)


def _rounded(rate: float) -> float:
    """So that a rate that is printed is the rate itself."""
    return float(f"{rate:.3g}")
