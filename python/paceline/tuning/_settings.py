"""The arguments of a search, once they have been checked."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from paceline._support.arguments import checked_in_range, checked_positive, checked_whole, require
from paceline.tuning._search import Rates

RATE_NAME = re.compile(r"[^\W\d]\w*")  # It becomes a keyword argument, or a placeholder.
_MOST_BUDGET = 1000


class Settings(NamedTuple):
    """What decides the trials, besides their scores.

    Attributes:
        total: The updates in the whole run.
        names: The names of the rates. It is empty if the one rate has no name.
        start: The first rates to try, in the same order.
        budget: The most that all trials may cost, in whole runs.
    """

    total: int
    names: tuple[str, ...]
    start: Rates
    budget: float

    def by_name(self, rates: Rates) -> dict[str, float]:
        return dict(zip(self.names, rates, strict=True)) if self.names else {}

    def to_json(self) -> dict[str, object]:
        start = self.by_name(self.start) or self.start[0]
        return {"total": self.total, "start": start, "budget": self.budget}


def checked_settings(total: float, start: float | Mapping[str, float], budget: float) -> Settings:
    total = checked_whole("tune: total", total, 1)
    budget = checked_positive("tune: budget", budget)
    budget_rule = f"be at most {_MOST_BUDGET}, since it counts whole runs"
    require(budget <= _MOST_BUDGET, "tune: budget", budget_rule, budget)
    is_list = isinstance(start, list | tuple)
    require(not is_list, "tune: start", "name its rates, as in {'muon': 0.02}", start)
    if not isinstance(start, Mapping):
        return Settings(total, (), (_checked_rate("tune: start", start),), budget)

    require(len(start) > 0, "tune: start", "name at least one rate", start)
    rates = []
    for name, rate in start.items():
        is_name = isinstance(name, str) and RATE_NAME.fullmatch(name) is not None
        require(is_name, "tune: each name in start", "be one word, such as 'adamw'", name)
        rates.append(_checked_rate(f"tune: the start of {name}", rate))
    return Settings(total, tuple(start), tuple(rates), budget)


def _checked_rate(what: str, rate: object) -> float:
    return checked_in_range(what, checked_positive(what, rate), 1e-100, 1e100)
