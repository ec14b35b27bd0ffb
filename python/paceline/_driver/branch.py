"""The plan and the options of a branch, and which branches are refused."""

from collections.abc import Sequence

from paceline._core import Anneal, Controller, ControllerHandle, Cut, Rewarm, Stop
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline.snapshots import Snapshots

BranchAction = Anneal | Stop | Cut | Rewarm


def check_branch(plan: Controller, host: Host, actions: Sequence[object]) -> None:
    for action in actions:
        if not isinstance(action, BranchAction):
            kind = type(action).__name__
            raise TypeError(
                f"branch: each action must be an Anneal, Stop, Cut or Rewarm, got {kind}"
            )
    if not any(isinstance(action, Anneal | Stop) for action in actions):
        raise ValueError(
            "branch: nothing would end it. Add an Anneal(steps) or a Stop(after=steps)"
        )
    if plan.stopped:
        raise ValueError("branch: the run has stopped")
    if plan.annealing and any(isinstance(action, Anneal) for action in actions):
        raise ValueError("branch: the run is already in an Anneal, so another cannot begin")
    if ControllerHandle(plan).is_searching:
        raise ValueError("branch: auto is still searching, so the run has no rate to go on from")
    host.check_branch()


def branch_controller(plan: Controller, actions: Sequence[BranchAction]) -> Controller:
    """It has the run's schedule, step, cuts and orders, and none of its rules."""
    branch = Controller(plan.schedule)
    blank_state = branch.state_dict()
    state = plan.state_dict()
    for key in "schedule", "rules", "search":
        state[key] = blank_state[key]
    branch.load_state_dict(state)
    if plan.rate < branch.rate:  # A deadline is cooling the run down, which no state records.
        ControllerHandle(branch).cool_down(plan.rate / branch.rate)
    for action in actions:
        branch.apply(action)
    return branch


def branch_options(options: Options, bytes_left: float, *, drops_updates: bool) -> Options:
    """A branch of the branch restores `also` too, and may take the `bytes_left` of the budget."""
    also = options.snapshot_settings.also
    return Options(
        sync_every=options.sync_every,
        control_file=options.control_file,
        deadline=options.deadline,
        snapshots=Snapshots(max_bytes=max(int(bytes_left), 1), also=also),
        skip_non_finite=drops_updates,
    )
