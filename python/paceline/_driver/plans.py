"""Turning what a user gives as a plan into a controller, with what the host knows of the run."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from paceline._core import Controller, ControllerHandle, Rule, Schedule, constant
from paceline._driver.tuned import TunedText, tuned_of
from paceline._parser.reader import RUN_NAMES, Names, read, read_rules, run_names_in
from paceline._support.arguments import checked_in_range, checked_whole

LOSS = "loss"

# A number, a function that works it out, or the advice that would make it known.
Fact: TypeAlias = float | Callable[[], float] | str

_NO_WARMUP = "Only transformers has a warm-up among its arguments: write the number of steps"


class RunInfo:
    """What a host knows of its run. It never changes.

    Args:
        total: The updates in the run.
        epoch: The updates in an epoch.
        lr: The optimizer's own rate. It may be added later, by `with_lr`.
        warmup: The updates of warm-up that the trainer's arguments ask for.
        own_schedule: Gives the text of the schedule to follow when there is no plan.
    """

    own_schedule: Callable[[], str] | None = None  # Older pickles have no such attribute.

    def __init__(
        self,
        *,
        total: Fact,
        epoch: Fact,
        lr: Fact = "",
        warmup: Fact = _NO_WARMUP,
        own_schedule: Callable[[], str] | None = None,
    ) -> None:
        self._given = {"total": total, "epoch": epoch, "lr": lr, "warmup": warmup}
        self.own_schedule = own_schedule

    @classmethod
    def from_arguments(
        cls, *, total: int | None = None, epoch: int | None = None, lr: float | None = None
    ) -> "RunInfo":
        """For a host that knows only what the program has told it."""
        advice = "Pass {}= to the scheduler"
        return cls(
            total=advice.format("total") if total is None else checked_whole("total", total, 1),
            epoch=advice.format("epoch") if epoch is None else checked_whole("epoch", epoch, 1),
            lr=advice.format("lr") if lr is None else checked_in_range("lr", lr, 0),
        )

    def with_lr(self, lr: Fact) -> "RunInfo":
        run = copy.copy(self)
        run._given = {**self._given, "lr": lr}
        return run

    def under(self, plan: object) -> "RunInfo":
        """A trial of `tune` has its own length, whatever the host or the program says."""
        tuned = tuned_of(plan)
        if tuned is None or not tuned.is_trial:
            return self
        run = copy.copy(self)
        run._given = {**self._given, "total": tuned.total}
        return run

    def value(self, name: str) -> float:
        """What one of the four names stands for. If that is unknown, it raises ValueError."""
        fact = self._given[name]
        if isinstance(fact, str):
            raise ValueError(f"the plan uses {name!r}, which is not known. {fact}")
        return fact() if callable(fact) else fact

    @property
    def known_total(self) -> float:
        """`total`, or infinity if that is unknown."""
        total = self._given["total"]
        return total if isinstance(total, int | float) else math.inf

    @property
    def known_lr(self) -> float | None:
        return None if isinstance(self._given["lr"], str) else self.value("lr")


Run = RunInfo  # The name that pickles of format version 2 have for it.


class RunView:
    """The run as a plan sees it while it is being built. It notes the names that the plan uses."""

    def __init__(self, run: RunInfo) -> None:
        self.run = run
        self.names_used: set[str] = set()

    @property
    def total(self) -> int:
        return int(self._use("total"))

    @property
    def epoch(self) -> int:
        return int(self._use("epoch"))

    @property
    def lr(self) -> float:
        return self._use("lr")

    @property
    def warmup(self) -> int:
        return int(self._use("warmup"))

    def replace_lr(self) -> None:
        """Say that the plan's own peak is meant to replace `lr`, so that no check compares them."""
        self.names_used.add("lr")

    def _use(self, name: str) -> float:
        value = self.run.value(name)
        self.names_used.add(name)
        return value


ScheduleLike: TypeAlias = Schedule | str | float
Plan: TypeAlias = ScheduleLike | Controller | Callable[[RunView], ScheduleLike | Controller]
Rules: TypeAlias = Rule | str | Sequence[Rule | str] | None


def depends_on_run(plan: Plan | None, rules: Rules) -> bool:
    """Whether it cannot be built until training starts. Bad text raises ValueError."""
    names: set[str] = set()
    for part in plan, *_as_list(rules):
        if isinstance(part, str):
            names.update(run_names_in(part))
    is_function = callable(plan) and not isinstance(plan, Schedule)
    return bool(names) or plan is None or is_function


def to_controller(plan: Plan | None, run: RunView | None, rules: Rules = None) -> Controller:
    if plan is None:
        plan = _default_plan(None if run is None else run.run)
    built = _build(plan, run, as_plan=True)
    more_rules = to_rules(rules, run)
    if isinstance(built, Controller) and not more_rules:
        return built
    controller = Controller(built, *more_rules)
    if isinstance(plan, TunedText) and run is not None:
        ControllerHandle(controller).set_tuned(dataclasses.replace(plan.tuned, total=run.total))
    return controller


def to_rules(rules: Rules, run: RunView | None) -> list[Rule]:
    built: list[Rule] = []
    for rule in _as_list(rules):
        if isinstance(rule, str):
            built += read_rules(rule, _names_of(run))
        else:
            built.append(rule)
    return built


def to_schedule(schedule: Plan, run: RunInfo | RunView | None = None) -> Schedule:
    view = RunView(run) if isinstance(run, RunInfo) else run
    built = _build(schedule, view, as_plan=False)
    if isinstance(built, Controller):
        raise TypeError("expected a schedule, its text or a number, got Controller")
    return built


def text_as_given(plan: Plan | None, run: RunInfo, rules: Rules) -> str | None:
    """The plan as its user wrote it, if that was as text."""
    text = _default_plan(run) if plan is None else plan
    if not isinstance(text, str):
        return None
    rule_texts = [str(rule).strip().removeprefix("[").removesuffix("]") for rule in _as_list(rules)]
    return f"Controller({', '.join([text, *rule_texts])})" if rule_texts else text


def is_same_plan(first: Controller, second: Controller) -> bool:
    """Whatever their progress. A plan is identified by its text, here as in a stored state."""
    return repr(first) == repr(second)


def has_constant_schedule(controller: Controller) -> bool:
    if ControllerHandle(controller).is_search:
        return False
    return controller.schedule == constant(controller.schedule(0))


def _default_plan(run: RunInfo | None) -> str:
    if run is None or run.own_schedule is None:
        return "lr"
    return run.own_schedule()


def _as_list(rules: Rules) -> list[Rule | str]:
    if rules is None:
        return []
    checked = []
    for rule in rules if isinstance(rules, list | tuple) else [rules]:
        if not isinstance(rule, Rule | str):
            kind = type(rule).__name__
            raise TypeError(f"rules must be a Rule, a list of them or their text, got {kind}")
        checked.append(rule)
    return checked


def _names_of(run: RunView | None) -> Names:
    if run is None:
        return {}
    return {name: functools.partial(getattr, run, name) for name in RUN_NAMES}


def _build(plan: Plan, run: RunView | None, *, as_plan: bool) -> Schedule | Controller:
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
