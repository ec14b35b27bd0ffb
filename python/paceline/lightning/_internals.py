"""Every patch of Lightning, and every use of its private parts. docs/architecture.md lists them."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paceline._support.internals import Framework, calling_instance
from paceline._support.patches import Patches
from paceline.lightning._packages import (
    Callback,
    LightningModule,
    Trainer,
    all_callbacks,
    callbacks_of,
    set_callbacks,
)

_LIGHTNING = Framework("lightning", "pytorch-lightning")

# Each saves a checkpoint, and then deletes the one before.
_SAVE_BEST = "_save_topk_checkpoint"
_SAVE_LAST = "_save_last_checkpoint"


# Running at the right moment.


def add_callbacks(
    trainer: Trainer, first: Sequence[Callback], last: Sequence[Callback], patches: Patches
) -> None:
    """The last ones still come before the checkpoints. The trainer may be walking the old list."""
    savers = callbacks_of(trainer, "Checkpoint")
    others = [callback for callback in all_callbacks(trainer) if callback not in savers]
    set_callbacks(trainer, [*first, *others, *last, *savers])

    def remove() -> None:
        added = [*first, *last]
        set_callbacks(
            trainer, [callback for callback in all_callbacks(trainer) if callback not in added]
        )

    patches.on_undo(remove)


def after_modules_epoch_end(trainer: Trainer, action: Callable[[], None], patches: Patches) -> None:
    """Act once an epoch, after the module's `on_train_epoch_end` and before any checkpoint's.

    Lightning runs only an `EarlyStopping` or a `Checkpoint` there, and a program would find such a
    callback of ours as `trainer.early_stopping_callback` or `trainer.checkpoint_callback`.
    """
    has_acted = False

    def act_once() -> None:
        nonlocal has_acted
        if not has_acted:
            has_acted = True
            action()

    for saver in callbacks_of(trainer, "Checkpoint"):
        patches.set(saver, "on_train_epoch_end", _preceded_by(act_once, saver.on_train_epoch_end))

    connector = _LIGHTNING.get(trainer, "_logger_connector")
    connectors_epoch_end = _LIGHTNING.get(connector, "on_epoch_end")

    def on_epoch_end() -> None:
        nonlocal has_acted
        if trainer.training:  # A validation calls it too.
            act_once()
            has_acted = False
        connectors_epoch_end()

    patches.set(connector, "on_epoch_end", on_epoch_end)


def _preceded_by(first: Callable[[], None], method: Callable[..., None]) -> Callable[..., None]:
    def call(*args: object, **kwargs: object) -> None:
        first()
        method(*args, **kwargs)

    return call


# Checkpoints.


def around_save_checkpoint(
    trainer: Trainer, around: Callable[[object, Callable[[], None]], None], patches: Patches
) -> None:
    """`around` is given the path and the save. Slurm's handler calls no callback before it."""
    own_save = trainer.save_checkpoint

    def save_checkpoint(filepath: Any, *args: Any, **kwargs: Any) -> None:
        around(filepath, functools.partial(own_save, filepath, *args, **kwargs))

    patches.set(trainer, "save_checkpoint", save_checkpoint)


def keep_old_checkpoints(trainer: Trainer, patches: Patches) -> None:
    """A `ModelCheckpoint` deletes the files that it has outranked through the strategy."""
    patches.set(trainer.strategy, "remove_checkpoint", lambda path: None)


def around_savers_methods(
    saver: Any, around: Callable[[Callable[[], None], bool], None], patches: Patches
) -> None:
    """`around` is given each save of a `ModelCheckpoint`, and whether it is one of its top k."""

    def wrap(name: str) -> None:
        own_save = _LIGHTNING.get(saver, name)

        def save(*args: object, **kwargs: object) -> None:
            around(functools.partial(own_save, *args, **kwargs), name == _SAVE_BEST)

        patches.set(saver, name, save)

    if saver.save_top_k:
        wrap(_SAVE_BEST)
    if saver.save_last:
        wrap(_SAVE_LAST)


def saving_function(trainer: Trainer, saver: Any, *, with_best: bool) -> Callable[[], None]:
    """What makes a `ModelCheckpoint` save, through its methods as they are now."""
    names = [_SAVE_BEST, _SAVE_LAST] if with_best else [_SAVE_LAST]
    methods = [_LIGHTNING.get(saver, name) for name in names]
    monitor_candidates = _LIGHTNING.get(saver, "_monitor_candidates")

    def save() -> None:
        for method in methods:
            method(trainer, monitor_candidates(trainer))

    return save


def would_skip_saving(trainer: Trainer, saver: Any) -> bool:
    """As a `ModelCheckpoint` does if it has already saved at this step."""
    return bool(_LIGHTNING.get(saver, "_should_skip_saving_checkpoint")(trainer))


def next_checkpoint_path(trainer: Trainer, saver: Any) -> str:
    """Where a `ModelCheckpoint` would save now, in place of its latest checkpoint."""
    values = _LIGHTNING.get(saver, "_monitor_candidates")(trainer)
    path_for = _LIGHTNING.get(saver, "_get_metric_interpolated_filepath_name")
    return str(path_for(values, trainer, saver.best_model_path))


