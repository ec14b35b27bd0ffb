"""Read a schedule or a whole plan from its text. The text is never run."""

import copyreg
import functools

from paceline import _core
from paceline._core import Controller, Schedule
from paceline._parser.reader import PLAN_NAMES, RUN_NAMES, Names, read
from paceline._support.arguments import checked_finite

__all__ = ["parse", "parse_plan"]


def parse(text: str, **names: float | None) -> Schedule:
    """Build the schedule that `text` describes. Whatever is wrong with it raises ValueError.

    It may use the building blocks and the recipes, numbers, strings, lists, `+ - * / // **` and
    any `names`, which stand for numbers.

    >>> parse("cosine(lr, 0, total, warmup=0.05 * total)", lr=3e-4, total=10_000)(500)
    0.0003
    >>> parse("0.1 ** (step // 30)")
    0.1 ** (step // 30)
    """
    schedule: Schedule = read(text, _checked("parse", text, names), as_plan=False)
    return schedule


def parse_plan(text: str, **names: float | None) -> Controller:
    """Build the controller that `text` describes, unstarted. A schedule's text will do too.

    An argument that must be whole is rounded if it was computed from one of the `names`.

    >>> parse_plan("Controller(lr, Rule(Trend(0.1 * total), Cut(0.5)))", lr=0.1, total=2048)
    Controller(constant(0.1), Rule(Trend(205), Cut(0.5)))
    """
    plan = read(text, _checked("parse_plan", text, names), as_plan=True)
    return plan if isinstance(plan, Controller) else Controller(plan)


def _checked(function: str, text: object, names: dict[str, float | None]) -> Names:
    if not isinstance(text, str):
        raise TypeError(f"{function}: text must be a string, got {type(text).__name__}")
    if taken := sorted(names.keys() & (PLAN_NAMES.keys() - RUN_NAMES)):
        raise ValueError(f"{function}: the name {taken[0]!r} already has a meaning in a plan")
    return {
        name: functools.partial(float, checked_finite(f"{function}: {name}", value))
        for name, value in names.items()
        if value is not None
    }


_core.read_text_with(parse, parse_plan)
copyreg.pickle(Schedule, lambda schedule: (parse, (repr(schedule),)))
