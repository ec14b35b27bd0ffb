"""How many updates a run will make, when the epochs before a resume may have had another length."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paceline._driver.plans import RunInfo

# If a scaler has skipped more than a tenth of the batches, they cannot be told from shorter epochs.
_LEAST_SHARE_APPLIED = 0.9


class _Place(NamedTuple):
    """Where a checkpoint was made. It is stored as a list."""

    epoch: int
    batches_done: int
    surplus: int
    batches: float | None = None  # In an epoch, if that was known.
    accumulation: int | None = None  # The batches in an update, or 0 if that varied.


class Epochs:
    """For a trainer that counts epochs, each of which ends its last update however short that is.

    The host keeps `epoch` and `batches_done` current, and stores `place()` in its checkpoints.
    """

    def __init__(self, batches: float, accumulation: int | Callable[[int], int]) -> None:
        """`batches` is infinite for data with no length. `accumulation` may go by the epoch."""
        self._batches = batches
        self._accumulation = accumulation
        self.has_length = math.isfinite(batches)
        self.epoch = 0
        self.batches_done = 0  # In this epoch.
        # The updates that earlier epochs made beyond those of as many epochs of today's length.
        self._surplus = 0

    def place(self) -> list[Any]:
        return list(_Place(self.epoch, self.batches_done, self._surplus, *self._epoch_shape()))

    def start(
        self, epoch: int, updates_done: int, stored: Sequence[Any] | None, *, resumes: bool
    ) -> None:
        """Unless it `resumes` from a checkpoint, a trainer that goes on begins its epoch anew."""
        self.epoch = epoch
        if updates_done and self.has_length and not resumes:
            self._surplus = updates_done - self._updates_before(epoch)
        if not stored:
            return
        place = _Place(*stored)
        self.epoch = place.epoch
        self.batches_done = place.batches_done
        if not updates_done:
            return
        self._surplus = place.surplus
        has_other_shape = (place.batches, place.accumulation) != self._epoch_shape()
        if self.has_length and place.batches and has_other_shape:
            has_ended = self.batches_done >= place.batches
            share_done = 1 if has_ended else min(self.batches_done / self._batches, 1)
            in_this_epoch = int(share_done * self.updates_in(self.epoch))
            self._surplus = updates_done - self._updates_before(self.epoch) - in_this_epoch

    def planned_updates(self) -> int:
        """Those that the batches so far should have made. It is 0 for data with no length."""
        if not self.has_length:
            return 0
        if self.batches_done >= self._batches:
            in_this_epoch = self.updates_in(self.epoch)
        else:
            in_this_epoch = self.batches_done // self._accumulation_in(self.epoch)
        return self._surplus + self._updates_before(self.epoch) + in_this_epoch

    def total(self, epochs: int | None) -> float:
        """It is infinite if the epochs or their batches have no end."""
        if epochs is None or not self.has_length:
            return math.inf
        return self._surplus + self._updates_before(epochs)

    def updates_in(self, epoch: int) -> int:
        return math.ceil(self._batches / self._accumulation_in(epoch))

    def _accumulation_in(self, epoch: int) -> int:
        return self._accumulation(epoch) if callable(self._accumulation) else self._accumulation

    def _epoch_shape(self) -> tuple[float | None, int | None]:
        """The last two fields of a `_Place`."""
        if not self.has_length:
            return None, None
        return self._batches, 0 if callable(self._accumulation) else self._accumulation

    def _updates_before(self, epoch: int) -> int:
        if callable(self._accumulation):
            return sum(self.updates_in(earlier) for earlier in range(epoch))
        return epoch * self.updates_in(0)


class EvenEpochs(NamedTuple):
    """For a trainer that counts the batches that it has applied, and accumulates across epochs."""

    batches: int | None  # In an epoch, or None for data with no length.
    batches_per_update: int
    may_skip: bool  # Whether a loss scale may skip updates.

    def updates_done(self, epoch: int, batches_applied: int) -> int:
        """A model that was loaded without its optimizer has only the epoch to go by."""
        batches = batches_applied or epoch * (self.batches or 0)
        return batches // self.batches_per_update

    def run_info(self, epoch: int, epochs: int, batches_applied: int, advice: str) -> RunInfo:
        """`advice` says how to give the data a length."""
        if not self.batches:
            return RunInfo(total=advice, epoch=advice)
        planned = epoch * self.batches
        has_only_skipped = (
            self.may_skip and _LEAST_SHARE_APPLIED * planned <= batches_applied <= planned
        )
        # Skipped updates must not change the plan.
        batches_so_far = planned if has_only_skipped or not batches_applied else batches_applied
        all_batches = batches_so_far + (epochs - epoch) * self.batches
        return RunInfo(
            total=all_batches // self.batches_per_update or advice,
            epoch=math.ceil(self.batches / self.batches_per_update),
        )
