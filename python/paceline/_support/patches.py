"""Changing a framework's objects for a while. This is the one way to undo such a change."""

from collections.abc import Callable
from types import TracebackType

_ABSENT = object()


class Patches:
    """Changes that are undone together, last first.

    That happens at `undo()`, at the end of a `with` block, or when this object is freed.
    """

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Give an object or a class this attribute, in place of any that it has or inherits.

        If other code has replaced the attribute again by the time of `undo`, that code's stays.
        """
        original = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is value:
                _write(owner, name, original)

        _write(owner, name, value)
        self.on_undo(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        """For any other change, such as a registered hook or an added callback."""
        self._undo_steps.append(undo)

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.undo()

    def __del__(self) -> None:
        self.undo()


def _write(owner: object, name: str, value: object) -> None:
    """An instance's `__setattr__` is bypassed, since frameworks track what it is given."""
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
