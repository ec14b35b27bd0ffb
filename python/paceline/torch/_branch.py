"""A branch: training on under another plan, and then coming back as if that had not happened.

The scheduler is given another driver for the while. The run's own is not touched, so its rules,
its late losses and its snapshots need no restoring.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from paceline._core import Anneal, Controller, ControllerHandle, Cut, Rewarm, Stop
from paceline._driver import Driver, HostState
from paceline._driver.hooks.deadline import DeadlineHook
from paceline._support.muting import muted_events
from paceline._support.random_state import RandomState
from paceline.control_file import ControlFile, Overrides
from paceline.snapshots import Snapshots
from paceline.torch._copies import Copier, put_back
from paceline.torch._host import LoopHost
from paceline.torch._weights import TorchWeights

if TYPE_CHECKING:
    from paceline.torch._scheduler import Scheduler

BranchAction = Anneal | Stop | Cut | Rewarm

# An evaluation changes these. The second is DDP's, and says whether buffers are next broadcast.
_MODULE_FLAGS = "training", "require_forward_param_sync"


@contextlib.contextmanager
def branch(scheduler: "Scheduler", actions: Sequence[BranchAction]) -> Iterator[Controller]:
    main, host = scheduler._driver, scheduler._host
    _check(main.controller, host, actions)
    scheduler._first.begin()  # A run that has made no update takes its first snapshot now.
    scheduler._first.remove_hooks()
    saved = _TrainingState(host, (main.options.snapshots or Snapshots()).also)
    step, was_in_branch = scheduler._step, scheduler._is_in_branch
    try:
        with muted_events():
            driver = _driver_of_branch(main, actions)
            driver.start(host, scheduler._groups.rates.run, HostState(None))
            scheduler._drive_with(driver)
            scheduler._step, scheduler._is_in_branch = None, True
            driver.begin()
            yield driver.controller
    finally:
        saved.restore()
        scheduler._drive_with(main)
        scheduler._step, scheduler._is_in_branch = step, was_in_branch
        if scheduler._skips is not None:  # An error may have come between an update and its step.
            scheduler._skips.take()
        if main.options.deadline is not None:  # The branch's time is no pause between two updates.
            main.hook(DeadlineHook).start()
        main.stepper.wake_at(0, 0, 0)


def _check(plan: Controller, host: LoopHost, actions: Sequence[object]) -> None:
    for each in actions:
        if not isinstance(each, BranchAction):
            kind = type(each).__name__
            raise TypeError(
                f"branch: each action must be an Anneal, Stop, Cut or Rewarm, got {kind}"
            )
    if not any(isinstance(each, Anneal | Stop) for each in actions):
        raise ValueError(
            "branch: nothing would end it. Add an Anneal(steps) or a Stop(after=steps)"
        )
    if plan.stopped:
        raise ValueError("branch: the run has stopped")
    if plan.annealing and any(isinstance(each, Anneal) for each in actions):
        raise ValueError("branch: the run is already in an Anneal, so another cannot begin")
    if ControllerHandle(plan).is_searching:
        raise ValueError("branch: auto is still searching, so the run has no rate to go on from")
    if not host.models:
        raise ValueError(
            "branch needs model=, or it would miss buffers such as batch norm's: "
            "Scheduler(optimizer, plan, model=model)"
        )
    if host.why_it_cannot_restore():
        raise ValueError(
            "branch: this optimizer keeps weights or moments where they cannot be put back, as "
            "DeepSpeed's does. Resume from a checkpoint instead, and apply the action there"
        )


def _driver_of_branch(main: Driver, actions: Sequence[BranchAction]) -> Driver:
    """Its plan has the run's schedule, step, cuts and orders, and none of its rules."""
    plan = Controller(main.controller.schedule)
    fresh = plan.state_dict()
    own = {key: fresh[key] for key in ("schedule", "rules", "search")}
    plan.load_state_dict(main.controller.state_dict() | own)
    if main.controller.rate < plan.rate:  # A deadline's cooldown is in no state.
        ControllerHandle(plan).cool_down(main.controller.rate / plan.rate)
    for action in actions:
        plan.apply(action)
    options = main.options
    file = (
        _StopOnly(options.control_file) if isinstance(options.control_file, ControlFile) else None
    )
    return Driver(
        plan, LoopHost, sync_every=options.sync_every, deadline=options.deadline, control_file=file
    )


class _StopOnly(ControlFile):
    """Passes on the `stop` of the run's file. Its other new orders wait for the run."""

    def __init__(self, file: ControlFile) -> None:
        super().__init__(file.path)
        self._file = file

    def _start_run(self) -> None:
        """The run goes on, and its file knows which orders are an earlier run's."""

    def _overrides_for(self, handle: ControllerHandle) -> Overrides | None:
        wanted = self._file._overrides_for(handle)
        return wanted and Overrides(*handle.overrides)._replace(stop=wanted.stop)


class _TrainingState:
    """A snapshot, with what a rollback leaves as it is: gradients, modes and the random state."""

    def __init__(self, host: LoopHost, also: Sequence[Any]) -> None:
        self._weights = TorchWeights(host.optimizers, host.models, also, host.scaler)
        self._snapshot, self._random = self._weights.snapshot(), RandomState()
        models = [*host.models, *(each for each in also if isinstance(each, torch.nn.Module))]
        self._flags = [
            (
                vars(module),
                {name: vars(module)[name] for name in _MODULE_FLAGS & vars(module).keys()},
            )
            for model in models
            for module in model.modules()
        ]
        self._modes = [(each, each.param_groups[0].get("train_mode")) for each in host.optimizers]
        trained = [w for each in host.optimizers for g in each.param_groups for w in g["params"]]
        weights = {id(w): w for w in (*trained, *(w for m in models for w in m.parameters()))}
        copier = Copier()
        self._gradients = [(each, copier.copy(each.grad)) for each in weights.values()]

    def restore(self) -> None:
        for optimizer, was_training in self._modes:  # Schedule-Free's mode decides its weights.
            if was_training is not None:
                optimizer.train() if was_training else optimizer.eval()
        self._weights.restore(self._snapshot)
        with torch.inference_mode(False), torch.no_grad():
            for weight, gradient in self._gradients:
                weight.grad = put_back(gradient, weight.grad)
        for attributes, flags in self._flags:
            attributes.update(flags)
        self._random.restore()
