"""A trial's result, as a value, as a line and in a table."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class TrialResult(NamedTuple):
    """A trial's peak rate, planned length and score. A ruined one scores the worst infinity."""

    rate: float
    steps: int
    score: float


class NamedTrialResult(NamedTuple):
    """The same for a trial of named rates, with those rates. `rate` is the largest."""

    rate: float
    steps: int
    score: float
    rates: dict[str, float]


AnyTrialResult = TrialResult | NamedTrialResult


def new_result(peak: float, steps: int, score: float, rates: dict[str, float]) -> AnyTrialResult:
    if rates:
        return NamedTrialResult(peak, steps, score, rates)
    return TrialResult(peak, steps, score)


def rates_of(trial: AnyTrialResult) -> dict[str, float]:
    """A rate with no name is called "rate"."""
    return trial.rates if isinstance(trial, NamedTrialResult) else {"rate": trial.rate}


def describe_rates(rates: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={rate:g}" for name, rate in rates.items())


def describe_trial(trial: AnyTrialResult) -> str:
    """One line.

    >>> describe_trial(TrialResult(0.004, 50, 2.5))
    '50 steps at rate=0.004: 2.5000'
    """
    return f"{trial.steps:,} steps at {describe_rates(rates_of(trial))}: {_score_cell(trial)}"


def table_of(trials: Sequence[AnyTrialResult]) -> str:
    """By length, and then by the rates."""
    names = list(rates_of(trials[0])) if trials else ["rate"]
    widths = [9, *(max(len(name), 10) for name in names), 11]
    rows = [["steps", *names, "score"]]
    for trial in sorted(trials, key=lambda trial: (trial.steps, *rates_of(trial).values())):
        rate_cells = [f"{rate:g}" for rate in rates_of(trial).values()]
        rows.append([f"{trial.steps:,}", *rate_cells, _score_cell(trial)])
    return "\n".join(" ".join(map(str.rjust, row, widths)) for row in rows)


def _score_cell(trial: AnyTrialResult) -> str:
    return f"{trial.score:#.5g}" if math.isfinite(trial.score) else "ruined"
