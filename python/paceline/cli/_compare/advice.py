"""The rate that the peaks of a sweep point to, or the one to try next.

If the best peak lies between two worse ones, the rate to use is the bottom of the parabola through
the three, in the log of the rate. Next to a run that diverged, it is the best peak itself.
Otherwise the rate to try is one step past the edge, by the sweep's own factor, kept from 2 to 4.
There is no advice while a run beyond that edge is behind the others.
"""

import math
import statistics
from collections import defaultdict
from typing import Literal, NamedTuple

from paceline.cli._compare.ranking import Ranking
from paceline.tuning._bracket import best_rate, sides_at_the_best, vertex
from paceline.tuning._search import NARROW_FACTOR, WIDE_FACTOR, rounded


class Advice(NamedTuple):
    """A rate to use or to try.

    Attributes:
        action: "use" if the best peak lies between two worse ones, and otherwise "try".
        rate: The rate.
        best_peak: The best of the peaks that were run.
    """

    action: Literal["use", "try"]
    rate: float
    best_peak: float


def advise(ranking: Ranking) -> Advice | None:
    """Return None if under two peaks count, or if a run beyond the best edge is still behind."""
    scores = _scores_by_peak(ranking)
    if len(scores) < 2:
        return None
    peaks = sorted(scores)
    best = best_rate(scores)
    sides = sides_at_the_best(scores)
    pending = [run.peak for run in ranking.standings if run.peak and not run.is_evidence]
    is_lower_pending = sides == ["lower"] and any(peak < peaks[0] for peak in pending)
    is_higher_pending = sides == ["higher"] and any(peak > peaks[-1] for peak in pending)
    if is_lower_pending or is_higher_pending:
        return None
    match sides:
        case ["lower"]:
            return Advice("try", rounded(peaks[0] / _spacing(peaks[0], peaks[1])), best)
        case ["higher"]:
            return Advice("try", rounded(peaks[-1] * _spacing(peaks[-2], peaks[-1])), best)

    # No parabola goes through a run that diverged.
    index = peaks.index(best)
    has_ruined_neighbour = math.inf in (scores[peaks[index - 1]], scores[peaks[index + 1]])
    return Advice("use", best if has_ruined_neighbour else rounded(vertex(scores)), best)


def _scores_by_peak(ranking: Ranking) -> dict[float, float]:
    """Lower is better. Runs at one peak give their mean, which is infinite if one diverged."""
    sign = 1 if ranking.mode == "min" else -1
    scores = defaultdict(list)
    for standing in ranking.standings:
        if standing.peak is not None and standing.is_evidence:
            score = math.inf if standing.score is None else sign * standing.score
            scores[standing.peak].append(score)
    return {peak: statistics.fmean(repeats) for peak, repeats in scores.items()}


def _spacing(lower: float, higher: float) -> float:
    """The sweep's own factor at its edge, within the factors that `tune` walks by."""
    return min(max(higher / lower, NARROW_FACTOR), WIDE_FACTOR)
