"""One callback for all of `tune`'s trials, so that they share one compiled training step."""

from paceline._core import Controller
from paceline._driver.plans import RunView
from paceline.keras._backends import backend_for
from paceline.keras._callback import Scheduler
from paceline.keras._updates import Updates
from paceline.tuning._trainers import PlanOfRun


class _KeptUpdates(Updates):
    """It taps the losses once, since doing that anew has the step traced again."""

    def stop(self) -> None:
        """Another trial may follow."""

    def close(self) -> None:
        super().stop()


class TrialScheduler(Scheduler):
    def __init__(self) -> None:
        super().__init__(self._build_plan)
        self.plan: PlanOfRun | None = None  # Of the next fit.
        self._kept: _KeptUpdates | None = None

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()

    def _build_plan(self, run: RunView) -> Controller:
        assert self.plan is not None
        return self.plan(run)

    def _new_updates(self) -> Updates:
        self._kept = self._kept or _KeptUpdates(backend_for(self.model))
        return self._kept
