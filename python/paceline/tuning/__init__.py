"""Tuning the peak rate by short trials."""

from paceline.tuning._result import Tuning
from paceline.tuning._table import NamedTrialResult, TrialResult
from paceline.tuning._tune import tune

__all__ = ["NamedTrialResult", "TrialResult", "Tuning", "tune"]
