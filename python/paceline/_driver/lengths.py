"""How many updates a run will make, when the epochs before a resume may have had another length."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline._driver.plans import RunInfo


class _Place(NamedTuple):
    """Where a checkpoint was made. It is stored as a list."""

    epoch: int
    batches_done: int
    surplus: int
    batches: float | None = None  # In an epoch, if that was known,
    accumulation: int | None = None  # and how many made an update, or 0 if that varied.


class Epochs:
    """For a trainer that counts epochs, each of which ends its last update however short that is.

    The host keeps `epoch` and `batches_done` current, and stores `place()` in its checkpoints.
    """

    def __init__(self, batches: float, accumulation: int | Callable[[int], int]) -> None:
        """`batches` is infinite for data with no length. `accumulation` may go by the epoch."""
        self._batches, self._accumulation = batches, accumulation
        self.has_length = math.isfinite(batches)
        fixed = 0 if callable(accumulation) else accumulation
        self._shape = (batches, fixed) if self.has_length else (None, None)
        self.epoch = self.batches_done = 0
        # The updates that earlier epochs made beyond those of as many epochs of today's length.
        self._surplus = 0

    def place(self) -> list[Any]:
        return list(_Place(self.epoch, self.batches_done, self._surplus, *self._shape))

    def start(self, epoch: int, done: int, stored: list[Any] | None, *, resumes: bool) -> None:
        """Unless it `resumes` from a checkpoint, a trainer that goes on begins its epoch anew."""
        place = _Place(*stored) if stored else None
        self.epoch, self.batches_done = (place.epoch, place.batches_done) if place else (epoch, 0)
        if done and self.has_length and not resumes:
            self._surplus = done - self._updates_before(epoch)
        if not (place and done):
            return
        self._surplus = place.surplus
        if self.has_length and place.batches and (place.batches, place.accumulation) != self._shape:
            has_ended = self.batches_done >= place.batches
            share = 1 if has_ended else min(self.batches_done / self._batches, 1)
            in_this = int(share * self.updates_in(self.epoch))
            self._surplus = done - self._updates_before(self.epoch) - in_this

    def planned_updates(self) -> int:
        """Those that the batches so far should have made. It is 0 for data with no length."""
        if not self.has_length:
            return 0
        each = self._accumulation
        in_this = self.batches_done // (each(self.epoch) if callable(each) else each)
        if self.batches_done >= self._batches:
            in_this = self.updates_in(self.epoch)
        return self._surplus + self._updates_before(self.epoch) + in_this

    def total(self, epochs: int | None) -> float:
        """Infinite if the epochs or their batches have no end."""
        if epochs is None or not self.has_length:
            return math.inf
        return self._surplus + self._updates_before(epochs)

    def updates_in(self, epoch: int) -> int:
        each = self._accumulation
        return math.ceil(self._batches / (each(epoch) if callable(each) else each))

    def _updates_before(self, epoch: int) -> int:
        if callable(self._accumulation):
            return sum(map(self.updates_in, range(epoch)))
        return epoch * self.updates_in(0)


class EvenEpochs(NamedTuple):
    """For a trainer that counts the batches it has `applied`, and accumulates across epochs."""

    batches: int | None  # None for data with no length.
    per_update: int
    may_skip: bool

    def updates_done(self, epoch: int, applied: int) -> int:
        """A model that was loaded without its optimizer has only the epoch to go by."""
        return (applied or epoch * (self.batches or 0)) // self.per_update

    def run(self, epoch: int, epochs: int, applied: int, advice: str) -> RunInfo:
        if not self.batches:
            return RunInfo(total=advice, epoch=advice)
        planned = epoch * self.batches
        # Skipped updates change no plan.
        is_as_planned = not applied or (self.may_skip and 0.9 * planned <= applied <= planned)
        total = (planned if is_as_planned else applied) + (epochs - epoch) * self.batches
        each = math.ceil(self.batches / self.per_update)
        return RunInfo(total=total // self.per_update or advice, epoch=each)
