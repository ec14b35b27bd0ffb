"""A schedule for optax."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from paceline._driver.plans import ScheduleLike
from paceline._driver.tables import schedule_for_table, table_of


def schedule(schedule: ScheduleLike, steps: int) -> Callable[[jax.typing.ArrayLike], jax.Array]:
    """An optax schedule that works under `jit`: a table of steps 0..steps, whose last value holds.

    Args:
        schedule: A schedule, its text or a number. In the text, `total` is `steps`.
        steps: The last step that the table holds, at most 2^24.

    >>> float(schedule("linear(1, 0, total)", 4)(jnp.array(1)))
    0.75
    """
    built = schedule_for_table(schedule, steps)
    values = table_of(built, steps, "a Scheduler with optax.inject_hyperparams")
    with jax.ensure_compile_time_eval():
        table = jnp.asarray(values)

    def rate_at(count: jax.typing.ArrayLike) -> jax.Array:
        return table[jnp.clip(count, 0, len(values) - 1).astype(jnp.int32)]

    return rate_at
