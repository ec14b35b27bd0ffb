"""Keeping snapshots, and restoring one when a rule or `auto`'s search asks for it."""

import math

from paceline._driver.hook import Context, Hook, Restoration
from paceline._driver.host import UPDATES_UNJUDGED
from paceline._driver.snapshot_store import SnapshotStore
from paceline._driver.state import State
from paceline.snapshots import Snapshots


class RollbackHook(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self._settings = context.options.snapshots or Snapshots()
        self._rolls_back = self._handle.rolls_back
        self._store: SnapshotStore | None = None
        self._must_begin = self._must_finish = False
        if self._rolls_back:
            self._host.check_rollback()

    @classmethod
    def applies_to(cls, context: Context) -> bool:
        return context.handle.rolls_back or context.handle.is_searching

    @property
    def wants_snapshots(self) -> bool:
        is_needed = self._rolls_back or self._handle.is_searching
        return is_needed and self._host.restorer == "host"

    def start(self) -> None:
        self._tell_search(can_restore=self._rolls_back)

    def begin(self) -> None:
        self._must_begin = self.wants_snapshots and self._host.why_it_cannot_restore() is None

    def replaced(self) -> None:
        if self._store is not None:
            self.begin()

    def finish(self) -> None:
        self._must_finish = self._rolls_back

    def step(self) -> None:
        if self._host.is_mid_update:
            return
        if self._must_begin:
            self._take_first()
        if self._store is None:
            return
        self._serve(self._store)
        if self._must_finish:
            self._end_on_sound_weights(self._store)
        updates = self._controller.updates
        if not self.wants_snapshots:
            self._store = None  # The search has found its peak.
        elif self._rolls_back and not self._controller.stopped:
            self._store.take_if_due(updates, self._context.period)
            self.due = self._handle.ticks + max(self._store.next_due(updates) - updates, 1)
        else:
            self.due = math.inf

    def _take_first(self) -> None:
        self._must_begin, self._store = False, None
        weights, total = self._host.weights(self._settings.also), self._context.run.known_total
        store = SnapshotStore(self._host, weights, self._settings, total)
        if (no_room := store.take_first(self._controller.updates)) is None:
            self._store = store
            self._tell_search(can_restore=True)
        elif self._rolls_back:
            raise ValueError(
                f"Rollback cannot work: {no_room}. Give the job more memory, pass snapshots="
                "Snapshots(max_bytes=...), or use Stop() and resume from a checkpoint"
            )

    def _tell_search(self, *, can_restore: bool) -> None:
        if self._handle.is_searching:
            self._handle.set_search_fallback(can_restore, self._context.run.own_rate)

    def _serve(self, store: SnapshotStore) -> None:
        if (onset := self._controller.take_rollback()) is not None:
            back_to = store.restore_before(onset)
            store.count_from(self._controller.updates)
            self._context.restoration = Restoration(self._handle.ticks, onset, back_to)

    def _end_on_sound_weights(self, store: SnapshotStore) -> None:
        """No loss will come to confirm what is suspected, or to show the last update's harm."""
        self._must_finish = False
        if (restored := self._context.restoration) and restored.ticks == self._handle.ticks:
            return
        onset, updates = self._handle.trouble_since(), self._controller.updates
        if is_non_finite := store.weights_are_non_finite():
            onset = updates if onset is None else onset
        elif onset is None and store.weights_have_jumped(updates - UPDATES_UNJUDGED):
            onset = updates - UPDATES_UNJUDGED
        if onset is not None:
            self._handle.act_on_trouble(onset, is_non_finite)
            self._serve(store)
