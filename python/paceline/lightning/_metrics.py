"""Which of the metrics that a module logs are new, after an update, a validation or an epoch."""

from collections.abc import Mapping
from typing import Any

from paceline._driver.hooks.metrics import Metrics

_Table = Mapping[str, Any]


class LoggedMetrics:
    """The trainer keeps one table, of each metric's latest value."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.takes_each_update = metrics.watched_at_each_update()
        self._last_values: dict[str, Any] = {}  # Of those that are logged at each update.
        self._before_validation: _Table = {}
        self._validated: set[str] = set()
        self._validations = 0  # In this epoch.

    def after_update(self, trainer: Any) -> _Table:
        """The table cannot tell a value that was logged again from one that was left there."""
        new = {}
        for result in trainer._results.values():
            meta, value = result.meta, result._forward_cache
            name = meta.forked_name(True) if meta.on_step else None
            if name in self.takes_each_update and value is not self._last_values.get(name):
                new[name] = self._last_values[name] = value
        return {name: value for name, value in new.items() if value is not None}

    def before_validation(self, table: _Table) -> None:
        self._before_validation = dict(table)

    def after_validation(self, table: _Table) -> _Table:
        before = self._before_validation
        logged = {name: value for name, value in table.items() if value is not before.get(name)}
        self._validated |= logged.keys()
        self._validations += 1
        if self._validations == 2:  # An epoch may last for days.
            later = [name for name in self._metrics.watched if "train" in name]
            self._metrics.warn_if_missing(table, but=later)
        return logged

    def after_epoch(self, table: _Table, *, validates: bool) -> _Table:
        if self._validated or not validates:
            self._metrics.warn_if_missing(table)
        self._validations = 0
        others = self._validated | self._last_values.keys()
        return {name: value for name, value in table.items() if name not in others}
