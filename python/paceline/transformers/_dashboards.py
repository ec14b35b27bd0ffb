"""Telling a trainer's loggers of the plan and of its decisions."""

from collections.abc import Iterable, Mapping

from transformers import Trainer, TrainerCallback

from paceline._driver.dashboards import ignore_tracker_errors
from paceline._driver.host import Decision
from paceline.transformers import _internals

SCHEDULER_TYPE = "paceline"  # What is logged as `lr_scheduler_type` when a plan replaces that.


def log_plan(trainer: Trainer, config: dict[str, str], *, replaces_schedule: bool) -> None:
    if not trainer.state.is_world_process_zero:
        return
    for callback in trainer.callback_handler.callbacks:
        with ignore_tracker_errors(callback):
            _log_plan_with(callback, config, trainer.state.global_step, replaces_schedule)


def _log_plan_with(
    callback: TrainerCallback, config: dict[str, str], step: int, replaces_schedule: bool
) -> None:
    tensorboard = vars(callback).get("tb_writer")
    mlflow = _internals.mlflow_of(callback)
    tracker = _internals.tracker_of(callback)
    if tensorboard is not None:
        for name, text in config.items():
            tensorboard.add_text(name, text, step)
    elif mlflow is not None and mlflow.active_run():
        mlflow.log_params(config)
    elif tracker is not None:
        replaced = {"lr_scheduler_type": SCHEDULER_TYPE} if replaces_schedule else {}
        tracker.config.update(config | replaced, allow_val_change=True)


class UnloggedDecisions:
    """They are added to the trainer's next rows. An extra `log()` would split TRL's metrics."""

    def __init__(self, saved: Iterable[Mapping[str, str]] = ()) -> None:
        self._waiting = [{name: float(text) for name, text in row.items()} for row in saved]

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, decision: Decision) -> None:
        self._waiting.append(decision.as_metrics())

    def take_row(self) -> dict[str, float]:
        """The oldest that fit on one row of the log, which has room for one of each kind."""
        row: dict[str, float] = {}
        while self._waiting and row.keys().isdisjoint(self._waiting[0]):
            row |= self._waiting.pop(0)
        return row

    def state(self) -> list[dict[str, str]]:
        """As text, since strict JSON cannot hold a NaN."""
        return [{name: repr(value) for name, value in row.items()} for row in self._waiting]
