"""Starting or resuming a plan, and running its hooks.

An update does not pass through here: `step` is the compiled one, and it calls `run_hooks`.
"""

import math
import time
from typing import Any, TypeVar

from paceline._core import Controller, ControllerHandle, Rewarm, Stepper
from paceline._driver import migrations, state as stored
from paceline._driver.diagnostics import check_plan, logger, warn_of_join
from paceline._driver.hook import Context, Hook
from paceline._driver.hooks import HOOKS
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import LOSS, Plan, RunInfo, depends_on_run, text_of, to_controller
from paceline._driver.resume import Continue, Fresh, HostState, Join, PlanState, Resume, decide
from paceline._driver.state import State
from paceline._support.weak import weakly

_H = TypeVar("_H", bound=Hook)


class Driver:
    """An adapter tells it what the trainer knows, and then calls `step` after each update."""

    # Whether the run had stopped, and had reached `total`, when the hooks last ran. It finishes at
    # each, since a loop that does not look at `stopped` trains on.
    _ends: tuple[bool, bool]

    def __init__(self, plan: Plan | None, host_kind: type[Host] = Host, **options: Any) -> None:
        self.options, self._host_kind = Options(**options), host_kind
        self._plan, self._is_late = plan, depends_on_run(plan, self.options.rules)
        self._controller: Controller | None = None
        self._hooks: list[Hook] = []
        self.watches_loss = False
        if not self._is_late:
            self._hold(to_controller(plan, None, self.options.rules))
            check_plan(self.controller, host_kind, self.options.unit)

    @property
    def controller(self) -> Controller:
        if self._controller is None:
            raise RuntimeError("this plan depends on the run, so it is built when training starts")
        return self._controller

    @property
    def has_plan(self) -> bool:
        return not self._is_late or self._plan is not None

    @property
    def has_updated(self) -> bool:
        """Whether an update has been made or skipped since the last start or load."""
        return self._handle.ticks != self._first_tick

    @property
    def plan_as_given(self) -> str:
        return text_of(self._plan, self._context.run, self.options.rules) or repr(self.controller)

    def hook(self, kind: type[_H]) -> _H:
        return next(each for each in self._hooks if isinstance(each, kind))

    def start(self, host: Host, run: RunInfo, known: HostState) -> State | None:
        """Training is about to begin. Returns the saved state if the run resumed from it."""
        driven = self._controller is not None and self._handle.is_driven
        before, carried = (self._plan_state(), self.state_dict()) if driven else (None, None)
        changes = self._handle.manual_changes if self._controller else []
        self._fit_to(run)
        check_plan(self.controller, self._host_kind, self.options.unit)
        for metric, mode in known.modes.items():
            self._handle.assume_mode(metric, mode)
        context = self._new_context(host, run, changes, is_load=False)
        if not known.updates_done or self.controller.updates == 0:
            self._handle.mark_origin()
        case = decide(known, before or self._plan_state(), self.options.unit)
        state = case.state if isinstance(case, Resume) else None
        if isinstance(case, Continue) and (carried or self._handle.is_driven):
            state = carried or self.state_dict()
        hooks = self._new_hooks(context, state)
        if state is not None:
            self._load(context, state)
        elif isinstance(case, Fresh) and self._handle.is_driven:
            step = self.controller.step
            logger.warning("An earlier run drove this plan to step %d. It starts again", step)
            self._handle.return_to_origin()
            context.was_replaced = True
        elif isinstance(case, Join):
            warn_of_join(self.controller, host, case.seek_to)
            if changes:  # They were applied at step 0, and belong at the trainer's step.
                self.controller.reset()
                context.was_replaced = True
        if not isinstance(case, Fresh) and case.seek_to is not None:
            self._handle.seek(case.seek_to)
        self._enter(context, hooks)
        return state if isinstance(case, Resume) else None

    def load_state_dict(self, state: State, run: RunInfo | None = None) -> None:
        """All or nothing. `run` is given if the state has told the host more about it."""
        before, state = dict(vars(self)), migrations.upgraded(state)
        changes = [] if self.has_updated else self._handle.manual_changes
        try:
            if run is not None:
                self._fit_to(run)
            context = self._new_context(self._context.host, run or self._context.run, changes)
            hooks = self._new_hooks(context, state)
            self._load(context, state)
        except BaseException:
            vars(self).update(before)
            raise
        self._enter(context, hooks)

    def begin(self) -> None:
        """Nothing more will be loaded: the first update is next, from the weights as they are."""
        self._call_each("begin")

    def evaluated(self) -> None:
        self._call_each("evaluated")

    def finish(self) -> None:
        """Act on the losses that are on their way, and leave the run as it should end."""
        self._context.finished_at = self._handle.ticks
        self._call_each("finish")

    def run_hooks(self) -> None:
        due = due_time = math.inf
        for hook in self._hooks:
            hook.step()
            due, due_time = min(due, hook.due), min(due_time, hook.due_time)
        was_stopped, was_at_total = self._ends
        is_stopped, is_at_total = self.controller.stopped, self.controller.step >= self._end
        self._ends = is_stopped, is_at_total
        if not was_at_total and (is_at_total or (is_stopped and not was_stopped)):
            return self.finish()
        end = math.inf if is_at_total else self._end
        self.stepper.wake_at(due, end, due_time - time.monotonic())
        return self.stepper.write()

    def state_dict(self, host_step: int | None = None) -> dict[str, Any]:
        """Plain builtins, which strict JSON can hold. It makes no collective."""
        states = [[hook.name, hook.state()] for hook in self._hooks if hook.name]
        return {
            "version": stored.VERSION,
            "unit": self.options.unit,
            "mark": host_step,
            "lr": [None, None],
            "controller": self.controller.state_dict(),
            "pending": stored.pending_rows(self._handle.pending()),
            "observed": states,
        }

    def __getstate__(self) -> dict[str, Any]:
        plan = {"plan": self._plan, "is_late": self._is_late, "controller": self._controller}
        return {**plan, "host": self._host_kind, **self.options.to_pickle()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.upgraded_driver_pickle(state)
        self._plan, self._is_late, self._host_kind = map(state.pop, ("plan", "is_late", "host"))
        self._controller, self._hooks, self.watches_loss = None, [], False
        controller, self.options = state.pop("controller"), Options(**state)
        if controller is not None:
            self._hold(controller)

    def _hold(self, controller: Controller) -> None:
        self._controller, self._handle = controller, ControllerHandle(controller)
        self._hooks, self.watches_loss = [], LOSS in controller.metrics

    def _fit_to(self, run: RunInfo) -> None:
        """Build a plan that depends on the run. If that gives the plan it was, nothing changes."""
        if self._is_late:
            built = to_controller(self._plan, run, self.options.rules)
            if repr(built) != repr(self._controller):
                self._hold(built)

    def _plan_state(self) -> PlanState:
        return PlanState(self.controller.step, self.controller.updates, self._handle.is_driven)

    def _new_context(
        self, host: Host, run: RunInfo, changes: list[Any], *, is_load: bool = True
    ) -> Context:
        if host.sets_a_rate:
            self._handle.refuse_negative_rates()
        stepper = Stepper(self.controller, weakly(self.run_hooks), host.to_scalar)
        host.connect(stepper)
        plan = self.controller, self._handle, stepper
        return Context(*plan, host, run, self.options, is_load, changes)

    def _new_hooks(self, context: Context, state: State | None) -> list[Hook]:
        saved = {} if state is None else stored.hook_states_in(state)
        return [kind(context, saved) for kind in HOOKS if kind.applies_to(context)]

    def _load(self, context: Context, state: State) -> None:
        rose = self._handle.load(stored.field(state, "controller", dict), stored.pending_in(state))
        context.was_replaced = True
        if rose and self.options.rewarm:
            self._handle.apply(Rewarm(self.options.rewarm))

    def _enter(self, context: Context, hooks: list[Hook]) -> None:
        self._context, self._hooks, self._first_tick = context, hooks, self._handle.ticks
        self.stepper, self.step = context.stepper, context.stepper.step
        self._handle.on_manual_change(weakly(self._after_manual_change))
        self._end, self._ends = context.run.known_total, (True, True)
        self._call_each("start")
        if self.controller.stopped and self.controller.updates:
            step = self.controller.step
            logger.warning("The plan had stopped by step %d. To train on, change it", step)

    def _call_each(self, method: str) -> None:
        for hook in self._hooks:
            getattr(hook, method)()
        self.run_hooks()

    def _after_manual_change(self, is_replaced: bool) -> None:
        for hook in self._hooks if is_replaced else ():
            hook.replaced()
        self.stepper.wake_at(0, 0, 0)
        self.stepper.write()
