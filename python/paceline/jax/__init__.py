"""The JAX adapter."""

from paceline._support.extras import needs_extra

with needs_extra("jax"):
    from paceline.jax._schedule import schedule
    from paceline.jax._scheduler import Scheduler

Scheduler.__module__ = __name__

__all__ = ["Scheduler", "schedule"]
