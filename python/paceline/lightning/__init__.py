"""The Lightning adapter, for the `lightning` package and for `pytorch_lightning`."""

from paceline._support.extras import needs_extra

with needs_extra("lightning"):
    from paceline.lightning._callback import Scheduler
    from paceline.lightning._tune import tune

Scheduler.__module__ = __name__

__all__ = ["Scheduler", "tune"]
