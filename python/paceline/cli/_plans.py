"""Reading a plan's text, with the values that a command knows for `total`, `epoch` and `lr`."""

import functools
from typing import NamedTuple

from paceline._core import Controller, Schedule
from paceline._parser import reader
from paceline._support.arguments import checked_in_range, checked_positive
from paceline.logs._analysis.plan_replay import is_search


class Names(NamedTuple):
    total: float | None
    epoch: float | None
    lr: float | None

    def otherwise(self, defaults: "Names") -> "Names":
        pairs = zip(self, defaults, strict=True)
        return Names(*(default if given is None else given for given, default in pairs))


def plan_from(text: str, names: Names) -> Controller:
    built = _read(text, names)
    return built if isinstance(built, Controller) else Controller(built)


def schedule_from(text: str, names: Names) -> Schedule:
    if isinstance(built := _read(text, names), Schedule):
        return built
    if is_search(built):
        raise ValueError(
            "auto has no schedule until it has run, since it finds its peak on the way"
        )
    return built.schedule


def _read(text: str, names: Names) -> Schedule | Controller:
    def value_of(name: str) -> float:
        if (value := getattr(names, name)) is None:
            raise ValueError(f"{name!r} has no value. Give it one with --{name}")
        return (
            checked_in_range("--lr", value, 0)
            if name == "lr"
            else checked_positive(f"--{name}", value)
        )

    given = {name: functools.partial(value_of, name) for name in names._fields}
    built: Schedule | Controller = reader.read(text, given, as_plan=True)
    return built
