"""How many updates a Lightning run should make, and how far through those it is."""

import math
from typing import Any

from paceline._driver import RunInfo
from paceline._driver.lengths import Epochs
from paceline._driver.state import State
from paceline.lightning._packages import callbacks_of


class Progress:
    """`estimated_stepping_batches` knows no changing accumulation, second optimizer or resume.

    Even this count is wrong if the module skips batches, or accumulates by itself. So a plan that
    uses `total` or `epoch` moves by the share of the run that each update covers.
    """

    _lead: int  # How far the plan's step is ahead of the count of updates.

    def __init__(self, trainer: Any, saved: State | None, earlier: "Progress | None") -> None:
        self._optimizers = max(len(trainer.optimizers), 1)
        # Lightning counts each optimizer's step; here they make one update together.
        self.updates_done: int = trainer.global_step // self._optimizers
        resumes = trainer.ckpt_path is not None
        lead = (saved or {}).get("lead", 0) if resumes else earlier._lead if earlier else 0
        self._lead = lead if self.updates_done else 0
        self._position = self.updates_done + self._lead
        varying = callbacks_of(trainer, "GradientAccumulationScheduler")
        each = (
            varying[0].get_accumulate_grad_batches if varying else trainer.accumulate_grad_batches
        )
        self.epochs = epochs = Epochs(trainer.num_training_batches, each)
        epochs.start(
            trainer.current_epoch, self._position, (saved or {}).get("place"), resumes=resumes
        )
        self._by_epochs = epochs.total(None if trainer.max_epochs == -1 else trainer.max_epochs)
        steps = trainer.max_steps
        self._by_steps = math.inf if steps == -1 else math.ceil(steps / self._optimizers)
        self._total = min(self._by_epochs, self._by_steps)
        no_length = "The data has no length: set the Trainer's limit_train_batches to a number"
        self.run = RunInfo(
            total=self._total if math.isfinite(self._total) else "Set the Trainer's max_steps",
            epoch=epochs.updates_in(0) if epochs.has_length else no_length,
        )

    def state(self) -> dict[str, Any]:
        return {"place": self.epochs.place(), "lead": self._lead}

    def steps_since_last_update(self, global_step: int) -> int:
        if self.run.used.isdisjoint(("total", "epoch")):
            return 1
        updates, planned = global_step // self._optimizers, self.epochs.planned_updates()
        if math.isfinite(self._total):
            pairs = (updates, self._by_steps), (planned, self._by_epochs)
            planned = max(int(n * self._total // of) for n, of in pairs if 0 < of < math.inf)
        by, self._position = max(planned - self._position, 0), max(planned, self._position)
        self._lead = self._position - updates
        return by
