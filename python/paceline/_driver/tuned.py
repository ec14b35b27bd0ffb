"""The plans that `tune` makes: a trial's, and the whole run's.

They carry what their text cannot say, so that one `train` serves both. Pickles name this module.
"""

import dataclasses
import re
from typing import NoReturn

from paceline._core import Controller, ControllerHandle

WARMUP_SHARE = 0.05  # Of the whole run.

_TEXT = f"linear({{peak}}, 0, total, warmup={WARMUP_SHARE} * total)"
_PATTERN = re.compile(re.escape(_TEXT).replace(r"\{peak\}", r"(\d+\.?\d*(?:e[-+]?\d+)?)"))


@dataclasses.dataclass
class Tuned:
    """What `tune` knows of one of its plans.

    Attributes:
        peak: The plan's highest rate.
        total: The updates in the trial, or in the whole run.
        is_trial: A trial measures its schedule alone, so nothing else may change its rate or its
            weights: no rule, deadline, control file or checkpoint.
        has_named_rates: If so, each group peaks at the rate that it was built with. If not, the
            fastest group peaks at `peak`, and the others keep their ratio to it.
        expected_rates: For each group that the trials had, the name and the value of the rate
            that it must peak at. It is None for a group that was built with none of those.
        has_scheduler: In a trial, whether a scheduler has been given the plan.
        group_rates: In a trial, the scheduler notes here the peak of each group.
    """

    peak: float
    total: int
    is_trial: bool = False
    has_named_rates: bool = False
    expected_rates: list[tuple[str, float] | None] = dataclasses.field(default_factory=list)
    has_scheduler: bool = False
    group_rates: list[float] = dataclasses.field(default_factory=list)


class TunedText(str):
    """The text of the whole run's plan, which also knows the run's length."""

    tuned: Tuned

    @classmethod
    def of(cls, tuned: Tuned) -> "TunedText":
        text = cls(text_for(tuned.peak))
        text.tuned = tuned
        return text

    @property
    def total(self) -> int:
        """The updates in the whole run."""
        return self.tuned.total

    def __getattr__(self, name: str) -> NoReturn:
        """Only for a name that text lacks. A `train` may expect a controller, as trials give it."""
        message = f"tuning.plan is text, which a Scheduler takes, and has no {name!r}"
        if hasattr(Controller, name):
            message += ". To drive the plan yourself, pass tuning.controller()"
        raise AttributeError(message)


def text_for(peak: float) -> str:
    """The plan for a whole run with this peak.

    >>> text_for(0.002)
    'linear(0.002, 0, total, warmup=0.05 * total)'
    """
    return _TEXT.format(peak=f"{peak:.12g}")


def tuned_of(plan: object) -> Tuned | None:
    """None unless `tune` made this very plan."""
    if isinstance(plan, TunedText):
        return plan.tuned
    if isinstance(plan, Controller):
        tuned: Tuned | None = ControllerHandle(plan).tuned
        return tuned
    return None


def is_trial(plan: object) -> bool:
    tuned = tuned_of(plan)
    return tuned is not None and tuned.is_trial


def total_of_loop(plan: object, given: int | None) -> int | None:
    """A plan from `tune` gives a loop its length. In a trial, that overrules the given one."""
    tuned = tuned_of(plan)
    if tuned is None or (given is not None and not tuned.is_trial):
        return given
    return tuned.total


def pasted_peak(plan: object) -> float | None:
    """The peak of a plan that was copied, as plain text, from what `tune` printed."""
    if not isinstance(plan, str) or isinstance(plan, TunedText):
        return None
    match = _PATTERN.fullmatch(plan.strip())
    return None if match is None else float(match[1])
