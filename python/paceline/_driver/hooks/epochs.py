"""Feeding a plan whose step counts epochs.

Its rules on the loss get each epoch's mean. A guard cannot work with so few losses, and a trial of
old weights would take whole epochs. So in a plan with a `Rollback` the controller also counts each
update, and gives its loss to the rules on blow-ups.
"""

import math

from paceline._driver.hook import Context, Hook
from paceline._driver.stored import State


class Epochs(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self._first_update = 0  # Of this epoch.
        self._losses: list[float] = []  # This epoch's, if the controller does not get them.

    def on_start(self) -> None:
        is_in_epochs = self._context.options.unit == "epoch"
        self._handle.set_counts_epochs(is_in_epochs and self._context.counts_updates)
        self._first_update = self._controller.updates

    def on_replaced(self) -> None:
        self._first_update = self._controller.updates

    def on_close(self) -> None:
        self._handle.set_counts_epochs(False)

    def end_update(self, loss: float | None, skipped: bool) -> None:
        if self._context.counts_updates:
            self._context.stepper.step(loss, 0, skipped)
        elif loss is not None and (math.isfinite(loss) or not self._context.drops_updates):
            self._losses.append(loss)

    def end_epoch(self, mean_loss: float | None) -> None:
        """`mean_loss` is the trainer's own, for an epoch whose updates left no losses here."""
        if self._losses:
            mean_loss = sum(self._losses) / len(self._losses)
            self._losses = []
        if self._context.counts_updates:
            self._handle.end_epoch(mean_loss, self._first_update)
            self._first_update = self._controller.updates
        else:
            self._context.stepper.step(mean_loss)
