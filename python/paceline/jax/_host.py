"""What a session may ask of JAX."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp

from paceline._driver.host import Host, Restorer
from paceline._driver.losses import LossBuffer
from paceline._support.arguments import check_one_element, to_optional_float
from paceline._support.ranks import Ranks
from paceline.jax._ranks import several_hosts
from paceline.jax._state import TreeState


def allowing_reads() -> AbstractContextManager[None]:
    """The scheduler's copies to the host are meant, though a program may forbid all others."""
    guard: AbstractContextManager[None] = jax.transfer_guard_device_to_host("allow")
    return guard


class JaxHost(Host):
    restorer: Restorer = "program"  # Until it is given the state.
    program_may_drop = True
    defers_losses = True
    steps_at_each_update = False

    def __init__(self, *, hosts_must_agree: bool) -> None:
        """They must if anything but an array that spans them can decide, such as a clock."""
        self._hosts = several_hosts()
        self._hosts_must_agree = hosts_must_agree
        self.state = TreeState()

    def take_state(self, tree: object) -> None:
        self.state.tree = tree
        self.restorer = "host"
        self._hosts_must_agree = True  # Each has its own memory, and its own shards to check.

    def training_state(self, also: Sequence[object]) -> TreeState:
        if also:
            raise ValueError("Snapshots: in JAX, put what `also` would name in the guarded state")
        return self.state

    def updates_dropped_by_program(self) -> int:
        return self.state.drops_when_last_read

    def note_value(self, value: object) -> None:
        """An array that spans the hosts is the same on all. Any other value must be averaged."""
        if getattr(value, "is_fully_addressable", True):
            self._hosts_must_agree = True

    def ranks(self) -> Ranks | None:
        return self._hosts if self._hosts_must_agree else None

    def to_scalar(self, name: str, value: object) -> SupportsFloat | None:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is being traced. Call the scheduler outside jit, with its result"
            )
        check_one_element(name, getattr(value, "shape", ()))
        if not isinstance(value, jax.Array):
            return to_optional_float(name, value)
        return value.reshape(()) if value.ndim else value

    def read(self, scalar: SupportsFloat) -> float:
        with allowing_reads():
            return float(scalar)

    def is_on_device(self, value: object) -> bool:
        return True  # Even on a CPU, JAX runs ahead of the host.

    def loss_buffer(self, size: int, ranks: Ranks | None, like: object = None) -> LossBuffer:
        return _ArrayBuffer(size, ranks)


class _ArrayBuffer(LossBuffer):
    def _put(self, slot: int, value: Any) -> None:
        copy = jnp.copy(value)  # The next update may be given the loss's own memory.
        copy.copy_to_host_async()
        super()._put(slot, copy)

    def _read(self, values: list[SupportsFloat]) -> list[float]:
        with allowing_reads():
            return super()._read(values)
