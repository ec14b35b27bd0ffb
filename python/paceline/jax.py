"""The JAX adapter."""

from collections.abc import Callable
from typing import Any

from paceline._driver import (
    ControlPath,
    Driver,
    Host,
    LoopAdapter,
    Plan,
    Run,
    ScheduleLike,
    doubt_unused_rate,
    to_schedule,
)
from paceline._driver.host import Ranks
from paceline._driver.tables import table_of, table_run
from paceline._support.arguments import check_one_element, one_number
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
        plan: Plan,
        *,
        sync_every: int | None = None,
        control_file: ControlPath = None,
        total: int | None = None,
        epoch: int | None = None,
        lr: float | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        options: dict[str, Any] = {"sync_every": sync_every, "rewarm": rewarm, "deadline": deadline}
        self._driver = Driver(plan, _JaxHost, control_file=control_file, **options)
        self._host = _JaxHost(must_agree=control_file is not None or deadline is not None)
        run = Run.from_arguments(total=total, epoch=epoch, lr=lr)
        self._driver.start(self._host, run, 0)
        doubt_unused_rate(run, lr)

    @property
    def rate(self) -> float:
        """The rate for the next update."""
        return self._driver.controller.rate

    def step(self, loss: jax.typing.ArrayLike | None = None, *, by: int = 1) -> None:
        """Say that one update is done, with this loss. The plan's step moves by `by`."""
        checked = _single("loss", loss)
        if self._driver.watches_loss:
            self._host.note(checked)
        self._driver.step(checked, by)

    def observe(self, metric: str, value: jax.typing.ArrayLike | None) -> None:
        """Feed the rules on `metric` now. Every host must call this: their values are averaged."""
        self._host.note(checked := _single(metric, value))
        self._driver.observe(metric, checked)

    def take_rollback(self) -> int | None:
        """None, or once after each `Rollback`, the update from before which to restore weights."""
        return self._driver.controller.take_rollback()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a Scheduler holds device arrays: store its state_dict() instead")


class _JaxHost(Host):
    rolls_back = "on request"

    def __init__(self, *, must_agree: bool) -> None:
        self._hosts, self._must_agree = several_hosts(), must_agree

    def note(self, value: Any) -> None:
        """An array that spans the hosts is the same on all, and needs no exchange."""
        self._must_agree |= getattr(value, "is_fully_addressable", True)

    def is_on_device(self, loss: object) -> bool:
        return True  # Even on a CPU, JAX runs ahead of the host.

    def ranks(self) -> Ranks | None:
        return self._hosts if self._must_agree else None

    def carrier(self, period: int) -> "_Slots":
        return _Slots(period, self.ranks())


class _Slots:
    """Arrays are immutable, so the losses themselves are kept."""

    def __init__(self, period: int, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._losses: list[Any] = [0.0] * period

    def put(self, slot: int, loss: jax.Array) -> None:
        loss.copy_to_host_async()
        self._losses[slot] = loss

    def send(self, addend: list[float] | None) -> Callable[[], list[float]]:
        losses, self._losses = self._losses, [0.0] * len(self._losses)
        if addend is None or self._ranks is None:
            return lambda: list(map(float, losses))
        own = [float(loss) + plain for loss, plain in zip(losses, addend, strict=False)]
        return self._ranks.add_up(own + addend[len(own) :]).copy

    def peek(self) -> list[float]:
        return list(map(float, self._losses))


def _single(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is being traced. Call the scheduler outside jit, with its result")
    check_one_element(name, getattr(value, "shape", ()))
    if not isinstance(value, jax.Array):
        return one_number(name, value)
    return value.reshape(()) if value.ndim else value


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
