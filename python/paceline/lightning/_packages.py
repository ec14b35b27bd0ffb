"""Working alike with `lightning` and `pytorch_lightning`, each of which has its own classes."""

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Any

PACKAGE_NAMES = ("lightning.pytorch", "pytorch_lightning")


def _installed_packages() -> list[ModuleType]:
    names = [name for name in PACKAGE_NAMES if importlib.util.find_spec(name.partition(".")[0])]
    # If there is none, importing the first raises the error that names it.
    return [importlib.import_module(name) for name in names or PACKAGE_NAMES[:1]]


_PACKAGES = _installed_packages()


def callback_classes(name: str) -> tuple[type, ...]:
    """The class of this name in each installed package."""
    return tuple(getattr(package.callbacks, name) for package in _PACKAGES)


def all_callbacks(trainer: "Trainer") -> list[Any]:
    """`trainer.callbacks`, which type checkers do not see."""
    callbacks: list[Any] = vars(trainer)["callbacks"]
    return callbacks


def set_callbacks(trainer: "Trainer", callbacks: list[Any]) -> None:
    vars(trainer)["callbacks"] = callbacks


def callbacks_of(trainer: "Trainer", class_name: str) -> list[Any]:
    kinds = callback_classes(class_name)
    return [callback for callback in all_callbacks(trainer) if isinstance(callback, kinds)]


if TYPE_CHECKING:
    from lightning.pytorch import (
        Callback as Callback,
        LightningModule as LightningModule,
        Trainer as Trainer,
    )
else:
    # Each package knows a callback only by its own base class.
    Callback = type("Callback", callback_classes("Callback"), {"__module__": "lightning.pytorch"})
    LightningModule = _PACKAGES[0].LightningModule
    Trainer = _PACKAGES[0].Trainer
