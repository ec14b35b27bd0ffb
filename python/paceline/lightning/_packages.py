"""Callback classes that both `lightning` and `pytorch_lightning` take for their own."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

_NAMES = "lightning.pytorch", "pytorch_lightning"
_FOUND = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
_PACKAGES = [importlib.import_module(name) for name in _FOUND or _NAMES[:1]]


def classes(name: str) -> tuple[type, ...]:
    """Each package knows a callback only by its own base class."""
    return tuple(getattr(package.callbacks, name) for package in _PACKAGES)


def callbacks_of(trainer: Any, kind: str) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, classes(kind))]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch.callbacks import EarlyStopping as _EarlyStopping
else:
    Callback = type("Callback", classes("Callback"), {"__module__": "lightning.pytorch"})
    _EarlyStopping = type("EarlyStopping", classes("EarlyStopping"), {})


class Caller(Callback):
    """Calls functions of the trainer at another place among the callbacks than the scheduler's."""

    def __init__(self, **hooks: Callable[[Any], object]) -> None:
        for name, function in hooks.items():
            setattr(self, name, lambda trainer, *_, call=function, **__: call(trainer))


class LateCaller(Caller, _EarlyStopping):
    """Only this kind of callback, and checkpoints, run after the module's `on_train_epoch_end`."""

    monitor, mode = "paceline", "min"
    state_key = "paceline.LateCaller"

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        """It stops nothing itself."""

    setup = on_validation_end


def add_callers(trainer: Any, first: list[Caller], last: list[Caller]) -> None:
    """The last ones still come before the checkpoints. The trainer may be walking the old list."""
    savers = callbacks_of(trainer, "Checkpoint")
    others = [each for each in trainer.callbacks if each not in savers]
    trainer.callbacks = [*first, *others, *last, *savers]


def remove_callers(trainer: Any) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Caller)]
