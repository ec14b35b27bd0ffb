"""How a plan meets a trainer that is about to train: the four cases of docs/resuming.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from paceline._driver.stored import State


class HostState(NamedTuple):
    """What the trainer knows. Its states are in the newest format."""

    updates_done: int | None  # None if it does not count them.
    saved: State | None = None  # What came with its checkpoint.
    previous_state: State | None = None  # What an earlier run in this process left on its model.
    host_step: int | None = None  # A count of its own, which a state of this run must have too.
    follows_host: bool = False  # Whether the plan's step always equals `updates_done`.
    modes: Mapping[str, str] = {}  # "min" or "max", for the metrics whose direction it knows.


class PlanState(NamedTuple):
    """Where the plan is, before this run moves it."""

    step: int
    updates: int
    is_driven: bool  # Whether the last to move it was a trainer, and not the program.
    state: State | None = None  # That trainer's run as it was left, with its late losses.


@dataclass(frozen=True)
class Fresh:
    """The trainer is at step 0. A plan that an earlier run drove starts again."""


@dataclass(frozen=True)
class Resume:
    """The trainer resumes with a state of paceline's, which is loaded."""

    state: State
    seek_to: int | None = None


@dataclass(frozen=True)
class Continue:
    """The plan goes on from where the program has put it, or from an earlier run's `state`."""

    seek_to: int | None = None
    state: State | None = None


@dataclass(frozen=True)
class Join:
    """The trainer resumes with no such state, and the plan moves to the trainer's step."""

    seek_to: int


Case: TypeAlias = Fresh | Resume | Continue | Join


def decide(host: HostState, plan: PlanState, unit: str) -> Case:
    done = host.updates_done
    if done is None:
        return Continue(state=plan.state)
    if done == 0:
        return Fresh()
    was_moved_by_program = plan.step > 0 and not plan.is_driven
    state = host.saved or (None if was_moved_by_program else host.previous_state)
    if state and state["unit"] in (None, unit) and host.host_step in (None, state["mark"]):
        return Resume(state, done if host.follows_host else None)
    if plan.step == 0:
        return Join(done)
    host_went_back = plan.is_driven and done < plan.updates
    return Continue(done if host.follows_host or host_went_back else None, plan.state)