def are_all_ranks_saving(trainer: Trainer) -> bool:
    """False after an exception or in a signal's handler, when ranks may not join a collective."""
    signal_connector = type(_LIGHTNING.get(trainer, "_signal_connector"))
    is_signal = calling_instance(signal_connector, within=16) is not None
    return not (trainer.interrupted or is_signal)


# Stops.


def excuse_early_stopping(stopper: Any, is_excused: Callable[[], bool], patches: Patches) -> None:
    """While `is_excused`, an `EarlyStopping` still notes a better score, but loses no patience."""
    own_verdict = _LIGHTNING.get(stopper, "_evaluate_stopping_criteria")

    def verdict(score: Any) -> tuple[bool, str | None]:
        goal = stopper.stopping_threshold
        has_reached_goal = goal is not None and stopper.monitor_op(score, goal)
        if not is_excused() or has_reached_goal:
            return own_verdict(score)  # type: ignore[no-any-return]
        if stopper.monitor_op(score - stopper.min_delta, stopper.best_score.to(score.device)):
            stopper.best_score = score
        stopper.wait_count = 0
        return False, None

    patches.set(stopper, "_evaluate_stopping_criteria", verdict)


def stop_now(trainer: Trainer, patches: Patches) -> None:
    """Lightning ignores `should_stop` until `min_epochs` and `min_steps` are reached."""
    trainer.should_stop = True
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop, name in (trainer.fit_loop, "min_epochs"), (epoch_loop, "min_steps"):
        if _LIGHTNING.get(loop, name):
            patches.set(loop, name, None)


# Validation and metrics.


def is_validation_next(trainer: Trainer) -> bool:
    """Ask it at the end of a training batch."""
    should_validate = _LIGHTNING.get(trainer, "fit_loop.epoch_loop._should_check_val_fx")
    return bool(should_validate(_LIGHTNING.get(trainer, "fit_loop._data_fetcher")))


def validate_now(trainer: Trainer) -> None:
    """Run the validation that Lightning skips after a resume."""
    loop = _LIGHTNING.get(trainer, "fit_loop.epoch_loop.val_loop")
    trainer.validating = True
    _LIGHTNING.set(loop, "restarting", False)
    loop.run()
    trainer.training = True


def values_logged_on_step(trainer: Trainer) -> Iterator[tuple[str, object]]:
    """Each name, with the very object that was last logged for it, or None.

    `callback_metrics` cannot tell a value that was logged again from one that was left there.
    """
    for result in _LIGHTNING.get(trainer, "_results").values():
        if result.meta.on_step:
            yield result.meta.forked_name(True), _LIGHTNING.get(result, "_forward_cache")


class SwaCount:
    """How many models a `StochasticWeightAveraging` has averaged, for a rollback to restore."""

    def __init__(self, callback: Any, module: LightningModule) -> None:
        self._callback = callback
        self._module = module

    def state_dict(self) -> dict[str, int]:
        count = self._callback.n_averaged
        if count is None:
            count = _LIGHTNING.get(self._callback, "_init_n_averaged")
        return {"count": int(count)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The weights have been restored by now."""
        if self._callback.n_averaged is None:
            return
        self._callback.n_averaged.fill_(state["count"])
        if not state["count"]:  # An empty average holds untrained weights, and the run may end.
            average = _LIGHTNING.get(self._callback, "_average_model")
            self._callback.transfer_weights(self._module, average)


# The trials of `tune`. The trainer's `TrainingState` undoes these with all its other attributes.


def set_up_for_trial(trainer: Trainer, module: LightningModule, folder: str) -> None:
    """Keep it to a folder of ours and to the callbacks that it has, and validate only at a stop."""
    _LIGHTNING.set(trainer, "_default_root_dir", folder)  # On Slurm, it saves and resumes there.
    vars(module)["configure_callbacks"] = list
    _LIGHTNING.set(trainer.fit_loop, "min_epochs", None)
    _LIGHTNING.set(trainer.fit_loop.epoch_loop, "min_steps", None)
    _LIGHTNING.set(trainer, "num_sanity_val_steps", 0)
    _LIGHTNING.set(trainer, "check_val_every_n_epoch", None)
    _LIGHTNING.set(trainer, "val_check_interval", sys.maxsize)
    vars(trainer)["_val_check_time_interval"] = None  # Older versions do not have it.


def change_val_dataloader(owner: Any, change: Callable[[Any], Any]) -> None:
    """Of a module or a data module, if it defines one."""
    own_method = owner.val_dataloader
    if own_method.__qualname__ != "DataHooks.val_dataloader":
        vars(owner)["val_dataloader"] = lambda: change(own_method())


def uncompiled(model: Any) -> Any:
    """The module inside `torch.compile`'s wrapper, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def spawns_or_forks(strategy: object) -> bool:
    return getattr(strategy, "_start_method", "popen") != "popen"
