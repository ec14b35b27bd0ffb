"""Schedules for other keys of a parameter group than its rate."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from paceline._core import Schedule
from paceline._support.arguments import is_number
from paceline._support.text import list_names

Group = dict[str, Any]


class ExtraKey(NamedTuple):
    key: str
    position: int | None
    schedule: Schedule

    def value_in(self, group: Group) -> Any:
        value = group.get(self.key)
        if self.position is not None:
            has_position = isinstance(value, tuple | list) and self.position < len(value)
            value = group[self.key][self.position] if has_position else None
        return value if is_number(value) and not isinstance(value, bool) else None


def read_extra(name: str, schedule: Schedule, groups: Iterable[Group]) -> ExtraKey:
    known = {
        key if position is None else f"{key}[{position}]"
        for group in groups
        for key in group.keys() - {"params", "param_names", "lr", "initial_lr"}
        for position in [
            None,
            *range(len(group[key]) if isinstance(group[key], tuple | list) else 0),
        ]
        if ExtraKey(key, position, schedule).value_in(group) is not None
    }
    if name not in known:
        raise ValueError(
            f"extra: no group has a number at {name!r}. Use: {list_names(sorted(known))}"
        )
    schedule(0)  # Fails now, before any group has changed.
    indexed = re.fullmatch(r"(\w+)\[(\d+)\]", name)
    return (
        ExtraKey(indexed[1], int(indexed[2]), schedule)
        if indexed
        else ExtraKey(name, None, schedule)
    )
