"""The JAX adapter."""

from collections.abc import Callable
from typing import Any

from paceline._driver import (
    ControlPath,
    Driver,
    Host,
    HostState,
    LoopAdapter,
    OnEvent,
    Plan,
    Rules,
    RunInfo,
    ScheduleLike,
    to_schedule,
)
from paceline._driver.diagnostics import warn_if_lr_is_unused, warn_if_patience_is_short
from paceline._driver.host import LossBuffer
from paceline._driver.ranks import Ranks
from paceline._driver.tables import table_of, table_run
from paceline._support.arguments import check_one_element, to_optional_float
from paceline._support.extras import needs_extra
from paceline.deadline import Deadline

with needs_extra("jax"):
    import jax
    import jax.numpy as jnp

    from paceline._driver.jax_hosts import several_hosts

__all__ = ["Scheduler", "schedule"]


class Scheduler(LoopAdapter):
    """A plan with rules for a JAX loop. Train at `rate`, and call `step(loss)` after each update.

    The loss stays on its device, and nothing waits for it. The arguments are those of
    `paceline.torch.Scheduler`; `lr` is for a plan that uses that name.

    >>> scheduler = Scheduler("linear(lr, 0, total)", lr=0.5, total=4)
    >>> scheduler.step(jnp.ones(()))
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
        self._driver = Driver(
            plan,
            _JaxHost,
            rules=rules,
            sync_every=sync_every,
            control_file=control_file,
            rewarm=rewarm,
            deadline=deadline,
            on_event=on_event,
        )
        self._host = _JaxHost(must_agree=control_file is not None or deadline is not None)
        run = RunInfo.from_arguments(total=total, epoch=epoch, lr=lr)
        self._driver.start(self._host, run, HostState(0))
        warn_if_lr_is_unused(run, lr, self.controller)
        warn_if_patience_is_short(self.controller)

    @property
    def rate(self) -> float:
        """The rate for the next update."""
        return self._driver.controller.rate

    def step(self, loss: jax.typing.ArrayLike | None = None, *, by: int = 1) -> None:
        """Say that one update is done, with this loss. The plan's step moves by `by`."""
        if self._driver.watches_loss:
            self._host.note(loss)
        if not self._driver.has_updated:
            self._driver.begin()
        with _reading():
            self._driver.step(loss, by)

    def observe(self, metric: str, value: jax.typing.ArrayLike | None) -> None:
        """Feed the rules on `metric` now. Every host must call this: their values are averaged."""
        self._host.note(value)
        self._observe(metric, value)

    def take_rollback(self) -> int | None:
        """None, or once after each `Rollback`, the update from before which to restore weights."""
        return self._driver.controller.take_rollback()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a Scheduler holds device arrays: store its state_dict() instead")


class _JaxHost(Host):
    restorer = "program"
    defers_losses = True
    steps_at_each_update = False

    def __init__(self, *, must_agree: bool) -> None:
        self._hosts, self._must_agree = several_hosts(), must_agree

    def note(self, value: Any) -> None:
        """An array that spans the hosts is the same on all, and needs no exchange."""
        self._must_agree |= getattr(value, "is_fully_addressable", True)

    def ranks(self) -> Ranks | None:
        return self._hosts if self._must_agree else None

    def to_scalar(self, name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is being traced. Call the scheduler outside jit, with its result"
            )
        check_one_element(name, getattr(value, "shape", ()))
        if not isinstance(value, jax.Array):
            return to_optional_float(name, value)
        return value.reshape(()) if value.ndim else value

    def read(self, scalar: Any) -> float:
        with _reading():
            return float(scalar)

    def is_on_device(self, value: object) -> bool:
        return True  # Even on a CPU, JAX runs ahead of the host.

    def loss_buffer(self, size: int, ranks: Ranks | None, like: object = None) -> LossBuffer:
        return _ArrayBuffer(size, ranks)


class _ArrayBuffer(LossBuffer):
    def _put(self, slot: int, value: jax.Array) -> None:
        copy = jnp.copy(value)  # The next update may be given the loss's own memory.
        copy.copy_to_host_async()
        super()._put(slot, copy)

    def _read(self, values: list[Any]) -> list[float]:
        with _reading():
            return super()._read(values)


def _reading() -> Any:
    """The scheduler's copies to the host are meant, though a program may forbid all others."""
    return jax.transfer_guard_device_to_host("allow")


def schedule(schedule: ScheduleLike, steps: int) -> Callable[[jax.typing.ArrayLike], jax.Array]:
    """An optax schedule that works under `jit`: a table of steps 0..steps; the last value holds.

    In its text, `total` is `steps`.

    >>> float(schedule("linear(1, 0, total)", 4)(jnp.array(1)))
    0.75
    """
    values = table_of(
        to_schedule(schedule, table_run(steps)), steps, "a Scheduler with optax.inject_hyperparams"
    )
    with jax.ensure_compile_time_eval():
        table = jnp.asarray(values)

    def rate_at(count: jax.typing.ArrayLike) -> jax.Array:
        return table[jnp.clip(count, 0, len(values) - 1).astype(jnp.int32)]

    return rate_at
