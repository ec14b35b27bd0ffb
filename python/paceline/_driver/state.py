"""The state that adapters store around a controller's. Damage raises ValueError.

It is one dict, with no dict inside a list. torch.distributed.checkpoint loads it in place by its
keys, so they are the same all through a run, and the same as in format version 2:

    version, unit
    mark        the host's own count of steps, which tells this run's state from a borrowed one
    lr          for a host with one rate variable: its own value, and the last that was written
    controller  the controller's state
    pending     a row for each `PendingUpdate`
    observed    a [name, state] pair for each hook
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

State: TypeAlias = Mapping[str, Any]

VERSION = 3
NUMBER, OPTIONAL_NUMBER = (float, int), (float, int, type(None))


class PendingUpdate(NamedTuple):
    """One whose loss the rules have yet to see. The core's `DeferredUpdate` has these fields."""

    update: int
    step: int
    rate: float
    is_skipped: bool
    then_rose: bool
    loss: float | None
    by: int
    must_be_undone: bool


def pending_rows(updates: Iterable[Iterable[Any]]) -> list[list[Any]]:
    """A loss that is not finite is stored as text, which strict JSON can hold."""
    return [[c if c is None or math.isfinite(c) else str(c) for c in each] for each in updates]


def pending_in(state: State) -> list[PendingUpdate]:
    whole, flag, loss = (int,), (bool,), (*OPTIONAL_NUMBER, str)
    rows = rows_in(state, "pending", whole, whole, NUMBER, flag, flag, loss, whole, flag)
    updates = [PendingUpdate(*row) for row in rows]
    if any(isinstance(u.loss, str) and u.loss not in ("nan", "inf", "-inf") for u in updates):
        raise ValueError("state is damaged: a pending loss is not a number")
    return [u if u.loss is None else u._replace(loss=float(u.loss)) for u in updates]


def hook_states_in(state: State) -> dict[str, Any]:
    return {row[0]: row[1] for row in rows_in(state, "observed", (str,), (object,))}


def nested(flat: Mapping[tuple[str | int, ...], Any]) -> Any:
    """A state from the paths of its values, as a loader that goes by keys has them."""
    if () in flat:
        return flat[()]
    branches: dict[Any, dict[tuple[str | int, ...], Any]] = {}
    for (first, *rest), value in flat.items():
        branches.setdefault(first, {})[tuple(rest)] = value
    if all(isinstance(key, int) for key in branches):
        return [nested(branches[index]) for index in sorted(branches)]
    return {key: nested(branch) for key, branch in branches.items()}


def rows_in(state: object, key: str, *columns: tuple[type, ...]) -> list[list[Any]]:
    """A list of rows, with the kinds that each of their cells may have."""
    rows = list_field(state, key, list, tuple)
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(f"state is damaged: each row of {key!r} must have {len(columns)} values")
    return [
        [_checked(c, key, kinds) for c, kinds in zip(row, columns, strict=True)] for row in rows
    ]


def field(state: object, key: str, *kinds: type) -> Any:
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be a dict, got {type(state).__name__}")
    if key not in state:
        raise ValueError(f"state is damaged: it has no {key!r}")
    return _checked(state[key], key, kinds)


def list_field(state: object, key: str, *kinds: type) -> list[Any]:
    return [_checked(item, key, kinds) for item in field(state, key, list, tuple)]


def _checked(value: object, key: str, kinds: tuple[type, ...]) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"state is damaged: {key!r} holds {type(value).__name__}, not {expected}")
    return value
