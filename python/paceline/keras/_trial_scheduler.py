"""One callback for all of `tune`'s trials, so that they share one compiled training step."""

from collections.abc import Callable
from typing import Any

from paceline._core import Controller
from paceline._driver import RunInfo
from paceline.keras._callback import Scheduler
from paceline.keras._updates import Updates


class _KeptUpdates(Updates):
    """It taps the losses once, since doing that anew has the step traced again."""

    def start(self, **options: Any) -> None:
        self.count_afresh() if self.is_wrapping else super().start(**options)

    def stop(self) -> None:
        """Another trial may follow."""

    def close(self) -> None:
        super().stop()


class TrialScheduler(Scheduler):
    plan: Callable[[RunInfo], Controller]  # Of the next fit.
    _kept: _KeptUpdates | None = None

    def __init__(self) -> None:
        super().__init__(lambda run: self.plan(run))

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()

    def _new_updates(self) -> Updates:
        self._kept = self._kept or _KeptUpdates(self._backend, self._on_update)
        self._backend = self._kept._backend  # On JAX it knows where a fit's values are.
        return self._kept
