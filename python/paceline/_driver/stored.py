"""The state that adapters store around a controller's. A damaged one raises ValueError.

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
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from paceline._core import Controller, ControllerHandle

State: TypeAlias = Mapping[str, Any]
Kinds: TypeAlias = tuple[type, ...]  # The types that a stored value may have.

VERSION = 4

NUMBER: Kinds = (float, int)
OPTIONAL_NUMBER: Kinds = (float, int, type(None))
_NON_FINITE_TEXTS = ("nan", "inf", "-inf")


class PendingUpdate(NamedTuple):
    """An update whose loss the rules have yet to see, as the core's `DeferredUpdate` has it."""

    update: int
    step: int
    rate: float
    is_skipped: bool
    then_rose: bool
    loss: float | None
    by: int
    must_be_undone: bool
    gradients_checked: int
    gradients_dropped: int


_PENDING_COLUMNS: tuple[Kinds, ...] = (
    (int,),
    (int,),
    NUMBER,
    (bool,),
    (bool,),
    (*OPTIONAL_NUMBER, str),
    (int,),
    (bool,),
    (int,),
    (int,),
)


def new_state(
    controller: Controller, unit: str, hook_states: Mapping[str, object], mark: int | None = None
) -> dict[str, Any]:
    """Plain builtins, which strict JSON can hold."""
    pending = ControllerHandle(controller).pending()
    return {
        "version": VERSION,
        "unit": unit,
        "mark": mark,
        "lr": [None, None],
        "controller": controller.state_dict(),
        "pending": [[_for_strict_json(cell) for cell in row] for row in pending],
        "observed": [[name, state] for name, state in hook_states.items()],
    }


def pending_in(state: State) -> list[PendingUpdate]:
    updates = []
    for row in rows_in(state, "pending", *_PENDING_COLUMNS):
        update = PendingUpdate(*row)
        if isinstance(update.loss, str) and update.loss not in _NON_FINITE_TEXTS:
            raise ValueError("state is damaged: a pending loss is not a number")
        if update.loss is not None:
            update = update._replace(loss=float(update.loss))
        updates.append(update)
    return updates


def hook_states_in(state: State) -> dict[str, Any]:
    return dict(rows_in(state, "observed", (str,), (object,)))


def field(state: object, key: str, *kinds: type) -> Any:
    """The value under `key`, which must be of one of these kinds."""
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be a dict, got {type(state).__name__}")
    if key not in state:
        raise ValueError(f"state is damaged: it has no {key!r}")
    return _checked(state[key], key, kinds)


def list_field(state: object, key: str, *kinds: type) -> list[Any]:
    """The list under `key`, whose items must be of these kinds."""
    return [_checked(item, key, kinds) for item in field(state, key, list, tuple)]


def rows_in(state: object, key: str, *columns: Kinds) -> list[list[Any]]:
    """The list of rows under `key`. `columns` has the kinds that each of their cells may be of."""
    rows = list_field(state, key, list, tuple)
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(f"state is damaged: each row of {key!r} must have {len(columns)} values")
    return [
        [_checked(cell, key, kinds) for cell, kinds in zip(row, columns, strict=True)]
        for row in rows
    ]


def _checked(value: object, key: str, kinds: Kinds) -> object:
    is_bool_for_number = isinstance(value, bool) and bool not in kinds and object not in kinds
    if not isinstance(value, kinds) or is_bool_for_number:
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"state is damaged: {key!r} holds {type(value).__name__}, not {expected}")
    return value


def _for_strict_json(number: float | None) -> float | str | None:
    """A number that is not finite is stored as text."""
    return number if number is None or math.isfinite(number) else str(number)
