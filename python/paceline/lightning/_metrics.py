"""Which of the metrics that a module logs are new, after an update, a validation or an epoch."""

from collections.abc import Mapping

from paceline._driver.hooks.metrics import Metrics
from paceline.lightning import _internals
from paceline.lightning._packages import Trainer


class LoggedMetrics:
    """The trainer keeps one table, `callback_metrics`, of each metric's latest value."""

    def __init__(self, trainer: Trainer, metrics: Metrics) -> None:
        self._trainer = trainer
        self._metrics = metrics
        self.watched_at_each_update = metrics.watched_at_each_update()
        self._last_step_values: dict[str, object] = {}
        self._before_validation: Mapping[str, object] = {}
        self._validated_names: set[str] = set()
        self._validations_in_epoch = 0

    def after_update(self) -> Mapping[str, object]:
        new_values = {}
        for name, value in _internals.values_logged_on_step(self._trainer):
            if name in self.watched_at_each_update and value is not self._last_step_values.get(
                name
            ):
                self._last_step_values[name] = value
                if value is not None:
                    new_values[name] = value
        return new_values

    def before_validation(self) -> None:
        self._before_validation = dict(self._trainer.callback_metrics)

    def after_validation(self) -> Mapping[str, object]:
        table = self._trainer.callback_metrics
        earlier = self._before_validation
        new_values = {
            name: value for name, value in table.items() if value is not earlier.get(name)
        }
        self._validated_names.update(new_values)
        self._validations_in_epoch += 1
        if (
            self._validations_in_epoch == 2
        ):  # An epoch may last for days, so do not wait for its end.
            of_training = [name for name in self._metrics.watched if "train" in name]
            self._metrics.warn_if_missing(table, still_to_come=of_training)
        return new_values

    def after_epoch(self) -> Mapping[str, object]:
        table = self._trainer.callback_metrics
        if self._validated_names or not self._trainer.enable_validation:
            self._metrics.warn_if_missing(table)
        self._validations_in_epoch = 0
        already_taken = self._validated_names | self._last_step_values.keys()
        return {name: value for name, value in table.items() if name not in already_taken}
