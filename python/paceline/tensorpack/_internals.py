"""Every patch of tensorpack, and every use of its private parts. docs/architecture.md lists them.

A callback's own methods, such as `_trigger_epoch`, are tensorpack's documented way to write one.
"""

from collections.abc import Callable

import tensorflow.compat.v1 as tf
from tensorpack.callbacks import Callback, MinSaver, ModelSaver
from tensorpack.callbacks.param import ScheduledHyperParamSetter
from tensorpack.train import Trainer

from paceline._support.internals import Framework
from paceline._support.ordering import with_savers_behind
from paceline._support.patches import Patches

_TENSORPACK = Framework("tensorpack")


def move_savers_behind(trainer: Trainer, scheduler: Callback, patches: Patches) -> list[ModelSaver]:
    """So that they save its latest decisions. Returns those that write checkpoints."""
    callback_list = _TENSORPACK.get(trainer, "_callbacks")
    ordered = with_savers_behind(
        _TENSORPACK.get(callback_list, "cbs"),
        lambda callback: _unwrapped(callback) is scheduler,
        lambda callback: isinstance(_unwrapped(callback), ModelSaver | MinSaver),
    )
    patches.set(callback_list, "cbs", ordered)
    return [callback for callback in map(_unwrapped, ordered) if isinstance(callback, ModelSaver)]


def list_variables_again(trainer: Trainer, saver: ModelSaver) -> None:
    """A saver that was set up before the scheduler does not have the variable for its state."""
    if hasattr(saver, "saver"):
        tf.get_collection_ref(tf.GraphKeys.SAVERS).remove(saver.saver)
        with tf.name_scope(None):
            saver.setup_graph(trainer)


def guard_saves(saver: ModelSaver, prepare_save: Callable[[], bool], patches: Patches) -> None:
    """Before each save, call `prepare_save`, which says whether it may be made."""
    own_save = _TENSORPACK.get(saver, "_trigger")

    def save_if_allowed() -> None:
        if prepare_save():
            own_save()

    patches.set(saver, "_trigger", save_if_allowed)


def logged_names(trainer: Trainer) -> list[str]:
    """The monitors give a history by its name, and do not list the names."""
    histories = _TENSORPACK.get(trainer.monitors, "_scalar_history._dic")
    return [name for name, history in histories.items() if history]


def check_scheduled_setter(setter: ScheduledHyperParamSetter) -> None:
    """Ours replaces the first two of these, and uses the others."""
    for name in "_get_value_to_set_at_point", "_check_value_at_beginning", "_current_point":
        _TENSORPACK.get(ScheduledHyperParamSetter, name)
    _TENSORPACK.get(setter, "_set_at_beginning")


def _unwrapped(callback: Callback) -> Callback:
    """The callback inside any wrappers, such as `PeriodicTrigger`."""
    while isinstance(getattr(callback, "cb", None), Callback):
        callback = callback.cb
    return callback
