"""Putting back what a trial does to Python objects: counts, lists, hooks and generators."""

import collections
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

_DICTS = dict, collections.OrderedDict, collections.defaultdict
_FLAT = list, set, collections.deque
_MOST_ITEMS_TO_OPEN = 1000  # A longer container holds examples. Only their order is kept.


class Attributes:
    """The attributes of `roots`, and of each object among those that `opens` is true of.

    Containers and random generators are put back in place. Other values are only bound again, so a
    tensor that changes in place is for a snapshot to restore: `values` lists what was found. NumPy
    arrays are copied for an owner that `shuffles`.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        opens: Callable[[Any], bool],
        shuffles: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self._opens, self._shuffles = opens, shuffles
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, tuple[Any, Any]] = {}
        roots = list(roots)
        self._roots = {id(each) for each in roots}
        waiting = [(None, each) for each in reversed(roots)]
        while waiting:
            owner, value = waiting.pop()
            if not (isinstance(value, int | float | str | None) or id(value) in self._seen):
                self._seen[id(value)] = owner, value
                waiting += self._save(owner, value)

    @property
    def values(self) -> list[tuple[Any, Any]]:
        """Each object that was met, after the one that holds it."""
        return list(self._seen.values())

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, owner: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        """Yields what `value` holds, with the owner of each."""
        kind = type(value)
        if kind in _DICTS or kind in _FLAT or kind is tuple:
            yield from ((owner, each) for each in self._save_items(value))
        elif undo := _undoing_draws(value):
            self._undo.append(undo)
        elif kind is np.ndarray and value.flags.writeable and self._shuffles(owner):
            self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif hasattr(value, "__dict__") and (id(value) in self._roots or self._opens(value)):
            self._undo.append(functools.partial(_refill, vars(value), dict(vars(value))))
            yield from ((value, each) for each in vars(value).values())
            if isinstance(value, dict):
                yield from ((value, each) for each in self._save_items(value))

    def _save_items(self, container: Any) -> Iterable[Any]:
        items = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._undo.append(functools.partial(_refill, container, items))
        if len(items) > _MOST_ITEMS_TO_OPEN:
            return ()
        return items.values() if isinstance(items, dict) else items


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _undoing_draws(value: Any) -> Callable[[], object] | None:
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    is_torchs = (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")
    if is_torchs or isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    return None
