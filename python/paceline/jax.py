"""The JAX adapter."""

from collections.abc import Callable

from paceline._driver import ScheduleLike, to_schedule
from paceline._extras import needs_extra
from paceline._table import table_of

with needs_extra("jax"):
    import jax
    import jax.numpy as jnp

__all__ = ["schedule"]


def schedule(schedule: ScheduleLike, steps: int) -> Callable[[jax.typing.ArrayLike], jax.Array]:
    """An optax schedule that works under `jit`: a table of steps 0..steps; the last value holds."""
    values = table_of(to_schedule(schedule), steps, "a Controller with optax.inject_hyperparams")
    with jax.ensure_compile_time_eval():
        table = jnp.asarray(values)

    def rate_at(count: jax.typing.ArrayLike) -> jax.Array:
        return table[jnp.clip(count, 0, len(values) - 1).astype(jnp.int32)]

    return rate_at
