"""Every patch of transformers, and every use of its private parts.

docs/architecture.md lists them.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from paceline._support.internals import Framework, calling_instance
from paceline._support.patches import Patches

_TRANSFORMERS = Framework("transformers")


# The training loop.


def calling_trainer() -> Trainer | None:
    """Callbacks are not told which trainer calls them."""
    return calling_instance(Trainer, within=12)


def after_training_step(
    trainer: Trainer, take_loss: Callable[[Tensor], None], patches: Patches
) -> None:
    """Callbacks are told the loss only when it is logged, and then as a mean."""
    own_step = trainer.training_step

    def training_step(*args: Any, **kwargs: Any) -> Tensor:
        loss = own_step(*args, **kwargs)
        take_loss(loss)
        return loss

    patches.set(trainer, "training_step", training_step)


def give_no_more_batches(trainer: Trainer, patches: Patches) -> None:
    """The trainer looks at its flag to stop only after an update."""
    _TRANSFORMERS.get(trainer, "get_batch_samples")
    patches.set(trainer, "get_batch_samples", lambda *_, **__: ([], None))


class _SchedulerStandIn:
    def __init__(self, theirs: Any, rates: Callable[[], list[float]], state: TrainerState) -> None:
        self._theirs = theirs
        self._state = state
        self.get_last_lr = rates

    def step(self, *_: object) -> None:
        """The callback sets the rates."""

    def state_dict(self) -> dict[str, Any]:
        """With the true step, so that the run can also resume without the callback."""
        saved: dict[str, Any] = self._theirs.state_dict()
        if "last_epoch" in saved:
            return {**saved, "last_epoch": self._state.global_step}
        return saved

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_theirs"), name)


def replace_lr_scheduler(
    trainer: Trainer, rates: Callable[[], list[float]], patches: Patches
) -> None:
    """The trainer steps its scheduler, logs that one's rate, and saves it."""
    stand_in = _SchedulerStandIn(trainer.lr_scheduler, rates, trainer.state)
    patches.set(trainer, "lr_scheduler", stand_in)


def add_callbacks(
    trainer: Trainer, first: TrainerCallback, last: TrainerCallback, patches: Patches
) -> None:
    """`add_callback` would append to the list that the trainer is walking."""
    handler = trainer.callback_handler
    handler.callbacks = [first, *handler.callbacks, last]

    def remove() -> None:
        handler.callbacks = [
            callback for callback in handler.callbacks if callback not in (first, last)
        ]

    patches.on_undo(remove)


# Checkpoints.


def around_saves(
    trainer: Trainer,
    around_checkpoint: Callable[[Callable[[], None]], None],
    around_model: Callable[[Callable[[], None]], None],
    patches: Patches,
) -> None:
    """Each is given a save. The save on SIGTERM calls no callback before it."""

    def wrap(name: str, around: Callable[[Callable[[], None]], None]) -> None:
        own_save = _TRANSFORMERS.get(trainer, name)

        def save(*args: Any, **kwargs: Any) -> None:
            around(functools.partial(own_save, *args, **kwargs))

        patches.set(trainer, name, save)

    wrap("_save_checkpoint", around_checkpoint)
    wrap("save_model", around_model)


def around_best_metric(
    trainer: Trainer,
    around: Callable[[Mapping[str, float], Callable[[], bool]], bool],
    patches: Patches,
) -> None:
    """`around` is given the metrics, and what records them as the best if they are."""
    own_method = _TRANSFORMERS.get(trainer, "_determine_best_metric")

    def determine_best_metric(metrics: Mapping[str, float], *args: Any, **kwargs: Any) -> bool:
        return around(metrics, functools.partial(own_method, metrics, *args, **kwargs))

    patches.set(trainer, "_determine_best_metric", determine_best_metric)


# The loggers' callbacks, which have no common way to add to a run's configuration.


def mlflow_of(callback: TrainerCallback) -> Any:
    """The `mlflow` module if this is its callback, or else None."""
    return vars(callback).get("_ml_flow")


def tracker_of(callback: TrainerCallback) -> Any:
    """The module of W&B, Trackio or SwanLab if this is its callback, or else None."""
    modules = [vars(callback).get(name) for name in ("_wandb", "_trackio", "_swanlab")]
    return next(filter(None, modules), None)


def correct_mlflows_arguments(
    trainer: Trainer, scheduler: TrainerCallback, scheduler_type: str, patches: Patches
) -> None:
    """MLflow never changes a parameter, so it must get the true one when its callback sets up."""
    handler = trainer.callback_handler

    def corrected(own_setup: Callable[..., None]) -> Callable[..., None]:
        def setup(args: TrainingArguments, *others: object, **options: object) -> None:
            if scheduler in handler.callbacks:
                args = copy.copy(args)
                args.lr_scheduler_type = scheduler_type
            own_setup(args, *others, **options)

        return setup

    for callback in handler.callbacks:
        if mlflow_of(callback) is not None:
            patches.set(callback, "setup", corrected(_TRANSFORMERS.get(callback, "setup")))


# The trials of `tune`.


def forget_eval_dataloaders(trainer: Trainer) -> None:
    """With persistent workers, it keeps the loader of the whole evaluation set."""
    vars(trainer).pop("_eval_dataloaders", None)


def parts_changed_by_training(trainer: Trainer) -> Sequence[object]:
    accelerator = trainer.accelerator
    return [
        trainer,
        accelerator,
        _TRANSFORMERS.get(accelerator, "gradient_state"),
        trainer.callback_handler,
        trainer.control,
        trainer.state,
        trainer.data_collator,
    ]
