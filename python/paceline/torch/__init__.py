"""The torch adapter."""

from paceline._support.extras import needs_extra

with needs_extra("torch"):
    from paceline.torch._checkpoint import read_checkpoint_state
    from paceline.torch._scheduler import Scheduler

Scheduler.__module__ = __name__

__all__ = ["Scheduler", "read_checkpoint_state"]
