"""Schedules for other keys of a parameter group than its rate, such as "betas[0]"."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsFloat, TypeAlias

from paceline._core import Schedule
from paceline._support.arguments import is_number
from paceline._support.text import list_names

Group: TypeAlias = dict[str, Any]  # One of an optimizer's `param_groups`.

_NOT_SCHEDULED = {"params", "param_names", "lr", "initial_lr"}


class ExtraKey(NamedTuple):
    key: str
    position: int | None  # In a tuple, if the key holds one.
    schedule: Schedule

    def value_in(self, group: Group) -> SupportsFloat | None:
        """None if the group has no number there."""
        return _number_at(group, self.key, self.position)


def read_extra(name: str, schedule: Schedule, groups: Iterable[Group]) -> ExtraKey:
    known = set()
    for group in groups:
        known.update(_names_of_numbers(group))
    if name not in known:
        choices = list_names(sorted(known))
        raise ValueError(f"extra: no group has a number at {name!r}. Use: {choices}")
    schedule(0)  # If this fails, it does so before any group has changed.
    indexed = re.fullmatch(r"(\w+)\[(\d+)\]", name)
    if indexed is None:
        return ExtraKey(name, None, schedule)
    return ExtraKey(indexed[1], int(indexed[2]), schedule)


def _names_of_numbers(group: Group) -> list[str]:
    names = []
    for key in group.keys() - _NOT_SCHEDULED:
        if _number_at(group, key, None) is not None:
            names.append(key)
        elif isinstance(group[key], tuple | list):
            for position in range(len(group[key])):
                if _number_at(group, key, position) is not None:
                    names.append(f"{key}[{position}]")
    return names


def _number_at(group: Group, key: str, position: int | None) -> SupportsFloat | None:
    value = group.get(key)
    if position is not None:
        if not isinstance(value, tuple | list) or position >= len(value):
            return None
        value = value[position]
    return value if is_number(value) and not isinstance(value, bool) else None
