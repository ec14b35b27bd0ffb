"""Read a schedule or a whole plan from its text. The text is never run."""

import copyreg
import functools
from collections.abc import Callable, Mapping

from paceline import _core
from paceline._core import Controller, Schedule
from paceline._parser.reader import PLAN_NAMES, RUN_NAMES, Names, read
from paceline._support.arguments import checked_finite

__all__ = ["parse", "parse_plan"]

# The names to which a caller may not give a number. `warmup` is both a recipe and a number.
_RESERVED_NAMES = PLAN_NAMES.keys() - RUN_NAMES


def parse(text: str, **names: float | None) -> Schedule:
    """Build the schedule that `text` describes. The text is never run.

    The `repr` of any schedule is such a text, and reads back as an equal schedule.

    Args:
        text: An expression in Python's syntax. It may use the building blocks, the recipes,
            numbers, strings, lists, the operators `+ - * / // **`, `#` comments and the `names`.
            It may have up to 8,000,000 characters.
        **names: Finite numbers that the text may use by name, such as `total=10_000`. A name that
            is given None has no value.

    Returns:
        The schedule. A text that is only a number gives a constant one.

    Raises:
        ValueError: For whatever is wrong with the text, with the place. Also if one of the `names`
            is not finite, or already has a meaning, as `step` does.
        TypeError: If `text` is not a string, or one of the `names` is not a number.

    Example:
        >>> schedule = parse("cosine(lr, 0, total, warmup=0.05 * total)", lr=3e-4, total=10_000)
        >>> schedule(500)
        0.0003
        >>> parse("0.1 ** (step // 30)")
        0.1 ** (step // 30)
    """
    _check_is_text("parse", text)
    return read(text, _checked_names("parse", names), as_plan=False)


def parse_plan(text: str, **names: float | None) -> Controller:
    """Build the controller that `text` describes. The text is never run.

    Args:
        text: An expression as for `parse`, which may also use `Controller`, `auto`, `Rule`, the
            detectors and the actions. The text of a schedule gives a controller with no rules.
        **names: Finite numbers that the text may use by name, as for `parse`. An argument that must
            be whole, such as a window, is rounded if it was computed from one of them.

    Returns:
        A controller that has not started.

    Raises:
        ValueError: For whatever is wrong with the text, with the place. Also if one of the `names`
            is not finite, or already has a meaning, as `step` does.
        TypeError: If `text` is not a string, or one of the `names` is not a number.

    Example:
        >>> parse_plan("Controller(lr, Rule(Trend(0.1 * total), Cut(0.5)))", lr=0.1, total=2048)
        Controller(constant(0.1), Rule(Trend(205), Cut(0.5)))
    """
    _check_is_text("parse_plan", text)
    plan = read(text, _checked_names("parse_plan", names), as_plan=True)
    if isinstance(plan, Controller):
        return plan
    return Controller(plan)


def _check_is_text(function: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{function}: text must be a string, got {type(text).__name__}")


def _checked_names(function: str, names: Mapping[str, float | None]) -> Names:
    """Check a caller's names, and give them as the reader takes them: a function for each."""
    reserved = names.keys() & _RESERVED_NAMES
    if reserved:
        raise ValueError(f"{function}: the name {min(reserved)!r} already has a meaning in a plan")

    getters = {}
    for name, value in names.items():
        if value is not None:
            number = checked_finite(f"{function}: {name}", value)
            getters[name] = functools.partial(float, number)
    return getters


def _reduce_schedule(schedule: Schedule) -> tuple[Callable[[str], Schedule], tuple[str]]:
    """Tell `pickle` to store a schedule as its text, and to load it with `parse`."""
    return parse, (repr(schedule),)


copyreg.pickle(Schedule, _reduce_schedule)

# The compiled module cannot read text. It needs `parse` for `Controller(text)`, and `parse_plan`
# for the pickle of `auto`.
_core.read_text_with(parse, parse_plan)
