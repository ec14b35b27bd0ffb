"""The copies that the walker in objects.py makes: one class for each kind of value.

Each knows how to put its value back. It does so in place wherever it can, because other code may
refer to the same container, and a compiled step or a CUDA graph to the same array.
"""

import abc
import collections
import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

_PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)

MutableCollection = list[Any] | set[Any] | collections.deque[Any]


class Copy(abc.ABC):
    """A value as it was. A value that needs no copy, such as a number, stands for itself."""

    @abc.abstractmethod
    def restore(self, current: object) -> object:
        """Return the value as it was: `current` itself if that can be changed back in place.

        The result never shares memory with this copy, so the copy can be restored again.
        """


def restored(saved: object, current: object) -> Any:
    """What `current` was, given what the walker made of it."""
    return saved.restore(current) if isinstance(saved, Copy) else saved


class Stateful(Protocol):
    """An object that can be asked for its state."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    kind = type(value)  # An object's own `__getattr__` may answer to any name.
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


@dataclass
class WithOriginal(Copy):
    """Restores the very object that was copied, whatever has taken its place since."""

    original: object
    contents: Copy

    def restore(self, current: object) -> object:
        return self.contents.restore(self.original)


@dataclass
class NumpyCopy(Copy):
    values: NDArray[Any]

    def restore(self, current: object) -> object:
        if not isinstance(current, np.ndarray) or not current.flags.writeable:
            return self.values.copy()
        if (current.shape, current.dtype) != (self.values.shape, self.values.dtype):
            return self.values.copy()
        np.copyto(current, self.values)
        return current


@dataclass
class GeneratorCopy(Copy):
    """Of a random generator."""

    generator: object
    set_state: Callable[[], object]

    def restore(self, current: object) -> object:
        self.set_state()
        return self.generator


class DictCopy(Copy):
    def __init__(self, original: Mapping[Any, object], items: dict[Any, object]) -> None:
        self.items = items
        self._empty: dict[Any, object] = {}  # To start from, if the dict has been removed.
        if isinstance(original, dict) and type(original) in _PLAIN_DICTS:
            self._empty = copy.copy(original)
            self._empty.clear()

    def restore(self, current: object) -> dict[Any, object]:
        target = current if isinstance(current, dict) else copy.copy(self._empty)
        items = {key: restored(saved, target.get(key)) for key, saved in self.items.items()}
        # An unchanged dict is not written to, since some kinds are frozen.
        if not (_are_same(target, items) and _are_same(target.values(), items.values())):
            target.clear()
            target.update(items)
        return target


class CollectionCopy(Copy):
    """Of a list, a set or a deque."""

    def __init__(self, original: MutableCollection, items: list[object]) -> None:
        self._items = items
        self._kind = type(original)
        self._empty: MutableCollection = []  # To start from, if the collection has been removed.
        if isinstance(original, set):
            self._empty = set()
        elif isinstance(original, collections.deque):
            self._empty = collections.deque(maxlen=original.maxlen)

    def restore(self, current: object) -> MutableCollection:
        target = current if isinstance(current, self._kind) else copy.copy(self._empty)
        items = _restored_in_order(self._items, target)
        if not _are_same(target, items):
            target.clear()
            if isinstance(target, set):
                target.update(items)
            else:
                target.extend(items)
        return target


@dataclass
class TupleCopy(Copy):
    kind: Any  # `tuple`, or a named tuple's class.
    items: list[object]

    def restore(self, current: object) -> object:
        current_items = current if isinstance(current, self.kind) else ()
        items = _restored_in_order(self.items, current_items)
        if _are_same(current_items, items):
            return current
        return tuple(items) if self.kind is tuple else self.kind(*items)


@dataclass
class StateCopy(Copy):
    """Of what an object gave as its `state_dict()`."""

    owner: Stateful
    state: object

    def restore(self, current: object) -> Stateful:
        state = restored(self.state, self.owner.state_dict())
        self.owner.load_state_dict(with_new_containers(state))
        return self.owner


@dataclass
class AttributesCopy:
    """Of the attributes of one object. Those that `covers` is false of are left as they are."""

    owner: object
    attributes: dict[str, object]
    covers: Callable[[object, str], bool]

    def restore(self) -> None:
        namespace = vars(self.owner)
        covered = [name for name in namespace if self.covers(self.owner, name)]
        restore_items(namespace, self.attributes, removable=covered)


@dataclass
class GraphCopy(Copy):
    """Of a value, and of the attributes of each object that the walker opened on the way."""

    value: object
    objects: list[AttributesCopy]

    def restore(self, current: object) -> object:
        for attributes in self.objects:
            attributes.restore()
        return restored(self.value, current)


def restore_items(
    target: dict[Any, Any], saved: Mapping[Any, object], removable: Iterable[object]
) -> None:
    """Restore some of a dict's items. Of the `removable` keys, remove those that were not saved."""
    for key in removable:
        if key not in saved:
            del target[key]
    for key, item in saved.items():
        target[key] = restored(item, target.get(key))


def with_new_containers(state: Any) -> Any:
    """`state_dict()` may give an object's own containers, which `load_state_dict` may empty."""
    if type(state) is list:
        return [with_new_containers(item) for item in state]
    if type(state) in _PLAIN_DICTS:
        state = copy.copy(state)
        for key in state:
            state[key] = with_new_containers(state[key])
    return state


def _restored_in_order(saved: list[object], current: Iterable[object]) -> list[object]:
    current_items = iter(current)
    return [restored(item, next(current_items, None)) for item in saved]


def _are_same(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))
