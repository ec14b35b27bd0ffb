"""What the guard can tell from the weights themselves. Each check waits for the device."""

import math

from paceline._driver.hook import Context
from paceline._state.store import SnapshotStore
from paceline._state.training_state import AnyTrainingState
from paceline._state.weights import has_jumped
from paceline._support.ranks import true_on_any_rank

# The harm of the last few updates is not yet clear from their losses, but a blow-up shows in the
# weights: their norm jumps.
_UPDATES_UNJUDGED = 4
# After more batches than this in a row with no loss, the run is taken to be in trouble.
_MOST_BATCHES_WITHOUT_LOSS = 100


class WeightChecks:
    """Every rank must make the same calls, unless a method says otherwise."""

    def __init__(self, context: Context, state: AnyTrainingState) -> None:
        """It raises ValueError if the weights are NaN already."""
        self._context = context
        self._handle = context.handle
        self._controller = context.controller
        self._state = state
        self._sound_norm = state.norm()  # When the weights were last judged sound.
        self._has_judged = False  # If not, that is their first norm, from which they may grow fast.
        self._jump_tick: int | None = None  # When a jump from that norm was first seen.
        self._finish_tick: int | None = None

        self._batches_without_loss = 0  # In a row.
        self._updates_when_losses_stopped = 0
        self._weights_were_nan = False  # At the first batch that gave no loss.

        if self._on_any_rank(math.isnan(self._sound_norm))[0]:
            raise ValueError(
                "the weights hold NaN before the first update, so there are no sound ones to go "
                "back to. Resume from an earlier checkpoint, or check how they are initialised"
            )

    def note_rollback(self) -> None:
        self._jump_tick = None
        self._batches_without_loss = 0

    def note_finish(self) -> None:
        self._finish_tick = self._handle.ticks

    def are_non_finite(self) -> bool:
        return self._on_any_rank(self.are_non_finite_on_this_rank())[0]

    def are_non_finite_on_this_rank(self) -> bool:
        """One rank may ask."""
        return math.isnan(self._state.norm())

    def act_if_non_finite(self) -> None:
        if self.are_non_finite():
            self._act_on_non_finite()

    def are_sound(self) -> bool:
        """Weights that are not finite set the plan's rule off at once."""
        norm = self._state.norm()
        is_non_finite, is_jump = self._on_any_rank(
            math.isnan(norm), has_jumped(norm, self._sound_norm)
        )
        if is_non_finite:
            self._act_on_non_finite()
            return False
        if self._handle.is_on_trial or self._handle.trouble_since() is not None:
            return False
        if is_jump and self._awaits_losses_after_jump():
            return False
        self._sound_norm = norm
        self._has_judged = True
        self._jump_tick = None
        return True

    def harm_on_this_rank_since(self, store: SnapshotStore | None) -> int | None:
        """The update since which the current weights are probably harmed. One rank may ask."""
        is_set_aside = store is not None and store.has_set_aside
        norm = store.norm_set_aside() if store is not None and is_set_aside else self._state.norm()
        if math.isnan(norm):
            return self._onset_of_non_finite()
        onset = self._handle.likely_harm_since()
        if onset is None and has_jumped(norm, self._recent_norm(store)):
            return self._unjudged_from()
        return onset

    def act_if_jumped(self, store: SnapshotStore) -> None:
        """At the end of a run, where no loss will show the harm of the last updates."""
        if self._on_any_rank(has_jumped(self._state.norm(), self._recent_norm(store)))[0]:
            self._handle.act_on_trouble(self._unjudged_from(), False)

    def takes_missing_loss_for_nan(self) -> bool:
        """Count a batch that gave no loss, and say whether the rules should see a NaN for it.

        One rank may ask.
        """
        if self._controller.updates != self._updates_when_losses_stopped:
            self._updates_when_losses_stopped = self._controller.updates
            self._batches_without_loss = 0
        self._batches_without_loss += 1
        if self._batches_without_loss == 1:
            self._weights_were_nan = math.isnan(self._state.norm())
        return self._weights_were_nan or self._batches_without_loss > _MOST_BATCHES_WITHOUT_LOSS

    def _act_on_non_finite(self) -> None:
        self._handle.act_on_trouble(self._onset_of_non_finite(), True)

    def _onset_of_non_finite(self) -> int:
        onset = self._handle.trouble_since(weights_are_non_finite=True)
        return self._controller.updates if onset is None else onset

    def _recent_norm(self, store: SnapshotStore | None) -> float | None:
        """From before the last few updates, but not from the start."""
        if store is not None:
            return store.norm_before(self._unjudged_from())
        return self._sound_norm if self._has_judged else None

    def _unjudged_from(self) -> int:
        return max(self._controller.updates - self._handle.failed_in_a_row - _UPDATES_UNJUDGED, 0)

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        return true_on_any_rank(self._context.host.ranks(), flags)

    def _awaits_losses_after_jump(self) -> bool:
        """A save waits for the few losses that would show trouble."""
        ticks = self._handle.ticks
        if self._jump_tick is None:
            self._jump_tick = ticks
        if ticks == self._finish_tick:  # Under `Rollback`, `act_if_jumped` has judged them.
            return self._has_judged and not self._handle.rolls_back
        return ticks < self._jump_tick + _UPDATES_UNJUDGED + self._handle.failed_in_a_row
