"""How many updates a Lightning trainer will make.

Its own `estimated_stepping_batches` knows neither a changing accumulation, nor several optimizers,
nor that the epochs before a resume may have had another length.
"""

import math
from typing import Any

from paceline._driver import Run


class Length:
    def __init__(self, trainer: Any, varying: Any, done: int, place: list[Any] | None) -> None:
        """`varying` is a GradientAccumulationScheduler, and `place` is from a checkpoint."""
        self._batches, self._varying = trainer.num_training_batches, varying
        self._accumulation = trainer.accumulate_grad_batches
        self.epoch: int = place[0] if place else trainer.current_epoch
        self.batches_done: int = place[1] if place else 0
        has_length = math.isfinite(self._batches)
        self._shape = [self._batches, 0 if varying else self._accumulation] if has_length else []
        # The updates that earlier epochs made beyond those of as many epochs of today's length.
        self._surplus = place[2] if place and done else 0
        if place and done and has_length and place[3:] not in ([], self._shape):
            share = (
                1 if self.batches_done >= place[3] else min(self.batches_done / self._batches, 1)
            )
            self._surplus = (
                done - self._updates_before(self.epoch) - int(share * self._updates_in(self.epoch))
            )

        most, epochs = trainer.max_steps, trainer.max_epochs
        total = math.inf if most == -1 else math.ceil(most / max(len(trainer.optimizers), 1))
        if has_length and epochs not in (None, -1):
            total = min(total, self._surplus + self._updates_before(epochs))
        no_length = "The data has no length: set the Trainer's limit_train_batches to a number"
        self.run = Run(
            total=total if math.isfinite(total) else "Set the Trainer's max_steps",
            epoch=self._updates_in(0) if has_length else no_length,
            lr=0.0,
        )

    @property
    def place(self) -> list[Any]:
        return [self.epoch, self.batches_done, self._surplus, *self._shape]

    def _updates_in(self, epoch: int) -> int:
        varying = self._varying
        each = varying.get_accumulate_grad_batches(epoch) if varying else self._accumulation
        updates: int = math.ceil(self._batches / each)
        return updates

    def _updates_before(self, epoch: int) -> int:
        if self._varying:
            return sum(map(self._updates_in, range(epoch)))
        return epoch * self._updates_in(0)
