"""Which snapshots to take and to keep, and which one to go back to. All ranks keep the same."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from paceline._state.memory import snapshot_budget
from paceline._state.training_state import AnyTrainingState, Scope
from paceline._support.ranks import Ranks, all_gather, true_on_any_rank
from paceline._support.reporting import warn
from paceline.snapshots import Snapshots

# By default, snapshots are 1/16 of the run so far apart, but from 64 to 1,000 updates.
_SPACING_DIVISOR = 16
_CLOSEST_SPACING = 64
_WIDEST_SPACING = 1000
# A short run has closer snapshots, or a rollback would undo most of it.
_FEWEST_IN_A_RUN = 8
# The oldest snapshot is kept until the second is this many of the closest spacings old, plus two
# periods of late losses.
_LEAST_REACH = 4
# Copying may take this share of the run's time, at about the speed of PCIe 3 or of one core.
_COPY_SHARE = 0.01
_COPY_BYTES_PER_SECOND = 1e10


class Kept(NamedTuple):
    updates: int  # How many the weights had made.
    snapshot: object  # None on a rank that had no memory for it.
    nbytes: int


class SnapshotStore:
    """Every rank must make the same calls."""

    def __init__(
        self,
        state: AnyTrainingState,
        ranks: Callable[[], Ranks | None],
        settings: Snapshots,
        updates: int,
        total: float,
    ) -> None:
        """`updates` is how many the run has made, and `total` its length, which may be infinite."""
        self._state = state
        self._ranks = ranks
        self._settings = settings
        self.kept: list[Kept] = []  # Oldest first.

        self._start_updates = updates
        self._start_time = time.monotonic()
        self._latest_updates = updates  # The spacing is counted from here.
        self._closest_spacing = math.ceil(min(_CLOSEST_SPACING, total / _FEWEST_IN_A_RUN))

        # `_fit_to_memory_and_time` sets these, once an optimizer has made its state.
        self._fitted_to_bytes = 0
        self._most_kept = settings.count
        self._most_bytes = math.inf
        self._spacing_for_speed = 0

    def take_first(self) -> str | None:
        """Copy weights that no update has harmed. If there is no room, return why."""
        nbytes = self._state.nbytes(Scope.LEARNED)
        self._measure_budget()
        snapshot = self._capture(None) if nbytes <= self._most_bytes else None
        if not self._is_on_every_rank(snapshot):
            return f"a snapshot {self._describe_sizes(nbytes)}"
        self.kept = [Kept(self._start_updates, snapshot, nbytes)]
        return None

    def next_due(self, updates: int) -> int:
        """The count of updates at which the next snapshot is due."""
        return self._latest_updates + self._spacing(updates)

    def take_if_due(self, updates: int, loss_period: int) -> None:
        """`loss_period` is how many losses come to the host at a time."""
        if updates < self.next_due(updates):
            return
        if not self._fitted_to_bytes:
            self._fit_to_memory_and_time(self._state.nbytes(Scope.LEARNED), updates)
            if updates < self.next_due(updates):
                return
        self._latest_updates = updates
        reuse = None
        if len(self.kept) >= self._most_kept:
            index = self._index_to_give_up(updates, loss_period)
            if index is None:
                return
            reuse = self.kept.pop(index).snapshot
        snapshot = self._capture(reuse)
        if snapshot is None:
            nbytes = self._state.nbytes(Scope.LEARNED)
        else:
            nbytes = self._state.nbytes_in(snapshot)
        self.kept.append(Kept(updates, snapshot, nbytes))
        # One rank cannot know that another's state has grown, so ranks are fitted only once.
        if nbytes > self._fitted_to_bytes and self._ranks() is None:
            self._fit_to_memory_and_time(nbytes, updates)

    def restore_before(self, onset: int, updates: int) -> int:
        """Go back to the latest sound snapshot before the update `onset`, or else to the oldest.

        A loss shows the harm that the previous update did, so the snapshot must precede that one
        too. `updates` is the run's count now. Returns the snapshot's count of updates.
        """
        is_missing = true_on_any_rank(self._ranks(), [kept.snapshot is None for kept in self.kept])
        oldest, *later = (
            kept for kept, missing in zip(self.kept, is_missing, strict=True) if not missing
        )
        self.kept = [oldest, *(kept for kept in later if kept.updates < onset)]
        self._state.restore(self.kept[-1].snapshot)
        while len(self.kept) > 1 and self._weights_are_non_finite():
            self.kept.pop()
            self._state.restore(self.kept[-1].snapshot)
        self._latest_updates = updates
        return self.kept[-1].updates

    def norm_before(self, updates: int) -> float | None:
        """The weights' norm in the latest snapshot before that update, on this rank.

        The oldest snapshot is left out, because weights may rightly grow fast from their start.
        """
        for kept in reversed(self.kept[1:]):
            if kept.updates < updates and kept.snapshot is not None:
                return self._state.norm_in(kept.snapshot)
        return None

    def _weights_are_non_finite(self) -> bool:
        return true_on_any_rank(self._ranks(), [math.isnan(self._state.norm())])[0]

    def _is_on_every_rank(self, snapshot: object) -> bool:
        return not true_on_any_rank(self._ranks(), [snapshot is None])[0]

    def _capture(self, reuse: object) -> object:
        room = self._most_bytes - self._held_bytes()
        try:
            return self._state.capture(Scope.LEARNED, reuse, room)
        except MemoryError:
            warn("There was no memory for a snapshot, so a rollback would go further back")
            return None

    def _held_bytes(self) -> int:
        return sum(kept.nbytes for kept in self.kept if kept.snapshot is not None)

    def _measure_budget(self) -> None:
        given = self._settings.max_bytes
        self._most_bytes = given or snapshot_budget(self._ranks(), self._held_bytes())

    def _describe_sizes(self, nbytes: int) -> str:
        return f"takes {nbytes / 1e6:,.1f} MB, and they may take {self._most_bytes / 1e6:,.1f} MB"

    def _fit_to_memory_and_time(self, nbytes: int, updates: int) -> None:
        """Work out how many snapshots of this size to keep, and how often one can be afforded."""
        ranks = self._ranks()
        self._fitted_to_bytes = max(nbytes, 1)
        self._measure_budget()
        count_on_this_rank = min(self._settings.count, self._most_bytes / self._fitted_to_bytes)
        count = max(int(min(all_gather(ranks, count_on_this_rank))), 1)
        if count < self._most_kept:
            warn(
                f"A snapshot {self._describe_sizes(nbytes)}, so only {count} of "
                f"{self._settings.count} are kept, and a rollback goes further back. To change "
                "that, pass snapshots=Snapshots(max_bytes=...)"
            )
        self._most_kept = count
        if len(self.kept) > count and self.kept[-1].snapshot is None:
            self.kept.pop()
        while len(self.kept) > count:
            del self.kept[1]

        copy_seconds = nbytes / _COPY_BYTES_PER_SECOND
        update_seconds = (time.monotonic() - self._start_time) / (updates - self._start_updates)
        spacing = copy_seconds / _COPY_SHARE / max(update_seconds, 1e-9)
        widest = max(*all_gather(ranks, spacing), 1)
        # A power of two, so that the noise in the timing seldom changes it.
        self._spacing_for_speed = 2 ** math.ceil(math.log2(widest))

    def _spacing(self, updates: int) -> int:
        if self._settings.every is not None:
            return self._settings.every
        by_length = (updates - self._start_updates) // _SPACING_DIVISOR
        by_length = min(max(by_length, self._closest_spacing), _WIDEST_SPACING)
        return max(by_length, self._spacing_for_speed)

    def _index_to_give_up(self, updates: int, loss_period: int) -> int | None:
        """The snapshot that makes room for a new one, or None if each is needed more than that.

        It is the oldest, once the second reaches far enough back. Until then, it is the one whose
        neighbours are closest together for their age.
        """
        ages = [updates - kept.updates for kept in self.kept] + [0]
        least_reach = _LEAST_REACH * self._closest_spacing + 2 * loss_period
        reach = max(least_reach, (updates - self._start_updates) // 2)
        if len(self.kept) > 1 and ages[1] >= reach:
            return 0 if self._is_on_every_rank(self.kept[1].snapshot) else 1
        spacing = self._spacing(updates)

        def gap_without(index: int) -> float:
            """The ratio of its neighbours' ages, when the next snapshot is due."""
            return (ages[index - 1] + spacing) / (ages[index + 1] + spacing)

        # The second stays, so that it can grow old enough to take the oldest's place.
        return min(range(2, len(self.kept)), key=gap_without, default=None)
