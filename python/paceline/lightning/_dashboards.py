"""Telling a trainer's loggers of the plan and of its decisions."""

from paceline._driver.dashboards import ignore_tracker_errors
from paceline._driver.host import SKIPPED_METRIC, Decision
from paceline.lightning._packages import LightningModule, Trainer
from paceline.lightning._progress import updates_made


def log_plan(trainer: Trainer, config: dict[str, str]) -> None:
    for logger in trainer.loggers:
        with ignore_tracker_errors(logger):
            # TensorBoard shows only a run's first hyperparameters, which are the module's.
            if "TensorBoard" in type(logger).__name__ and hasattr(logger, "experiment"):
                for name, text in config.items():
                    logger.experiment.add_text(name, text, updates_made(trainer))
            else:
                logger.log_hyperparams(config)


def announce(trainer: Trainer, module: LightningModule, decision: Decision) -> None:
    if decision.line is not None:
        module.print(decision.line)
    _log_metrics(trainer, decision.as_metrics())


def show_skipped(trainer: Trainer, count: int) -> None:
    _log_metrics(trainer, {SKIPPED_METRIC: count})


def _log_metrics(trainer: Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        with ignore_tracker_errors(logger):
            logger.log_metrics(metrics, updates_made(trainer))
