"""The metrics of a trainer that keeps only one table, of the latest value of each.

A metric that a validation logs is fed after each validation, and any other at each epoch's end.
"""

from collections.abc import Mapping
from typing import Any

from paceline._driver.driver import Driver
from paceline._driver.reporting import warn

_Table = Mapping[str, Any]


class MetricTable:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.updates_to_check = 2
        self._before_validation: _Table = {}
        self._validated: set[str] = set()
        self._validations = 0  # In this epoch.

    def after_early_update(self, table: _Table) -> None:
        """Call it while `updates_to_check`. A mean over the epoch also shows as NAME_step."""
        self.updates_to_check -= 1
        for name in self._driver.other_metrics:
            if name in table.keys() - self._validated and f"{name}_step" not in table:
                self.updates_to_check = 0
                warn(
                    f"{name!r} is logged at each step, but its rule gets only one value an epoch. "
                    'For the loss of every update, use metric="loss". For an epoch\'s mean, log it '
                    "with on_epoch=True"
                )

    def before_validation(self, table: _Table) -> None:
        self._before_validation = dict(table)

    def after_validation(self, table: _Table) -> None:
        before = self._before_validation
        logged = {name: value for name, value in table.items() if value is not before.get(name)}
        self._validated |= logged.keys()
        self._driver.evaluated(logged)
        self._validations += 1
        if self._validations == 2:  # An epoch may last for days.
            later = [name for name in self._driver.other_metrics if "train" in name]
            self._driver.check_metrics(table, but=later)

    def after_epoch(self, table: _Table, *, validates: bool) -> None:
        self._driver.evaluated({k: v for k, v in table.items() if k not in self._validated})
        if self._validated or not validates:
            self._driver.check_metrics(table)
        self._validations = self.updates_to_check = 0
