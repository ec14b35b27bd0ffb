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
        self._guards_each_update = context.counts_epochs_and_updates
        # The controller's counts when this epoch began.
        self._first_update = 0
        self._first_tick = 0
        self._losses: list[float] = []  # This epoch's, if the controller does not get them.

    def on_start(self) -> None:
        self._handle.set_counts_epochs(self._guards_each_update)
        self._begin_epoch()

    def on_replaced(self) -> None:
        self._begin_epoch()

    def on_close(self) -> None:
        self._handle.set_counts_epochs(False)

    @property
    def has_made_last_update(self) -> bool:
        """Whether only the last epoch's validation is left, which must get the final weights."""
        if not self._guards_each_update:
            return False
        is_last_epoch = self._controller.step + 1 >= self._context.run.known_total
        ticks_in_epoch = self._handle.ticks - self._first_tick
        return is_last_epoch and ticks_in_epoch >= self._host.updates_per_epoch

    def end_update(self, loss: float | None, skipped: bool) -> None:
        if self._guards_each_update:
            self._context.stepper.step(loss, 0, skipped)
        elif loss is not None and (math.isfinite(loss) or not self._context.drops_updates):
            self._losses.append(loss)

    def end_epoch(self, mean_loss: float | None) -> None:
        """`mean_loss` is the trainer's own, for an epoch whose updates left no losses here."""
        if self._losses:
            mean_loss = sum(self._losses) / len(self._losses)
            self._losses = []
        if self._guards_each_update:
            self._handle.end_epoch(mean_loss, self._first_update)
            self._begin_epoch()
        else:
            self._context.stepper.step(mean_loss)

    def _begin_epoch(self) -> None:
        self._first_update = self._controller.updates
        self._first_tick = self._handle.ticks
