"""Reaching what a framework does not make public. Only an adapter's `_internals.py` uses this."""

import importlib
import importlib.metadata
import inspect
from collections.abc import Container, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, TypeVar

Instance = TypeVar("Instance")

# The calls between an adapter's `_internals.py` and the frame that this module starts from.
_OWN_FRAMES = 4


class FrameworkChangedError(RuntimeError):
    """The installed version of a framework lacks a private part that paceline needs."""


class Framework:
    """Gets a framework's private parts, or says clearly that this version has changed."""

    def __init__(self, *packages: str) -> None:
        """`packages` are the names that it may be installed under."""
        self._packages = packages

    def get(self, owner: object, path: str) -> Any:
        """The attribute of `owner` at `path`, which may have dots, as in "fit_loop.epoch_loop"."""
        value = owner
        for name in path.split("."):
            try:
                value = getattr(value, name)
            except AttributeError as error:
                owner_name = getattr(value, "__name__", type(value).__name__)
                raise self.changed(f"{owner_name} has no {name}") from error
        return value

    def set(self, owner: object, name: str, value: object) -> None:
        """Write an attribute that must already exist, since a new one would have no effect."""
        self.get(owner, name)
        setattr(owner, name, value)

    def module(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise self.changed(f"there is no module {name}") from error

    def changed(self, difference: str) -> FrameworkChangedError:
        return FrameworkChangedError(
            f"paceline does not work with this version of {self._installed()}, in which "
            f"{difference}. Install a version that paceline's pyproject.toml lists under `dev`, "
            "and please report this"
        )

    def _installed(self) -> str:
        for package in self._packages:
            try:
                return f"{package} ({importlib.metadata.version(package)})"
            except importlib.metadata.PackageNotFoundError:
                continue
        return self._packages[0]


def calling_instance(kind: type[Instance], within: int) -> Instance | None:
    """The nearest `self` of this kind among the last `within` calls on the stack, or None."""
    for frame in _frames(within):
        if frame.f_code.co_varnames[:1] == ("self",):
            instance = frame.f_locals.get("self")
            if isinstance(instance, kind):
                return instance
    return None


def locals_of_caller(functions: Container[CodeType], within: int) -> Mapping[str, Any] | None:
    """The local variables of the nearest call of one of these functions, or None."""
    for frame in _frames(within):
        if frame.f_code in functions:
            return frame.f_locals
    return None


def _frames(count: int) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    for _ in range(count + _OWN_FRAMES):
        frame = None if frame is None else frame.f_back
        if frame is None:
            return
        yield frame
