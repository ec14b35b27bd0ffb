"""Telling a trainer's loggers of the plan and of its decisions."""

import copy
from typing import Any

from paceline._driver.dashboards import telling

_SCHEDULER_TYPE = "paceline"  # What is logged as `lr_scheduler_type` when a plan replaces that.


def name_the_plan_in_mlflow(handler: Any, scheduler: Any) -> None:
    """MLflow never changes a parameter, so it must get the true one when its callback sets up."""

    def correct(callback: Any) -> None:
        setup = callback.setup

        def setup_with_true_arguments(args: Any, *others: Any, **options: Any) -> None:
            if scheduler in handler.callbacks:
                args = copy.copy(args)
                args.lr_scheduler_type = _SCHEDULER_TYPE
            setup(args, *others, **options)

        callback.setup = setup_with_true_arguments

    for callback in handler.callbacks:
        if hasattr(callback, "_ml_flow"):
            correct(callback)


def log_plan(trainer: Any, config: dict[str, str], *, replaces_schedule: bool) -> None:
    """The integrations have already logged the trainer's arguments, and offer no common way."""
    if not trainer.state.is_world_process_zero:
        return
    for callback in trainer.callback_handler.callbacks:
        held = vars(callback)
        with telling(callback):
            if held.get("tb_writer") is not None:
                for name, text in config.items():
                    callback.tb_writer.add_text(name, text, trainer.state.global_step)
            elif "_ml_flow" in held and callback._ml_flow.active_run():
                callback._ml_flow.log_params(config)
            elif tracker := next(
                filter(None, map(held.get, ("_wandb", "_trackio", "_swanlab"))), None
            ):
                replaced = {"lr_scheduler_type": _SCHEDULER_TYPE} if replaces_schedule else {}
                tracker.config.update(config | replaced, allow_val_change=True)


def take_a_row(waiting: list[dict[str, float]]) -> dict[str, float]:
    """The oldest decisions that fit on one row of the log, which has room for one of each kind."""
    row: dict[str, float] = {}
    while waiting and row.keys().isdisjoint(waiting[0]):
        row |= waiting.pop(0)
    return row
