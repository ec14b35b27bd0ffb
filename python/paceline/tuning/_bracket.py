"""What the scores along one rate say of where its best value lies. A lower score is better."""

import math
from collections.abc import Mapping
from typing import Literal

CLEARLY_WORSE = 0.01  # A share of the best score.

Scores = Mapping[float, float]  # By rate. A ruined trial's is infinite.
Side = Literal["lower", "higher"]


def best_rate(scores: Scores) -> float:
    """Of equally good rates, the middle one."""
    least = min(scores.values())
    tied = sorted(rate for rate in scores if scores[rate] == least)
    return tied[(len(tied) - 1) // 2]


def sides_at_the_best(scores: Scores) -> list[Side]:
    """The sides on which no other rate has been tried. If all were ruined, the way is down."""
    best = best_rate(scores)
    if scores[best] == math.inf or best == min(scores):
        return ["lower"]
    return ["higher"] if best == max(scores) else []


def sides_without_a_rise(scores: Scores) -> list[Side]:
    """The sides on which the score has not been shown to get worse.

    Far from the best rate the scores are level, since the model is untrained or dead, and a dip
    there is noise. So a side needs a clearly worse score. But training may gain less than that
    margin in all, so three lower rates that each do worse than the last will do too.
    """
    best = best_rate(scores)
    least = scores[best]
    if least == math.inf:
        return ["lower"]
    below = [scores[rate] for rate in sorted(scores, reverse=True) if rate < best]
    above = [scores[rate] for rate in scores if rate > best]
    clearly_worse = _clearly_worse_than(least)
    is_steady = len(below) >= 3 and least < below[0] < below[1] < below[2]
    sides: list[Side] = []
    if not is_steady and max(below, default=least) <= clearly_worse:
        sides.append("lower")
    if max(above, default=least) <= clearly_worse:
        sides.append("higher")
    return sides


def sides_to_search(scores: Scores) -> list[Side]:
    """Past the best rate if that is at an end, since the other side may then need no more."""
    return sides_at_the_best(scores) or sides_without_a_rise(scores)


def sides_to_search_beside_others(scores: Scores) -> list[Side]:
    """For one of several rates, while the others train the model.

    Its weights may then matter so little that the score stays level as the rate falls to 0. So the
    lower side is open only while a lower rate is a clear gain.
    """
    lowest, *others = sorted(scores)
    if best_rate(scores) == lowest:
        next_score = scores[others[0]] if others else math.inf
        if next_score > _clearly_worse_than(scores[lowest]):
            return ["lower"]
    return ["higher"] if "higher" in sides_without_a_rise(scores) else []


def vertex(scores: Scores) -> float:
    """The bottom of the parabola through the best rate and its neighbours, on a log axis."""
    rates = sorted(scores)
    best = best_rate(scores)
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


def _clearly_worse_than(score: float) -> float:
    """A score above this one is not noise."""
    return score + CLEARLY_WORSE * abs(score)
