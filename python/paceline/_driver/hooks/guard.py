"""The guard: it keeps snapshots, restores one when a rule or `auto` asks, and judges saves."""

import math

from paceline._driver.hook import Context, Hook, Restoration
from paceline._driver.hooks.held_saves import HeldSaves
from paceline._driver.stored import State
from paceline._state.store import SnapshotStore
from paceline._state.training_state import AnyTrainingState
from paceline._support.ranks import true_on_any_rank

# The harm of the last few updates is not yet clear from their losses, but a blow-up shows in the
# weights: their norm jumps by more than this factor.
_UPDATES_UNJUDGED = 4
_JUMP_FACTOR = 10
# After more batches than this in a row with no loss, the run is taken to be in trouble.
_MOST_BATCHES_WITHOUT_LOSS = 100


class Guard(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self._rolls_back = self._handle.rolls_back
        self.is_on = self._rolls_back or self._handle.watches_for_trouble
        self.saves = HeldSaves()

        self._state: AnyTrainingState | None = None  # None if the host cannot reach the weights.
        self._store: SnapshotStore | None = None  # None while no snapshot is needed.
        # The weights cannot be reached in the middle of an update, so these wait for `on_wake`.
        self._must_begin = False
        self._must_finish = False

        self._sound_norm = 0.0  # The weights' norm when they were last judged sound.
        self._jump_tick: int | None = None  # When a jump from that norm was first seen.
        self._finish_tick: int | None = None

        self._batches_without_loss = 0  # In a row.
        self._updates_when_losses_stopped = 0
        self._weights_were_nan = False  # At the first batch that gave no loss.

        if self._rolls_back:
            self._host.check_rollback()

    def on_start(self) -> None:
        self._tell_search(can_restore=self._rolls_back)

    def on_begin(self) -> None:
        needs_weights = self.is_on or self._handle.is_searching
        self._must_begin = needs_weights and self._host.restorer == "host"

    def on_replaced(self) -> None:
        if self._store is not None:
            self.on_begin()

    def on_finish(self) -> None:
        self._must_finish = self._rolls_back
        self._finish_tick = self._handle.ticks

    def on_wake(self) -> None:
        if self._host.is_mid_update:
            return
        if self._must_begin:
            self._begin()
        store = self._store
        if store is None:
            return
        self._roll_back_if_asked(store)
        if self._must_finish:
            self._end_on_sound_weights(store)
        if self._rolls_back and not self._controller.stopped:
            # With no due tick, it has just begun, or a stop has been lifted.
            if self._handle.ticks >= self.due_tick or self.due_tick == math.inf:
                self._take_snapshot_if_due(store)
            return
        self.due_tick = math.inf
        if not self._rolls_back and not self._handle.is_searching:
            self._store = None  # `auto` has found its peak, and will not go back.

    def on_close(self) -> None:
        self._store = None
        self.due_tick = math.inf
        if self._state is not None:
            self._state.close()

    # Snapshots and rollbacks.

    @property
    def has_just_restored(self) -> bool:
        return self._context.restoration_at_this_tick() is not None

    def _begin(self) -> None:
        self._must_begin = False
        self.on_close()
        self._state = self._host.training_state(self._context.options.snapshot_settings.also)
        needs_snapshots = self._rolls_back or self._handle.is_searching
        if needs_snapshots and self._host.why_it_cannot_restore() is None:
            self._take_first_snapshot(self._state)
        if self.is_on:
            self._sound_norm = self._state.norm()

    def _take_first_snapshot(self, state: AnyTrainingState) -> None:
        store = SnapshotStore(
            state,
            self._host.ranks,
            self._context.options.snapshot_settings,
            self._controller.updates,
            self._context.run.known_total,
        )
        lack_of_room = store.take_first()
        if lack_of_room is None:
            self._store = store
            self._tell_search(can_restore=True)
        elif self._rolls_back:
            raise ValueError(
                f"Rollback cannot work: {lack_of_room}. Give the job more memory, pass snapshots="
                "Snapshots(max_bytes=...), or use Stop() and resume from a checkpoint"
            )

    def _take_snapshot_if_due(self, store: SnapshotStore) -> None:
        updates = self._controller.updates
        store.take_if_due(updates, self._context.loss_period)
        self.due_tick = self._handle.ticks + max(store.next_due(updates) - updates, 1)

    def _tell_search(self, *, can_restore: bool) -> None:
        """If `auto` finds no fall, it goes back to the first weights and the optimizer's rate."""
        if self._handle.is_searching:
            self._handle.set_search_fallback(can_restore, self._context.run.known_lr)

    def _roll_back_if_asked(self, store: SnapshotStore) -> None:
        onset = self._controller.take_rollback()
        if onset is None:
            return
        back_to = store.restore_before(onset, self._controller.updates)
        self._context.latest_restoration = Restoration(self._handle.ticks, back_to)
        self.saves.hold_those_made_since(onset)
        self._jump_tick = None
        self._batches_without_loss = 0

    def _end_on_sound_weights(self, store: SnapshotStore) -> None:
        """No loss will come to confirm what is suspected, or to show the last update's harm."""
        self._must_finish = False
        if self.has_just_restored or self._state is None:
            return
        unjudged_from = self._controller.updates - _UPDATES_UNJUDGED
        onset = self._handle.trouble_since()
        is_non_finite, has_jumped = self._judge(
            self._state.norm(), store.norm_before(unjudged_from)
        )
        if onset is None and is_non_finite:
            onset = self._controller.updates
        elif onset is None and has_jumped:
            onset = unjudged_from
        if onset is not None:
            self._handle.act_on_trouble(onset, is_non_finite)
            self._roll_back_if_asked(store)

    # Judging the weights.

    def check_weights(self) -> bool:
        """Whether a checkpoint of them may replace an earlier one. Every rank must call it.

        Weights that are not finite set the plan's rule off at once.
        """
        if not self.is_on or self.has_just_restored:
            return True
        onset = self._handle.trouble_since()
        if self._state is None:
            return onset is None
        norm = self._state.norm()
        is_non_finite, has_jumped = self._judge(norm, self._sound_norm)
        if is_non_finite:
            self._handle.act_on_trouble(self._controller.updates if onset is None else onset, True)
            return False
        if onset is not None or (has_jumped and self._awaits_losses_after_jump()):
            return False
        self._sound_norm = norm
        self._jump_tick = None
        return True

    def takes_missing_loss_for_nan(self) -> bool:
        """Count a batch that gave no loss, and say whether the rules should see a NaN for it."""
        if not self.is_on or self._state is None:
            return False
        if self._controller.updates != self._updates_when_losses_stopped:
            self._updates_when_losses_stopped = self._controller.updates
            self._batches_without_loss = 0
        self._batches_without_loss += 1
        if self._batches_without_loss == 1:
            self._weights_were_nan = math.isnan(self._state.norm())
        return self._weights_were_nan or self._batches_without_loss > _MOST_BATCHES_WITHOUT_LOSS

    def _judge(self, norm: float, earlier_norm: float | None) -> list[bool]:
        """Whether on any rank the weights are not finite, and whether their norm has jumped."""
        has_jumped = earlier_norm is not None and norm > _JUMP_FACTOR * earlier_norm > 0
        return true_on_any_rank(self._host.ranks(), [math.isnan(norm), has_jumped])

    def _awaits_losses_after_jump(self) -> bool:
        """A save waits for the few losses that would show trouble, if any more will come."""
        ticks = self._handle.ticks
        if self._jump_tick is None:
            self._jump_tick = ticks
        return ticks != self._finish_tick and ticks < self._jump_tick + _UPDATES_UNJUDGED
