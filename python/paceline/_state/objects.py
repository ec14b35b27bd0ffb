"""The one walker: it copies a value, and whatever can change inside it.

For each value that it meets, it takes the first of these that applies:

1. An array or a random generator is copied.
2. A container's items are walked.
3. An object that has `state_dict` is asked for its state.
4. Any other object is opened, and its attributes are walked.

A `Policy` says which objects may be asked or opened, and how a framework's arrays are copied.
"""

import collections
import functools
import math
import random
import sys
from collections.abc import Callable, Iterable

import numpy as np

from paceline._state.copies import (
    AttributesCopy,
    CollectionCopy,
    Copy,
    DictCopy,
    GeneratorCopy,
    GraphCopy,
    NumpyCopy,
    StateCopy,
    TupleCopy,
    WithOriginal,
    is_stateful,
)


class Policy:
    """How far a walk goes. `owner` is the nearest opened object that holds the value, or None.

    By default it is a walk of plain data, whose copy holds on to none of the original arrays or
    containers. An optimizer may replace those at each update, and they must then be freed.
    """

    keeps_originals = False
    most_items: float = math.inf  # The items of a longer container are kept, but are not walked.

    def copy_array(self, owner: object, value: object) -> Copy | None:
        """None if the value is not an array, or is not to be copied."""
        return NumpyCopy(value.copy()) if type(value) is np.ndarray else None

    def asks(self, owner: object, value: object) -> bool:
        """Whether to ask this value, which has `state_dict`, for its state."""
        return False

    def opens(self, owner: object, value: object) -> bool:
        """Whether to walk this value's attributes."""
        return False

    def covers(self, owner: object, name: str) -> bool:
        """Whether this attribute of an opened object is to be copied and restored."""
        return True


class AttributePolicy(Policy):
    """A walk of the program's own objects, where each attribute must get its very object back.

    An attribute may since have been set to something else, such as a batch of the data, and that
    must not be overwritten.
    """

    keeps_originals = True
    most_items = 1000  # A longer container holds examples, and only their order can change.


class Walker:
    """Makes the copies of one snapshot. What it meets a second time, it does not copy again."""

    def __init__(self, leave_out: Iterable[object] = ()) -> None:
        """`leave_out` has the values that do not change, or that are copied in another way."""
        # Holding the values keeps their ids from being used again.
        self._seen: dict[int, object] = {}
        self.leave_out(leave_out)
        self._to_open: list[object] = []
        self.arrays: list[object] = []  # Those that it has copied.

    def leave_out(self, values: Iterable[object]) -> None:
        self._seen.update((id(value), value) for value in values)

    def copy(self, value: object, policy: Policy) -> GraphCopy:
        # Opened objects wait in a list, since a chain of them could exceed the recursion limit.
        saved = self._walk(None, value, policy)
        objects = []
        while self._to_open:
            objects.append(self._open(self._to_open.pop(), policy))
        return GraphCopy(saved, objects)

    def _walk(self, owner: object, value: object, policy: Policy) -> object:
        """A `Copy`, or the value itself."""
        if isinstance(value, int | float | str | None) or id(value) in self._seen:
            return value
        if not isinstance(value, tuple):
            self._seen[id(value)] = value
        saved = self._copy_contents(owner, value, policy)
        if saved is None and is_stateful(value) and policy.asks(owner, value):
            return StateCopy(value, self._walk(value, value.state_dict(), policy))
        if hasattr(value, "__dict__") and policy.opens(owner, value):
            self._to_open.append(value)
        if saved is None:
            return value
        return WithOriginal(value, saved) if policy.keeps_originals else saved

    def _copy_contents(self, owner: object, value: object, policy: Policy) -> Copy | None:
        array = policy.copy_array(owner, value)
        if array is not None:
            self.arrays.append(value)
            return array
        if isinstance(value, dict):
            items = self._walk_items(owner, list(value.values()), policy)
            return DictCopy(value, dict(zip(value, items, strict=True)))
        if isinstance(value, list | set | collections.deque):
            return CollectionCopy(value, self._walk_items(owner, list(value), policy))
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            items = self._walk_items(owner, list(value), policy)
            has_copies = any(isinstance(item, Copy) for item in items)
            return TupleCopy(type(value), items) if has_copies else None
        set_state = _setter_of_generator_state(value)
        return None if set_state is None else GeneratorCopy(value, set_state)

    def _walk_items(self, owner: object, items: list[object], policy: Policy) -> list[object]:
        if len(items) > policy.most_items:
            return items
        return [self._walk(owner, item, policy) for item in items]

    def _open(self, owner: object, policy: Policy) -> AttributesCopy:
        attributes = {
            name: self._walk(owner, value, policy)
            for name, value in list(vars(owner).items())
            if policy.covers(owner, name)
        }
        return AttributesCopy(owner, attributes, policy.covers)


def _setter_of_generator_state(value: object) -> Callable[[], object] | None:
    """For a random generator of Python, NumPy or torch: what sets it back to its state now."""
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    return None
