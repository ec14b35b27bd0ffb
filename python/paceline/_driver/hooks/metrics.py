"""Feeding the rules on metrics other than the loss, and noticing a metric that never comes."""

from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat

from paceline._core import LastK, Patience, Tiered
from paceline._driver.diagnostics import warn
from paceline._driver.hook import Context, Hook
from paceline._driver.plans import LOSS
from paceline._driver.ranks import mean_over
from paceline._driver.state import State, rows_in
from paceline._support.text import list_names


class Metrics(Hook):
    name = "metrics"

    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        rows = rows_in(saved, self.name, (str,), (int,)) if self.name in saved else []
        self._fed_at: dict[str, int] = {row[0]: row[1] for row in rows}
        self.watched = [name for name in self._controller.metrics if name != LOSS]
        self._names_seen: set[str] | None = None  # Since the last `warn_if_missing`.
        self._warned_of: set[str] = set()

    def state(self) -> list[list[Any]]:
        return [[name, ticks] for name, ticks in self._fed_at.items()]

    def observe(self, metric: str, value: SupportsFloat | None) -> None:
        """Every rank must call this, though only some need have a value."""
        if metric not in (known := self._controller.metrics):
            raise ValueError(
                f"no rule watches {metric!r} (the rules watch: {list_names(known)}). "
                f"Correct the name, or add Rule(..., metric={metric!r}) to the plan"
            )
        scalar = self._host.to_scalar(metric, value)
        number = None if scalar is None else self._host.read(scalar)
        if (ranks := self._host.ranks()) is not None:
            number = mean_over(ranks, number, self._controller.step)
        self._fed_at[metric] = self._handle.ticks
        if number is not None:
            self._controller.observe(metric, number)

    def take(self, logged: Mapping[str, Any]) -> None:
        """Feed those that rules watch. Each counts once per update, even across a resume."""
        self._names_seen = {*logged, *(self._names_seen or ())}
        for name in self.watched:
            if name in logged and not self.is_up_to_date(name):
                self.observe(name, logged[name])

    def watched_at_each_update(self) -> set[str]:
        """Those that a trainer should give as often as it logs them, and not once an epoch."""
        if not self.watched:
            return set()
        counts_epochs = Patience | LastK | Tiered
        rules = self._controller.rules
        return {*self.watched} - {r.metric for r in rules if isinstance(r.detector, counts_epochs)}

    def is_up_to_date(self, metric: str) -> bool:
        return self._fed_at.get(metric) == self._handle.ticks

    def never_fed(self) -> list[str]:
        return [name for name in self.watched if name not in self._fed_at]

    def warn_if_missing(self, seen: Iterable[str] | None = None, but: Iterable[str] = ()) -> None:
        """The evaluations are over for now: warn, once, of each watched metric that they lacked."""
        if self._names_seen is None and seen is None:
            return
        names, self._names_seen = {*(self._names_seen or ()), *(seen or ())}, None
        for name in self.never_fed():
            if name not in {*names, *but, *self._warned_of}:
                self._warned_of.add(name)
                has = list_names(sorted(names))
                warn(f"A rule watches {name!r}, which the trainer does not log. It logs: {has}")
