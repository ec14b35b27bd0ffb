"""`Driver`: a scheduler's settings, which outlive its runs. Pickled callbacks name this module."""

import dataclasses
from typing import Any, NoReturn

from paceline._core import Controller, ControllerHandle, Rollback
from paceline._driver import migrations, stored
from paceline._driver.diagnostics import check_plan, warn_of_join
from paceline._driver.hook import Origin
from paceline._driver.hooks.manual_changes import ManualChange
from paceline._driver.host import Host
from paceline._driver.options import Options, unpickled_options
from paceline._driver.plans import (
    LOSS,
    Plan,
    RunInfo,
    RunView,
    depends_on_run,
    is_same_plan,
    text_as_given,
    to_controller,
    to_rules,
)
from paceline._driver.resume import (
    Case,
    Continue,
    Fresh,
    HostState,
    Join,
    PlanState,
    Resume,
    decide,
)
from paceline._driver.session import Session
from paceline._driver.stored import State
from paceline._driver.tuned import is_trial, tuned_of
from paceline._support.reporting import logger


class Driver:
    """Holds the plan and the options, and makes a `Session` for each run."""

    def __init__(
        self, plan: Plan | None, host_kind: type[Host] = Host, options: Options | None = None
    ) -> None:
        self.options = options or Options()
        self._plan = plan
        self._host_kind = host_kind
        # A late plan depends on the run, so it is built when training starts.
        self._is_late = depends_on_run(plan, self.options.rules)
        self._controller: Controller | None = None
        self._session: Session | None = None
        self.names_used: frozenset[str] = frozenset()  # Those of the run's that the plan uses.
        tuned = tuned_of(plan)
        if tuned is not None and tuned.is_trial:
            tuned.has_scheduler = True
        if not self._is_late:
            self._controller = to_controller(plan, None, self.options.rules)
            check_plan(self._controller, host_kind, self.options.unit)

    @property
    def controller(self) -> Controller:
        if self._controller is None:
            raise RuntimeError(
                "this plan depends on the run, so it is built when training starts, and only in "
                "the process that trains"
            )
        return self._controller

    @property
    def plan(self) -> Plan | None:
        """As the user gave it."""
        return self._plan

    @property
    def session(self) -> Session:
        """The latest one."""
        if self._session is None:
            raise RuntimeError("training has not started yet")
        return self._session

    @property
    def has_plan(self) -> bool:
        """False if the user gave only rules."""
        return not self._is_late or self._plan is not None

    @property
    def watches_loss(self) -> bool:
        """False for a plan that is not built yet."""
        return self._controller is not None and LOSS in self._controller.metrics

    def plan_as_given(self, run: RunInfo) -> str:
        return text_as_given(self._plan, run, self.options.rules) or repr(self.controller)

    def start(self, host: Host, run: RunInfo, known: HostState) -> Session:
        """Training is about to begin. Put the plan at the trainer's step, and start a session."""
        run = run.under(self._plan)
        earlier = None if self._controller is None else self._plan_state()
        manual_changes = self._manual_changes()
        self._controller, self.names_used = self._plan_for(run)
        check_plan(self.controller, self._host_kind, self.options.unit)
        # A longer run has a new controller, which must go on from where the earlier one was.
        plan = earlier if earlier is not None and earlier.is_driven else self._plan_state()
        case = decide(known, plan, self.options.unit)
        if is_trial(self.controller) and isinstance(case, Resume | Join):
            _refuse_to_resume_trial()
        if isinstance(case, Resume):
            _check_is_not_of_trial(case.state, self.controller)

        handle = ControllerHandle(self.controller)
        for metric, mode in known.modes.items():
            handle.assume_mode(metric, mode)
        if not known.updates_done or self.controller.updates == 0:
            handle.mark_origin()
        state = case.state if isinstance(case, Resume | Continue) else None
        options = self._options_for(host, run)
        session = Session(self.controller, host, run, options, Origin.RUN, state)
        if isinstance(case, Resume):
            session.resumed_from = case.state
        was_replaced = self._move_plan(case, session, has_manual_changes=bool(manual_changes))
        return self._enter(session, manual_changes, was_replaced=was_replaced)

    def load_state_dict(self, state: State, run: RunInfo | None = None) -> Session:
        """Start a session from this state, or raise ValueError and change nothing.

        `run` is given if the state has told the host more about the run.
        """
        state = migrations.upgraded(state)
        current = self.session
        if current.is_trial and not _is_at_step(state, self.controller.step):
            _refuse_to_resume_trial()
        _check_is_not_of_trial(state, self.controller)
        manual_changes = [] if current.has_updated else self._manual_changes()
        controller = self.controller
        names_used = self.names_used
        if run is not None:
            controller, names_used = self._plan_for(run)
        session = Session(
            controller, current.host, run or current.run, current.options, Origin.LOAD, state
        )
        session.load_controller(state)
        self._controller = controller
        self.names_used = names_used
        return self._enter(session, manual_changes, was_replaced=True)

    def state_dict(self) -> dict[str, Any]:
        """The latest session's, or before there is one, just the controller's."""
        if self._session is not None and self._session.controller is self.controller:
            return self._session.state_dict()
        return stored.new_state(self.controller, self.options.unit, {})

    def __getstate__(self) -> dict[str, Any]:
        return {
            "plan": self._plan,
            "is_late": self._is_late,
            "controller": self._controller,
            "host": self._host_kind,
            **self.options.to_pickle(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.upgraded_driver_pickle(state)
        self._plan = state.pop("plan")
        self._host_kind = state.pop("host")
        self._is_late = state.pop("is_late")
        self._controller = state.pop("controller")
        self._session = None
        self.names_used = frozenset()
        self.options = Options(**unpickled_options(state))

    def _plan_for(self, run: RunInfo) -> tuple[Controller, frozenset[str]]:
        """The controller for this run, and the names that it uses. An unchanged plan is kept."""
        if not self._is_late:
            return self.controller, frozenset()
        view = RunView(run)
        controller = to_controller(self._plan, view, self.options.rules)
        if self._controller is not None and is_same_plan(controller, self._controller):
            controller = self._controller
        return controller, frozenset(view.names_used)

    def _options_for(self, host: Host, run: RunInfo) -> Options:
        """A trial of `tune` keeps only the guard's drop of an update whose gradient is not finite.

        So a bad batch harms a trial no more than it will harm the whole run.
        """
        if not is_trial(self.controller):
            return self.options
        skip_non_finite = self.options.skip_non_finite
        if skip_non_finite is None and host.why_it_cannot_drop() is None:
            rules = to_rules(self.options.rules, RunView(run))
            skip_non_finite = any(isinstance(rule.action, Rollback) for rule in rules)
        return dataclasses.replace(
            self.options, control_file=None, deadline=None, skip_non_finite=skip_non_finite
        )

    def _plan_state(self) -> PlanState:
        controller = self.controller
        is_driven = ControllerHandle(controller).is_driven
        state = self.state_dict() if is_driven else None
        return PlanState(controller.step, controller.updates, is_driven, state)

    def _manual_changes(self) -> list[ManualChange]:
        """What the program has applied to the controller by hand since its last update."""
        if self._controller is None:
            return []
        return ControllerHandle(self._controller).manual_changes

    def _move_plan(self, case: Case, session: Session, *, has_manual_changes: bool) -> bool:
        """Returns whether the controller's state was replaced, which undoes manual changes."""
        controller = self.controller
        handle = ControllerHandle(controller)
        match case:
            case Fresh():
                was_driven = handle.is_driven
                if was_driven:
                    message = "An earlier run drove this plan to step %d. It starts again"
                    logger.warning(message, controller.step)
                    handle.return_to_origin()
                return was_driven
            case Join():
                warn_of_join(controller, session.host, case.seek_to)
                if has_manual_changes:  # They were made at step 0, and belong at the new step.
                    controller.reset()
                handle.seek(case.seek_to)
                return has_manual_changes
            case Resume() | Continue():
                if case.state is not None:
                    session.load_controller(case.state)
                if case.seek_to is not None:
                    handle.seek(case.seek_to)
                return case.state is not None

    def _enter(
        self, session: Session, manual_changes: list[ManualChange], *, was_replaced: bool
    ) -> Session:
        if self._session is not None:
            self._session.close()
        self._session = session
        session.start(manual_changes, were_undone=was_replaced)
        return session


def _is_at_step(state: State, step: int) -> bool:
    return bool(stored.field(state, "controller", dict).get("step") == step)


def _check_is_not_of_trial(state: State, controller: Controller) -> None:
    """A loop that saves without asking `safe_to_save` leaves its last trial's checkpoint."""
    is_tuned_run = controller.total is not None and not is_trial(controller)
    if is_tuned_run and "Rule(Trial(" in str(stored.field(state, "controller", dict).get("rules")):
        raise ValueError(
            "this checkpoint is of one of tune's trials, and not of the whole run. Delete it, and "
            "save only if scheduler.safe_to_save()"
        )


def _refuse_to_resume_trial() -> NoReturn:
    raise ValueError(
        "tune: a trial starts at step 0, and this one is resuming from a checkpoint. Have `train` "
        "load and save checkpoints only in the whole run"
    )
