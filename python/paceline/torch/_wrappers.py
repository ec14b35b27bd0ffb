"""The trainers that step a scheduler themselves, and leave out the updates that fp16 skips."""

import sys
from typing import Any

from paceline._support.callers import calling_instance


def calling_wrapper() -> Any:
    """accelerate's wrapper, if that is what has called `step` for an update. Otherwise None."""
    module = sys.modules.get("accelerate.scheduler")
    wrapper = module and calling_instance(module.AcceleratedScheduler, within=6)
    return wrapper if wrapper and wrapper.step_with_optimizer else None


def step_once_per_update(wrapper: Any) -> tuple[int, Any]:
    """Make it call once for each update, skipped or not, and no longer once for each process.

    Returns how many more calls it is still about to make for this update, and its gradient scaler.
    """
    processes = sys.modules["accelerate.scheduler"].AcceleratorState().num_processes
    repeats = 0 if wrapper.split_batches else processes - 1
    scaler = next((each.scaler for each in wrapper.optimizers), None)
    wrapper.split_batches, wrapper.optimizers = True, []
    return repeats, scaler


def is_called_by_deepspeed_under_fp16() -> bool:
    module = sys.modules.get("deepspeed.runtime.engine")
    engine = module and calling_instance(module.DeepSpeedEngine, within=6)
    return bool(engine and engine.fp16_enabled())
