"""Tuning the peak rate by short trials."""

from paceline.tuning._result import TrialResult, Tuning
from paceline.tuning._tune import tune

__all__ = ["TrialResult", "Tuning", "tune"]
