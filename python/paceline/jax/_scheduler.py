"""A scheduler for a JAX loop."""

from typing import NoReturn

import jax

from paceline._driver.adapter import LoopAdapter
from paceline._driver.diagnostics import warn_if_lr_is_unused, warn_if_patience_is_short
from paceline._driver.driver import Driver
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.plans import Plan, Rules, RunInfo
from paceline._driver.resume import HostState
from paceline.deadline import Deadline
from paceline.jax._host import JaxHost, allowing_reads


class Scheduler(LoopAdapter):
    """A plan with rules for a JAX loop. Train at `rate`, and call `step(loss)` after each update.

    The loss stays on its device, and nothing waits for it.

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
        lr: What the plan's name `lr` stands for.
        rules, sync_every, control_file, total, epoch, rewarm, deadline, on_event: As for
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
        on_event: OnEvent = None,
    ) -> None:
        options = Options(
            rules=rules,
            sync_every=sync_every,
            control_file=control_file,
            rewarm=rewarm,
            deadline=deadline,
            on_event=on_event,
        )
        self._driver = Driver(plan, JaxHost, options)
        self._host = JaxHost(hosts_must_agree=control_file is not None or deadline is not None)
        run = RunInfo.from_arguments(total=total, epoch=epoch, lr=lr)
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
        if not session.has_updated:
            session.begin()
        with allowing_reads():
            session.step(loss, by)

    def observe(self, metric: str, value: jax.typing.ArrayLike | None) -> None:
        """Feed the rules on a metric now. Every host must call this.

        Args:
            metric: The name that a rule has as its `metric`.
            value: This host's value, or None if it has none. The hosts' values are averaged.
        """
        self._host.note_value(value)
        self._session.observe(metric, value)

    def take_rollback(self) -> int | None:
        """None, or once after each `Rollback`, the update from before which to restore weights."""
        return self._driver.controller.take_rollback()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a Scheduler holds device arrays: store its state_dict() instead")
