"""The four cases of docs/resuming.md, as a table."""

import pytest

from paceline._driver.resume import Continue, Fresh, HostState, Join, PlanState, Resume, decide

NEW, MOVED, DRIVEN = PlanState(0, 0, False), PlanState(7, 0, False), PlanState(50, 50, True)
SAVED, PREVIOUS = {"unit": "step", "mark": 40}, {"unit": "step", "mark": 40, "older": True}

CASES = {
    "a new run": (HostState(0), NEW, Fresh()),
    "a second run of a plan": (HostState(0), DRIVEN, Fresh()),
    "weights alone were loaded": (HostState(0, SAVED), NEW, Fresh()),
    "a checkpoint": (HostState(40, SAVED), NEW, Resume(SAVED)),
    "a checkpoint wins over the plan's own run": (HostState(40, SAVED), DRIVEN, Resume(SAVED)),
    "and over the program's seek": (HostState(40, SAVED), MOVED, Resume(SAVED)),
    "and over an earlier run's state": (HostState(40, SAVED, PREVIOUS), NEW, Resume(SAVED)),
    "a new callback on a trained model": (HostState(40, None, PREVIOUS), NEW, Resume(PREVIOUS)),
    "unless the program has moved it": (HostState(40, None, PREVIOUS), MOVED, Continue()),
    "a host that owns the step": (HostState(44, SAVED, follows_host=True), NEW, Resume(SAVED, 44)),
    "a state of this run": (HostState(40, SAVED, host_step=40), NEW, Resume(SAVED)),
    "a borrowed state": (HostState(41, SAVED, host_step=41), NEW, Join(41)),
    "a state in epochs": (HostState(40, {"unit": "epoch", "mark": None}), NEW, Join(40)),
    "a checkpoint from before paceline": (HostState(40), NEW, Join(40)),
    "a second fit": (HostState(50), DRIVEN, Continue()),
    "a second fit after skipped updates": (HostState(53), DRIVEN, Continue()),
    "the host went back without a state": (HostState(30), DRIVEN, Continue(30)),
    "the program has placed the plan": (HostState(40), MOVED, Continue()),
    "but the host owns the step": (HostState(40, follows_host=True), MOVED, Continue(40)),
    "a host that does not count": (HostState(None, SAVED), DRIVEN, Continue()),
}


@pytest.mark.parametrize(("host", "plan", "expected"), CASES.values(), ids=CASES)
def test_what_the_host_knows_decides_how_the_plan_starts(host, plan, expected):
    assert decide(host, plan, "step") == expected
