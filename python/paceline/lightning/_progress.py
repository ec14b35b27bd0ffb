"""How many updates a Lightning run should make, and how far through those it is."""

import math
from collections.abc import Callable
from typing import Any

from paceline._driver.lengths import Epochs
from paceline._driver.plans import RunInfo
from paceline._driver.stored import State
from paceline.lightning._packages import Trainer, callbacks_of

_NO_TOTAL = "Set the Trainer's max_steps"
_NO_EPOCH = "The data has no length: set the Trainer's limit_train_batches to a number"


class Progress:
    """Counts a fit's updates, and the plan's place among them.

    Lightning's `estimated_stepping_batches` ignores a changing accumulation, a second optimizer and
    a resume.

    Even this count is wrong if the module skips batches, or accumulates by itself. So a plan that
    uses `total` or `epoch` moves by the share of the run that each update covers.
    """

    def __init__(self, trainer: Trainer, saved: State | None, earlier: "Progress | None") -> None:
        """`earlier` is that of the callback's last `fit`, which this one may go on from."""
        saved = saved or {}
        resumes = trainer.ckpt_path is not None
        self._optimizer_count = _count_optimizers(trainer)
        self.updates_done = updates_made(trainer)

        self._lead: int = 0  # How far the plan's step is ahead of the count of updates.
        if self.updates_done and resumes:
            self._lead = saved.get("lead", 0)
        elif self.updates_done and earlier is not None:
            self._lead = earlier._lead
        self._plan_step = self.updates_done + self._lead

        self.epochs = Epochs(trainer.num_training_batches, _accumulation_of(trainer))
        self.epochs.start(
            trainer.current_epoch, self._plan_step, saved.get("place"), resumes=resumes
        )
        max_epochs = None if trainer.max_epochs == -1 else trainer.max_epochs
        self._total_by_epochs = self.epochs.total(max_epochs)
        self._total_by_steps = math.inf
        if trainer.max_steps != -1:
            self._total_by_steps = math.ceil(trainer.max_steps / self._optimizer_count)
        self._total = min(self._total_by_epochs, self._total_by_steps)
        self.run = RunInfo(
            total=self._total if math.isfinite(self._total) else _NO_TOTAL,
            epoch=self.epochs.updates_in(0) if self.epochs.has_length else _NO_EPOCH,
        )

    def state(self) -> dict[str, Any]:
        return {"place": self.epochs.place(), "lead": self._lead}

    def advance(self, global_step: int) -> int:
        """An update has been made. Returns how many of the run's planned updates it covers."""
        updates = global_step // self._optimizer_count
        planned = self.epochs.planned_updates()
        if math.isfinite(self._total):
            planned = max(
                self._in_steps_of_total(updates, self._total_by_steps),
                self._in_steps_of_total(planned, self._total_by_epochs),
            )
        steps = max(planned - self._plan_step, 0)
        self._plan_step += steps
        self._lead = self._plan_step - updates
        return steps

    def _in_steps_of_total(self, done: int, limit: float) -> int:
        """The run ends at whichever limit it reaches first, so each gives a share of `total`."""
        return int(done * self._total // limit) if 0 < limit < math.inf else 0


def updates_made(trainer: Trainer) -> int:
    """The step of Lightning's loggers. Its `global_step` counts each optimizer's steps apart."""
    return trainer.global_step // _count_optimizers(trainer)


def _count_optimizers(trainer: Trainer) -> int:
    return max(len(trainer.optimizers), 1)


def _accumulation_of(trainer: Trainer) -> int | Callable[[int], int]:
    for scheduler in callbacks_of(trainer, "GradientAccumulationScheduler"):
        by_epoch: Callable[[int], int] = scheduler.get_accumulate_grad_batches
        return by_epoch
    return trainer.accumulate_grad_batches
