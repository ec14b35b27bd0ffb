"""A scheduler for a JAX loop."""

from typing import NoReturn, TypeVar

import jax

from paceline._driver.adapter import LoopAdapter
from paceline._driver.diagnostics import warn_if_lr_is_unused, warn_if_patience_is_short
from paceline._driver.driver import Driver
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.plans import Plan, Rules, RunInfo
from paceline._driver.resume import HostState
from paceline._driver.tuned import total_of_loop
from paceline.deadline import Deadline
from paceline.jax._host import JaxHost, allowing_reads
from paceline.snapshots import Snapshots

Tree = TypeVar("Tree")


class Scheduler(LoopAdapter):
    """A plan with rules for a JAX loop. Train at `rate`, and call `step(loss)` after each update.

    The loss stays on its device, and nothing waits for it.

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
        lr: What the plan's name `lr` stands for.
        sync_every: As for `paceline.torch.Scheduler`, with its default for a GPU on any device.
        rules, control_file, total, epoch, rewarm, deadline, snapshots, on_event: As for
            `paceline.torch.Scheduler`.

    >>> scheduler = Scheduler("linear(lr, 0, total)", lr=0.5, total=4)
    >>> scheduler.step(jax.numpy.ones(()))
    >>> scheduler.rate
    0.375
    """

    def __init__(
        self,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        sync_every: int | None = None,
        control_file: ControlPath = None,
        total: int | None = None,
        epoch: int | None = None,
        lr: float | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        snapshots: Snapshots | None = None,
        on_event: OnEvent = None,
    ) -> None:
        options = Options(
            rules=rules,
            sync_every=sync_every,
            control_file=control_file,
            rewarm=rewarm,
            deadline=deadline,
            snapshots=snapshots,
            on_event=on_event,
        )
        self._driver = Driver(plan, JaxHost, options)
        self._host = JaxHost(hosts_must_agree=control_file is not None or deadline is not None)
        run = RunInfo.from_arguments(total=total_of_loop(plan, total), epoch=epoch, lr=lr)
        self._has_latest_state = False  # Whether `guard` has been called since the last step.
        self._driver.start(self._host, run, HostState(0))
        warn_if_lr_is_unused(self.controller, lr, self._driver.names_used)
        warn_if_patience_is_short(self.controller)

    @property
    def rate(self) -> float:
        """The rate for the next update."""
        return self._driver.controller.rate

    def step(self, loss: jax.typing.ArrayLike | None = None, *, by: int = 1) -> None:
        """Say that one update is done.

        Args:
            loss: The update's loss, if a rule watches it.
            by: How far the plan's step moves. It may count the update's tokens or samples.
        """
        session = self._driver.session
        if session.watches_loss:
            self._host.note_value(loss)
        if not session.has_updated and not self._has_latest_state:
            session.begin()
        self._has_latest_state = False
        with allowing_reads():
            session.step(loss, by)

    def guard(self, state: Tree) -> Tree:
        """Give back this state, or after a rollback or in a trial, an earlier one.

        Call it once before the first update and after each `step`, on every host, and go on with
        what it gives. Snapshots are copies on the host, so the step may donate the state.

        Args:
            state: Any pytree of all that training learns, such as the weights and the optimizer's
                state. Its arrays may be sharded.

        >>> scheduler = Scheduler(0.1, rules="Rule(NonFinite(), Rollback())", sync_every=1)
        >>> state = scheduler.guard({"weight": jax.numpy.ones(2)})
        >>> state = {"weight": state["weight"] * jax.numpy.nan}
        >>> scheduler.step(state["weight"].sum())
        >>> scheduler.guard(state)["weight"].tolist()
        [1.0, 1.0]
        """
        session = self._session
        is_first = self._host.restorer != "host"
        self._host.take_state(state)
        self._has_latest_state = True
        self._host.is_mid_update = False
        try:
            if is_first or not session.has_updated:
                session.begin()
            else:
                session.run_hooks()
        finally:
            self._host.is_mid_update = True  # Only here can the program be given another state.
        guarded: Tree = self._host.state.tree
        return guarded

    def safe_to_save(self) -> bool:
        """Whether the state that `guard` last gave is sound. Call it after that, on every host.

        It is false while a rule on blow-ups suspects trouble, and all hosts get the same answer.
        """
        self._check_has_latest_state("safe_to_save")
        return super().safe_to_save()

    @property
    def skipped(self) -> int:
        """How many updates `optax.apply_if_finite` has dropped, by the state that `guard` gave.

        It waits for the device.
        """
        self._check_has_latest_state("skipped")
        return self._host.state.updates_dropped_by_optax()

    def observe(self, metric: str, value: jax.typing.ArrayLike | None) -> None:
        """Feed the rules on a metric now. Every host must call this.

        Args:
            metric: The name that a rule has as its `metric`.
            value: This host's value, or None if it has none. The hosts' values are averaged.
        """
        self._host.note_value(value)
        self._session.observe(metric, value)

    def take_rollback(self) -> int | None:
        """None, or once after each `Rollback`, the update from before which to restore weights.

        It is for a loop that keeps its own copies, and does not call `guard`.
        """
        return self._driver.controller.take_rollback()

    def _check_has_latest_state(self, name: str) -> None:
        """An earlier state may have been donated."""
        if self._host.restorer == "host" and not self._has_latest_state:
            raise RuntimeError(f"{name}: call state = scheduler.guard(state) before it")

    def __getstate__(self) -> NoReturn:
        raise TypeError("a Scheduler holds device arrays: store its state_dict() instead")
