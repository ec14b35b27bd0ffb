"""The torch adapter."""

from paceline._driver.tuned import Tuned, TunedText
from paceline._support.extras import needs_extra

with needs_extra("torch"):
    from torch.serialization import add_safe_globals

    from paceline.torch._checkpoint import read_checkpoint_state
    from paceline.torch._scheduler import Scheduler

Scheduler.__module__ = __name__
# So that `torch.load` takes a checkpoint that holds `tuning.plan`, as it takes any other text.
add_safe_globals([Tuned, TunedText])

__all__ = ["Scheduler", "read_checkpoint_state"]
