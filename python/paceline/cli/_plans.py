"""Reading a plan's text, with the values that a command knows for `total`, `epoch` and `lr`."""

import functools
from typing import NamedTuple

from paceline._core import Controller, ControllerHandle, Schedule
from paceline._diagnosis.curve import Curve, Unit
from paceline._parser.reader import read as read_text
from paceline._support.arguments import checked_in_range, checked_positive
from paceline.logs import Log
from paceline.logs._analysis.curves import last_logged_step


class PlanVariables(NamedTuple):
    """The values of the names that a plan's text may use. Each has an option of the same name."""

    total: float | None
    epoch: float | None
    lr: float | None

    def with_defaults(self, defaults: "PlanVariables") -> "PlanVariables":
        """Return these values, with the default in place of each None."""
        return PlanVariables(
            total=defaults.total if self.total is None else self.total,
            epoch=defaults.epoch if self.epoch is None else self.epoch,
            lr=defaults.lr if self.lr is None else self.lr,
        )


def variables_from_log(log: Log, unit: Unit, rate: Curve | None) -> PlanVariables:
    """Return the log's length, an epoch of 1 if it counts epochs, and its peak rate."""
    length = max(log._lengths.get(unit, 0), last_logged_step(log, unit))
    return PlanVariables(
        total=length or None,
        epoch=1 if unit == "epochs" else None,
        lr=None if rate is None else float(rate.values.max()),
    )


def read_plan(text: str, variables: PlanVariables) -> Controller:
    """Return the plan that the text spells. A schedule alone gives a plan with no rules."""
    parsed = _parse(text, variables)
    return parsed if isinstance(parsed, Controller) else Controller(parsed)


def read_schedule(text: str, variables: PlanVariables) -> Schedule:
    """Return the schedule that the text spells. A whole plan gives its schedule."""
    parsed = _parse(text, variables)
    if isinstance(parsed, Schedule):
        return parsed
    if ControllerHandle(parsed).is_search:
        raise ValueError(
            "auto has no schedule until it has run, since it finds its peak on the way"
        )
    return parsed.schedule


def _parse(text: str, variables: PlanVariables) -> Schedule | Controller:
    # The parser asks for a value only if the text uses it, so the others need not be valid.
    getters = {
        name: functools.partial(_checked_variable, name, value)
        for name, value in variables._asdict().items()
    }
    parsed: Schedule | Controller = read_text(text, getters, as_plan=True)
    return parsed


def _checked_variable(name: str, value: float | None) -> float:
    if value is None:
        raise ValueError(f"{name!r} has no value. Give it one with --{name}")
    if name == "lr":
        return checked_in_range("--lr", value, 0)
    return checked_positive(f"--{name}", value)
