"""Turning what a user gives as a plan into a controller, with what the host knows of the run."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from paceline._core import Controller, Rule, Schedule, constant
from paceline._parser.reader import RUN_NAMES, Names, read, read_rules, run_names_in
from paceline._support.arguments import checked_in_range, checked_whole

LOSS = "loss"

_Given: TypeAlias = float | str | Callable[[], float]
_NO_WARMUP = "Only transformers has a warm-up among its arguments: write the number of steps"


class RunInfo:
    """`total` updates, `epoch` updates in an epoch, the optimizer's own rate `lr`, and the `warmup`
    that the trainer's arguments ask for.

    In place of a value that it does not know, a host gives the advice that would make it known.
    A function is called only if the plan uses that name. `lr` may come later, by `with_lr`.
    """

    # Gives the text of the schedule to follow when there is no plan.
    own_schedule: Callable[[], str] | None = None

    def __init__(
        self, *, total: _Given, epoch: _Given, lr: _Given = "", warmup: _Given = _NO_WARMUP
    ) -> None:
        self._given = {"total": total, "epoch": epoch, "lr": lr, "warmup": warmup}
        self.used: set[str] = set()

    @classmethod
    def from_arguments(cls, **given: float | None) -> "RunInfo":
        """For a host that knows only what it was told."""
        names = "total", "epoch", "lr"
        known: dict[str, _Given] = {name: f"Pass {name}= to the scheduler" for name in names}
        for name, value in given.items():
            if value is not None:
                known[name] = (
                    checked_in_range(name, value, 0)
                    if name == "lr"
                    else checked_whole(name, value, 1)
                )
        return cls(**known)

    @property
    def known_total(self) -> float:
        total = self._given["total"]
        return total if isinstance(total, int | float) else math.inf

    @property
    def own_rate(self) -> float | None:
        """`lr`, or None if that is unknown. It does not count as a use by the plan."""
        with contextlib.suppress(ValueError):
            return RunInfo(**self._given).lr
        return None

    def with_lr(self, lr: _Given) -> "RunInfo":
        run = RunInfo(**{**self._given, "lr": lr})
        run.used, run.own_schedule = self.used, self.own_schedule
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

    @property
    def warmup(self) -> int:
        return int(self._value("warmup"))

    def _value(self, name: str) -> float:
        if isinstance(value := self._given[name], str):
            raise ValueError(f"the plan uses {name!r}, which is not known. {value}")
        self.used.add(name)
        return value() if callable(value) else value


ScheduleLike: TypeAlias = Schedule | str | float
Plan: TypeAlias = (
    ScheduleLike | Controller | Callable[[RunInfo], Schedule | str | float | Controller]
)
Rules: TypeAlias = Rule | str | Sequence[Rule | str] | None


def depends_on_run(plan: Plan | None, rules: Rules) -> bool:
    texts = [each for each in (plan, *_listed(rules)) if isinstance(each, str)]
    return any([*map(run_names_in, texts)]) or plan is None or _is_function(plan)


def to_controller(plan: Plan | None, run: RunInfo | None, rules: Rules = None) -> Controller:
    built = _built(_or_default(plan, run), run, as_plan=True)
    more = [
        rule
        for each in _listed(rules)
        for rule in (read_rules(each, _names_of(run)) if isinstance(each, str) else [each])
    ]
    return built if isinstance(built, Controller) and not more else Controller(built, *more)


def to_schedule(schedule: Plan, run: RunInfo | None = None) -> Schedule:
    if isinstance(built := _built(schedule, run, as_plan=False), Controller):
        raise TypeError("expected a schedule, its text or a number, got Controller")
    return built


def text_of(plan: Plan | None, run: RunInfo, rules: Rules) -> str | None:
    """The plan as its user wrote it, if that was as text."""
    if not isinstance(text := _or_default(plan, run), str):
        return None
    more = [str(each).strip().removeprefix("[").removesuffix("]") for each in _listed(rules)]
    return f"Controller({', '.join([text, *more])})" if more else text


def _or_default(plan: Plan | None, run: RunInfo | None) -> Plan:
    if plan is not None:
        return plan
    return run.own_schedule() if run and run.own_schedule else "lr"


def _listed(rules: Rules) -> list[Rule | str]:
    if rules is None:
        return []
    listed: list[Any] = list(rules) if isinstance(rules, list | tuple) else [rules]
    for each in listed:
        if not isinstance(each, Rule | str):
            kind = type(each).__name__
            raise TypeError(f"rules must be a Rule, a list of them or their text, got {kind}")
    return listed


def _names_of(run: RunInfo | None) -> Names:
    return {name: functools.partial(getattr, run, name) for name in RUN_NAMES if run}


def _is_function(plan: object) -> bool:
    return callable(plan) and not isinstance(plan, Schedule)


def _built(plan: Plan, run: RunInfo | None, *, as_plan: bool) -> Schedule | Controller:
    if run is not None and callable(plan) and not isinstance(plan, Schedule):
        plan = plan(run)
    if isinstance(plan, str):
        plan = read(plan, _names_of(run), as_plan=as_plan)
    if isinstance(plan, Schedule | Controller):
        return plan
    try:
        return constant(plan)  # type: ignore[arg-type]
    except TypeError:
        kinds = "a schedule, a Controller, their text" if as_plan else "a schedule, its text"
        raise TypeError(f"expected {kinds} or a number, got {type(plan).__name__}") from None
