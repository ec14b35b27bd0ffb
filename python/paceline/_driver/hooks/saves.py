"""Judging whether the weights are sound enough for their checkpoint to replace an earlier one."""

import math

from paceline._driver.hook import Context, Hook, Restoration
from paceline._driver.host import UPDATES_UNJUDGED, Weights, is_jump
from paceline._driver.ranks import any_over
from paceline._driver.state import State
from paceline.snapshots import Snapshots


class Saves(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self.can_hold = self._handle.watches_for_trouble or self._handle.rolls_back
        self._weights: Weights | None = None
        self._must_begin = False
        self._sound_norm = 0.0
        self._jump_seen_at: int | None = None

    @property
    def restoration(self) -> Restoration | None:
        return self._context.restoration

    @property
    def was_just_restored(self) -> bool:
        return self.restoration is not None and self.restoration.ticks == self._handle.ticks

    def begin(self) -> None:
        self._must_begin = self.can_hold and self._host.restorer == "host"

    def step(self) -> None:
        if self._must_begin and not self._host.is_mid_update:
            self._must_begin = False
            self._weights = self._host.weights(
                (self._context.options.snapshots or Snapshots()).also
            )
            self._sound_norm = self._weights.norm()

    def check(self) -> bool:
        """Every rank must call it. Weights that are not finite set the plan's rule off at once."""
        if not self.can_hold or self.was_just_restored:
            return True
        onset, ranks = self._handle.trouble_since(), self._host.ranks()
        if self._weights is None:
            return onset is None
        norm = self._weights.norm()
        has_jumped = is_jump(self._sound_norm, norm)
        is_non_finite, has_jumped = any_over(ranks, math.isnan(norm), has_jumped)
        if is_non_finite:
            self._handle.act_on_trouble(self._controller.updates if onset is None else onset, True)
        if is_non_finite or onset is not None or (has_jumped and self._awaits_losses()):
            return False
        self._sound_norm, self._jump_seen_at = norm, None
        return True

    def _awaits_losses(self) -> bool:
        """After a jump, a save waits for the few losses in which a detector would see trouble."""
        ticks, restored = self._handle.ticks, self.restoration
        if self._jump_seen_at is None or (restored and restored.ticks >= self._jump_seen_at):
            self._jump_seen_at = ticks
        is_last = self._context.finished_at == ticks
        return not is_last and ticks < self._jump_seen_at + UPDATES_UNJUDGED
