"""Which snapshots to take and to keep, and which one to go back to. All ranks keep the same."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from paceline._state.memory import snapshot_budget
from paceline._state.training_state import AnyTrainingState, Scope
from paceline._state.weights import has_jumped
from paceline._support.ranks import Ranks, all_gather, true_on_any_rank
from paceline._support.reporting import warn
from paceline.snapshots import Snapshots

# By default, snapshots are 1/16 of the run so far apart, but from 64 to 1,000 updates.
_SPACING_DIVISOR = 16
_CLOSEST_SPACING = 64
_WIDEST_SPACING = 1000
# A short run has closer snapshots, or a rollback would undo most of it.
_FEWEST_IN_A_RUN = 8
# A new run also gets early snapshots, before its first regular one. Without them, corrupt data
# could send it back to its first weights, and training those on random labels can kill their ReLUs.
_EARLY_UPDATES = (8, 16, 32)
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
    is_early: bool = False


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
        self._set_aside: object = None  # The current weights, while old ones are on trial.
        self._index_on_trial = 0

        self._start_updates = updates
        self._start_time = time.monotonic()
        self._latest_updates = updates  # The spacing is counted from here.
        self._closest_spacing = math.ceil(min(_CLOSEST_SPACING, total / _FEWEST_IN_A_RUN))
        early = _EARLY_UPDATES if settings.every is None and updates == 0 else ()
        self._early_due = [due for due in early if due < self._closest_spacing]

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
        return min([self._latest_updates + self._spacing(updates), *self._early_due])

    def take_if_due(self, updates: int, loss_period: int, onset_to_keep: int | None) -> None:
        """`loss_period` is how many losses come to the host at a time.

        The latest snapshot before the update `onset_to_keep` stays, since it is yet to be tried.
        """
        if updates < self.next_due(updates):
            return
        # The first update compiles and skews the pace, so it is measured until a regular snapshot.
        if not self._fitted_to_bytes or self._latest_updates == self._start_updates:
            self._fit_to_memory_and_time(self._state.nbytes(Scope.LEARNED), updates)
            if updates < self.next_due(updates):
                return
        self._early_due = [due for due in self._early_due if due > updates]
        is_early = updates < self._latest_updates + self._spacing(updates)
        if not is_early:
            self._latest_updates = updates
        reuse = None
        if len(self.kept) >= self._most_kept:
            index = self._index_to_give_up(updates, loss_period)
            if onset_to_keep is not None and index == self._index_before(onset_to_keep):
                index = index + 1 if index + 1 < len(self.kept) else None
            if index is None:
                return
            reuse = self.kept.pop(index).snapshot
        snapshot = self._capture(reuse)
        if snapshot is None:
            nbytes = self._state.nbytes(Scope.LEARNED)
        else:
            nbytes = self._state.nbytes_in(snapshot)
        self.kept.append(Kept(updates, snapshot, nbytes, is_early))
        # One rank cannot know that another's state has grown, so ranks are fitted only once.
        if nbytes > self._fitted_to_bytes and self._ranks() is None:
            self._fit_to_memory_and_time(nbytes, updates)

    def restore_before(self, onset: int, updates: int) -> int:
        """Go back to the latest sound snapshot before the update `onset`, or else to the oldest.

        A loss shows the harm that the previous update did, so the snapshot must precede that one
        too. `updates` is the run's count now. Returns the snapshot's count of updates.
        """
        self._forget_incomplete()
        return self._go_on_from(self._restore_sound(onset, self._ranks()), updates)

    def keep_weights_on_trial(self, onset: int, updates: int) -> int:
        """As `restore_before`, when those weights are in the model already, and have trained."""
        norm = self._state.norm()
        restored_norm = self._state.norm_in(self.kept[self._index_on_trial].snapshot)
        is_harmed = math.isnan(norm) or has_jumped(norm, restored_norm)
        if true_on_any_rank(self._ranks(), [is_harmed])[0]:
            return self.restore_before(onset, updates)
        return self._go_on_from(self._index_on_trial, updates)

    def _go_on_from(self, index: int, updates: int) -> int:
        self._set_aside = None
        del self.kept[index + 1 :]
        self._latest_updates = updates
        return self.kept[index].updates

    @property
    def has_set_aside(self) -> bool:
        return self._set_aside is not None

    def set_aside_and_restore_before(self, onset: int) -> Kept | None:
        """Begin a trial of old weights. Returns their entry, or None with no room."""
        self._forget_incomplete()
        reuse = None
        is_full = self._state.nbytes(Scope.LEARNED) > self._most_bytes - self._held_bytes()
        if true_on_any_rank(self._ranks(), [is_full])[0]:
            if len(self.kept) == 1:
                return None
            is_latest_needed = self._index_before(onset) == len(self.kept) - 1
            reuse = self.kept.pop(0 if is_latest_needed else -1).snapshot
        current = self._capture(reuse)
        if not self._is_on_every_rank(current):
            return None
        self._set_aside = current
        self._index_on_trial = self._restore_sound(onset, self._ranks())
        return self.kept[self._index_on_trial]

    def norm_set_aside(self) -> float:
        return self._state.norm_in(self._set_aside)

    def restore_set_aside(self) -> None:
        self._state.restore(self._set_aside)
        self._set_aside = None

    @contextlib.contextmanager
    def restored_for_a_while(self, onset: int | None) -> Iterator[bool]:
        """In the block, the weights are those from before `onset`, or for None those set aside.

        It gives False if there was no room for that. One rank alone may call it.
        """
        try:
            current = self._state.capture(Scope.LEARNED)
        except MemoryError:
            yield False
            return
        try:
            if onset is None:
                self._state.restore(self._set_aside)
            else:
                self._restore_sound(onset, None)
            yield True
        finally:
            self._state.restore(current)

    def norm_before(self, updates: int) -> float | None:
        """The weights' norm in the latest snapshot before that update, on this rank.

        The oldest and the early ones are left out, since weights may grow fast from their start.
        """
        for kept in reversed(self.kept[1:]):
            if kept.updates < updates and not kept.is_early and kept.snapshot is not None:
                return self._state.norm_in(kept.snapshot)
        return None

    def _index_before(self, onset: int) -> int:
        """That of the latest snapshot before this update, or else of the oldest."""
        earlier = [index for index, kept in enumerate(self.kept) if kept.updates < onset]
        return max(earlier, default=0)

    def _restore_sound(self, onset: int, ranks: Ranks | None) -> int:
        """The latest before `onset` that is finite on all these ranks. Returns its index."""
        for index in range(self._index_before(onset), -1, -1):
            snapshot = self.kept[index].snapshot
            if snapshot is None:
                continue
            self._state.restore(snapshot)
            if index == 0 or not true_on_any_rank(ranks, [math.isnan(self._state.norm())])[0]:
                return index
        return 0

    def _forget_incomplete(self) -> None:
        """Those that some rank had no memory for."""
        is_missing = true_on_any_rank(self._ranks(), [kept.snapshot is None for kept in self.kept])
        self.kept = [
            kept for kept, missing in zip(self.kept, is_missing, strict=True) if not missing
        ]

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
        self._early_due = [due for due in self._early_due if due >= self._spacing_for_speed]

    def _spacing(self, updates: int) -> int:
        if self._settings.every is not None:
            return self._settings.every
        by_length = (updates - self._start_updates) // _SPACING_DIVISOR
        by_length = min(max(by_length, self._closest_spacing), _WIDEST_SPACING)
        return max(by_length, self._spacing_for_speed)

    def _index_to_give_up(self, updates: int, loss_period: int) -> int | None:
        """The snapshot that makes room for a new one, or None if each is needed more than that.

        It is an early one, or else the oldest, once the second reaches far enough back. Until then,
        it is the one whose neighbours are closest together for their age.
        """
        if len(self.kept) > 1 and self.kept[1].is_early:
            return 1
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
