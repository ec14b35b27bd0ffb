"""Turning what a user gives as a plan into a controller, with what the host knows of the run."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from paceline._core import Controller, Schedule, constant
from paceline._parser.reader import RUN_NAMES, read, run_names_in
from paceline._support.arguments import whole, within

_Given: TypeAlias = float | str | Callable[[], float]


class Run:
    """`total` updates, `epoch` updates in an epoch, and the optimizer's own rate `lr`.

    In place of a value that it does not know, a host gives the advice that would make it known.
    A function is called only if the plan uses that name. `lr` may come later, by `with_lr`.
    """

    def __init__(self, *, total: _Given, epoch: _Given, lr: _Given = "") -> None:
        self._given = {"total": total, "epoch": epoch, "lr": lr}
        self.used: set[str] = set()

    @classmethod
    def from_arguments(cls, **given: float | None) -> "Run":
        """For a host that knows only what it was told."""
        known: dict[str, _Given] = {name: f"Pass {name}= to the scheduler" for name in RUN_NAMES}
        for name, value in given.items():
            if value is not None:
                known[name] = within(name, value, 0) if name == "lr" else whole(name, value, 1)
        return cls(**known)

    @property
    def known_total(self) -> float:
        total = self._given["total"]
        return total if isinstance(total, int | float) else math.inf

    def with_lr(self, lr: _Given) -> "Run":
        run = Run(**{**self._given, "lr": lr})
        run.used = self.used
        return run

    @property
    def total(self) -> int:
        return int(self._value("total"))

    @property
    def epoch(self) -> int:
        return int(self._value("epoch"))

    @property
    def lr(self) -> float:
        return self._value("lr")

    def _value(self, name: str) -> float:
        if isinstance(value := self._given[name], str):
            raise ValueError(f"the plan uses {name!r}, which is not known. {value}")
        self.used.add(name)
        return value() if callable(value) else value


ScheduleLike: TypeAlias = Schedule | str | float
Plan: TypeAlias = ScheduleLike | Controller | Callable[[Run], Schedule | str | float | Controller]


def depends_on_run(plan: Plan) -> bool:
    return bool(run_names_in(plan)) if isinstance(plan, str) else _is_function(plan)


def to_controller(plan: Plan, run: Run | None) -> Controller:
    built = _built(plan, run, as_plan=True)
    return built if isinstance(built, Controller) else Controller(built)


def to_schedule(schedule: Plan, run: Run | None = None) -> Schedule:
    if isinstance(built := _built(schedule, run, as_plan=False), Controller):
        raise TypeError("expected a schedule, its text or a number, got Controller")
    return built


def _is_function(plan: object) -> bool:
    return callable(plan) and not isinstance(plan, Schedule)


def _built(plan: Plan, run: Run | None, *, as_plan: bool) -> Schedule | Controller:
    if run is not None and callable(plan) and not isinstance(plan, Schedule):
        plan = plan(run)
    if isinstance(plan, str):
        names = {name: functools.partial(getattr, run, name) for name in RUN_NAMES if run}
        plan = read(plan, names, as_plan=as_plan)
    if isinstance(plan, Schedule | Controller):
        return plan
    try:
        return constant(plan)  # type: ignore[arg-type]
    except TypeError:
        kinds = "a schedule, a Controller, their text" if as_plan else "a schedule, its text"
        raise TypeError(f"expected {kinds} or a number, got {type(plan).__name__}") from None
