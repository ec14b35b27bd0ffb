"""The snapshots that a run keeps, and going back to one. All ranks keep the same."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import SupportsFloat

from paceline._state.training_state import AnySnapshot, AnyTrainingState, Scope
from paceline._state.weights import has_jumped
from paceline._support.ranks import Ranks, true_on_any_rank


@dataclass(eq=False)
class Kept:
    updates: int  # How many the weights had made.
    snapshot: AnySnapshot | None  # None on a rank that had no memory for it.
    is_early: bool = False
    is_flawed: bool = False  # True once every rank has heard that it cannot be restored.

    @property
    def nbytes(self) -> int:
        return 0 if self.snapshot is None else self.snapshot.nbytes

    @property
    def flaw(self) -> SupportsFloat:
        """This rank's. It may be on the device."""
        return 1.0 if self.snapshot is None else self.snapshot.flaw

    def norm(self) -> float:
        return math.nan if self.snapshot is None else float(self.snapshot.norm)


class SnapshotStore:
    """Every rank must make the same calls, unless a method says otherwise.

    Taking a snapshot after the first does not wait for the device. Going back to one does.
    """

    def __init__(self, state: AnyTrainingState, ranks: Callable[[], Ranks | None]) -> None:
        self.kept: list[Kept] = []  # Oldest first.
        self.most_bytes = math.inf  # For all of them on this rank.
        # Whether the latest one that was taken has turned out flawed, or made room for a trial.
        self.has_lost_latest = False
        self._state = state
        self._ranks = ranks
        self._set_aside: AnySnapshot | None = None  # The current weights, during a trial.
        self._index_on_trial = 0

    @property
    def held_bytes(self) -> int:
        set_aside_bytes = 0 if self._set_aside is None else self._set_aside.nbytes
        return sum(kept.nbytes for kept in self.kept) + set_aside_bytes

    # Taking and giving up.

    def take_first(self, updates: int) -> bool:
        """Returns whether every rank had the memory."""
        first = Kept(updates, self._capture(None))
        self.kept = [first]
        return not self._on_any_rank(first.snapshot is None)

    def take(self, updates: int, is_early: bool, replaced: int | None) -> Kept:
        """`replaced` is the index of a snapshot to give up, whose memory the new one takes."""
        reuse = None if replaced is None else self.kept.pop(replaced).snapshot
        self.kept.append(Kept(updates, self._capture(reuse), is_early))
        self.has_lost_latest = False
        return self.kept[-1]

    def note_flaw(self, kept: Kept) -> None:
        """The next snapshot takes its place, so only the latest can be flawed."""
        kept.is_flawed = True
        self.has_lost_latest |= kept is self.kept[-1]

    def keep_at_most(self, count: int) -> None:
        """The oldest and the latest sound one stay, so `count` is at least 2."""
        if len(self.kept) <= count:
            return
        while len(self.kept) > count:
            del self.kept[-1 if self.kept[-1].is_flawed else 1]
        self._state.release_memory()

    def _capture(self, reuse: AnySnapshot | None) -> AnySnapshot | None:
        """It may take the memory of `reuse`, even if the limit has just been lowered."""
        room = max(self.most_bytes - self.held_bytes, 0 if reuse is None else reuse.nbytes)
        try:
            snapshot: AnySnapshot = self._state.capture(Scope.LEARNED, reuse, room, split=True)
        except MemoryError:
            return None
        return snapshot

    # Going back.

    def index_before(self, onset: int) -> int:
        return self.kept.index(_latest_before(onset, self.kept))

    def restore_before(self, onset: int) -> int:
        """Go back to a sound snapshot, and forget the later ones. Returns its count of updates."""
        self._forget_flawed()
        kept = _latest_before(onset, self.kept)
        self._state.restore(kept.snapshot)
        return self._go_on_from(kept)

    def _go_on_from(self, kept: Kept) -> int:
        self._set_aside = None
        self.has_lost_latest = False
        del self.kept[self.kept.index(kept) + 1 :]
        self._state.release_memory()
        return kept.updates

    def _forget_flawed(self) -> None:
        self.kept = self._sound(self._ranks())

    def _sound(self, ranks: Ranks | None) -> list[Kept]:
        """Those that have no flaw on any of these ranks."""
        flaws = [kept.is_flawed or bool(float(kept.flaw)) for kept in self.kept]
        flaws = true_on_any_rank(ranks, flaws)
        sound = [kept for kept, is_flawed in zip(self.kept, flaws, strict=True) if not is_flawed]
        return sound or self.kept[:1]  # `auto` may begin with weights that are not finite.

    def norm_before(self, updates: int) -> float | None:
        """The weights' norm in the latest snapshot before that update. One rank may ask.

        The oldest and the early ones are left out, since weights may grow fast from their start.
        """
        for kept in reversed(self.kept[1:]):
            if kept.updates < updates and not kept.is_early and not float(kept.flaw):
                return kept.norm()
        return None

    # Trials.

    @property
    def has_set_aside(self) -> bool:
        return self._set_aside is not None

    def set_aside_and_restore_before(self, onset: int) -> Kept | None:
        """Begin a trial of old weights. Returns their entry, or None with no room."""
        latest = self.kept[-1]
        self._forget_flawed()
        self._state.compare_ranks()
        reuse = None
        nbytes = self._state.nbytes(Scope.LEARNED, split=True)
        if self._on_any_rank(nbytes > self.most_bytes - self.held_bytes):
            if len(self.kept) == 1:
                return None
            is_latest_needed = self.index_before(onset) == len(self.kept) - 1
            reuse = self.kept.pop(0 if is_latest_needed else -1).snapshot
        self.has_lost_latest |= latest is not self.kept[-1]
        current = self._capture(reuse)
        if self._on_any_rank(current is None):
            return None
        self._set_aside = current
        self._index_on_trial = self.index_before(onset)
        old = self.kept[self._index_on_trial]
        self._state.restore(old.snapshot)
        return old

    def norm_set_aside(self) -> float:
        """One rank may ask."""
        assert self._set_aside is not None
        return float(self._set_aside.norm)

    def restore_set_aside(self) -> None:
        self._state.restore(self._set_aside)
        self._set_aside = None
        self._state.release_memory()

    def keep_weights_on_trial(self, onset: int) -> int:
        """As `restore_before`, when those weights are in the model already, and have trained."""
        old = self.kept[self._index_on_trial]
        norm = self._state.norm()
        if self._on_any_rank(math.isnan(norm) or has_jumped(norm, old.norm())):
            return self.restore_before(onset)
        return self._go_on_from(old)

    # Saves that cannot wait.

    @contextlib.contextmanager
    def restored_for_a_while(self, onset: int | None, *, is_alone: bool) -> Iterator[bool]:
        """In the block, the weights are those from before `onset`, or for None those set aside.

        It gives False if there was no room for that. With `is_alone` it makes no collective, and so
        also gives False if other ranks hold a part of those weights.
        """
        ranks = None if is_alone else self._ranks()
        earlier = self._set_aside
        if onset is not None:
            earlier = _latest_before(onset, self._sound(ranks)).snapshot
        if earlier is None or (is_alone and earlier.is_split):
            yield False
            return
        if not is_alone:
            self._state.compare_ranks()
        current = None
        with contextlib.suppress(MemoryError):
            current = self._state.capture(Scope.LEARNED, split=not is_alone)
        if true_on_any_rank(ranks, [current is None])[0]:
            yield False
            return
        try:
            self._state.restore(earlier)
            yield True
        finally:
            self._state.restore(current)
            del current
            self._state.release_memory()

    def _on_any_rank(self, flag: bool) -> bool:
        return true_on_any_rank(self._ranks(), [flag])[0]


def _latest_before(onset: int, snapshots: list[Kept]) -> Kept:
    """The latest snapshot before this update, or else the oldest.

    A loss shows the harm that the previous update did, so the snapshot precedes that one too.
    """
    return next((kept for kept in reversed(snapshots) if kept.updates < onset), snapshots[0])
