"""The adapter for the transformers `Trainer` and its subclasses."""

from paceline._support.extras import needs_extra

with needs_extra("transformers"):
    from paceline.transformers._callback import Scheduler
    from paceline.transformers._tune import tune

Scheduler.__module__ = __name__

__all__ = ["Scheduler", "tune"]
