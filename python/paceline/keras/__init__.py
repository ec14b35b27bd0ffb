"""The Keras adapter, for Keras 3 on TensorFlow, JAX and torch, and for tf-keras."""

from paceline._support.extras import needs_extra

with needs_extra("keras"):
    from paceline.keras._callback import Scheduler
    from paceline.keras._gpu import contain_tf_gpu_mem_usage
    from paceline.keras._loading import load_model
    from paceline.keras._optimizer_state import load_optimizer_weights
    from paceline.keras._schedules import CosineLRSchedule, LearningRateSchedule
    from paceline.keras._tune import tune

__all__ = [
    "CosineLRSchedule",
    "LearningRateSchedule",
    "Scheduler",
    "contain_tf_gpu_mem_usage",
    "load_model",
    "load_optimizer_weights",
    "tune",
]
