"""Checking, copying and restoring the weights, as the controller's guard decides.

cpp/src/control/controller_guard.cpp has the decisions.
"""

import contextlib
import enum
import math
from collections.abc import Iterator

from paceline._driver.hook import Context, Hook, Restoration
from paceline._driver.hooks.held_saves import HeldSaves
from paceline._driver.hooks.last_look import LastLook
from paceline._driver.hooks.losses import DeferredLosses
from paceline._driver.hooks.snapshot_taker import SnapshotTaker
from paceline._driver.hooks.weight_checks import WeightChecks
from paceline._driver.stored import State
from paceline._state.memory import MemoryBudget, Need, gather_needs, tightest_of
from paceline._state.store import SnapshotStore
from paceline._state.training_state import AnyTrainingState
from paceline._support.ranks import Ranks, all_gather, is_first
from paceline._support.reporting import logger, warn

_EARLIER_WEIGHTS_SAVED = (
    "step %d: the run may be in trouble, so this save gets earlier weights than those in the model"
)


class Task(enum.IntEnum):
    """The core's `GuardTask`."""

    NONE = 0
    CHECK_WEIGHTS = 1
    TRY_OLD_WEIGHTS = 2
    RETURN_TO_CURRENT = 3
    KEEP_OLD_WEIGHTS = 4


class Guard(Hook):
    def __init__(self, context: Context, saved: State, losses: DeferredLosses) -> None:
        super().__init__(context, saved)
        self.rolls_back = self._handle.rolls_back
        self.is_on = self.rolls_back or self._handle.watches_for_trouble
        self.saves = HeldSaves()
        self.checks: WeightChecks | None = None  # None if the host cannot reach the weights.

        self._losses = losses
        self._state: AnyTrainingState | None = None
        self._taker: SnapshotTaker | None = None  # None while no snapshot is needed.
        self._last_look = LastLook(context)
        # The weights cannot be reached in the middle of an update, so these wait for `on_wake`.
        self._must_begin = False
        self._must_finish = False
        self._has_warned_of_ruin = False

        if self.rolls_back:
            self._host.check_rollback()

    @property
    def _store(self) -> SnapshotStore | None:
        return None if self._taker is None else self._taker.store

    def on_start(self) -> None:
        self._tell_search(can_restore=self.rolls_back)
        self._tell_weights_are_out_of_reach()

    def on_begin(self) -> None:
        needs_weights = self.is_on or self._handle.is_searching
        self._must_begin = needs_weights and self._host.restorer == "host"

    def on_replaced(self) -> None:
        if self._store is not None:
            self.on_begin()

    def on_epoch_end(self) -> None:
        self._last_look.measure_pace()

    def on_finish(self) -> None:
        self._must_finish = self.is_on
        if self.checks is not None:
            self.checks.note_finish()

    def on_wake(self) -> None:
        if self._host.is_mid_update:
            return
        if self._must_begin:
            self._begin()
        if self._handle.is_on_trial:
            self._losses.flush()
        self._carry_out_decisions()
        if self._must_finish:
            self._finish()
        if self.rolls_back:
            self._last_look.follow_plan()
        if self._taker is not None:
            self._plan_ahead(self._taker)
        if self._handle.is_on_trial:
            self.due_tick = self._handle.ticks + 1

    def on_close(self) -> None:
        self._free_snapshots()
        self.due_tick = math.inf
        self.due_step = math.inf
        self._tell_weights_are_out_of_reach()
        if self._state is not None:
            self._state.close()

    # The start and the end.

    def _begin(self) -> None:
        self._must_begin = False
        self.on_close()
        self._state = self._host.training_state(self._context.options.snapshot_settings.also)
        checks = WeightChecks(self._context, self._state) if self.is_on else None
        needs_snapshots = self.rolls_back or self._handle.is_searching
        if needs_snapshots and self._host.why_it_cannot_restore() is None:
            taker = SnapshotTaker(self._context, self._state, self._losses)
            if taker.take_first():
                self._taker = taker
                self._tell_search(can_restore=True)
        if checks is not None:
            self.checks = checks
            may_drop = self._context.drops_updates or self._host.program_may_drop
            self._handle.set_host_abilities(True, may_drop, self._host.updates_at_a_time)
        self._last_look = LastLook(self._context)

    def _free_snapshots(self) -> None:
        if self._taker is not None and self._state is not None:
            self._taker.store.kept.clear()
            self._taker = None
            self._state.release_memory()

    def _tell_weights_are_out_of_reach(self) -> None:
        """The controller then asks for no check and no trial, and each rule acts at once."""
        self._handle.set_host_abilities(False, False, 1)

    def _tell_search(self, *, can_restore: bool) -> None:
        """If `auto` finds no fall, it goes back to the first weights and the optimizer's rate."""
        if self._handle.is_searching:
            self._handle.set_search_fallback(can_restore, self._context.run.known_lr)

    def _finish(self) -> None:
        """No loss will come to confirm what is suspected, or to show the last update's harm."""
        self._must_finish = False
        self.saves.agree_on_those_held_alone(self._host.ranks())
        if not self.rolls_back:
            self._warn_if_ruined()
            return
        if self.has_just_restored:
            return
        if self.checks is not None:
            self.checks.act_if_non_finite()
        self._handle.settle()
        self._carry_out_decisions()
        if self.checks is not None and self._store is not None and not self.has_just_restored:
            self.checks.act_if_jumped(self._store)
            self._carry_out_decisions()

    def _warn_if_ruined(self) -> None:
        if self.checks is None or self._has_warned_of_ruin or not self.checks.are_non_finite():
            return
        self._has_warned_of_ruin = True
        onset = self._handle.trouble_since(weights_are_non_finite=True)
        if is_first(self._host.ranks()):
            advice = self.saves.advice_on_sound_checkpoint(onset)
            warn(f"The run ends at step {self._controller.step} with NaN weights. {advice}")

    # Rollbacks and trials.

    @property
    def has_just_restored(self) -> bool:
        return self._context.restoration_at_this_tick() is not None

    def _carry_out_decisions(self) -> None:
        while True:
            if self._taker is not None:
                self._roll_back_if_asked(self._taker)
            task = self._handle.guard_task
            if task == Task.NONE or (task == Task.TRY_OLD_WEIGHTS and self._host.may_evaluate_next):
                return
            self._do(Task(task))

    def _do(self, task: Task) -> None:
        assert self.checks is not None
        if task is Task.CHECK_WEIGHTS:
            self._handle.weights_checked(not self.checks.are_non_finite())
            return
        assert self._store is not None
        if task is Task.TRY_OLD_WEIGHTS:
            self._try_old_weights(self._store, self.checks)
            return
        if task is Task.RETURN_TO_CURRENT:
            self._store.restore_set_aside()
            self.saves.agree_on_those_held_alone(self._host.ranks())
        self._handle.trial_weights_settled()

    def _try_old_weights(self, store: SnapshotStore, checks: WeightChecks) -> None:
        self._losses.flush()  # The trial needs the current weights' very last losses.
        checks.act_if_non_finite()
        onset = self._handle.trial_onset
        if onset is None:  # Those losses, or the weights, have settled it.
            return
        logger.info("step %d: trying weights from before update %d", self._controller.step, onset)
        old = store.set_aside_and_restore_before(onset)
        if old is None:
            self._handle.old_weights_restored(None)
        else:
            # Early weights take the place of the first ones, and so are tried on the same terms.
            # On a trained model's terms they would lose at a rate that is far too high.
            self._handle.old_weights_restored(0 if old.is_early else old.updates)

    def _roll_back_if_asked(self, taker: SnapshotTaker) -> None:
        onset = self._controller.take_rollback()
        if onset is None:
            return
        if self._handle.guard_task == Task.KEEP_OLD_WEIGHTS:
            back_to = taker.store.keep_weights_on_trial(onset)
        else:
            back_to = taker.store.restore_before(onset)
        taker.note_rollback()
        self._handle.rollback_done(back_to)
        self._context.latest_restoration = Restoration(self._handle.ticks, back_to)
        self.saves.agree_on_those_held_alone(self._host.ranks())
        self.saves.hold_those_made_since(onset)
        if self.checks is not None:
            self.checks.note_rollback()

    def _plan_ahead(self, taker: SnapshotTaker) -> None:
        """Take a snapshot or a last look if one is due, and set when this hook is next due."""
        ticks = self._handle.ticks
        self.due_step = math.inf
        if not self.rolls_back or self._controller.stopped:
            self.due_tick = math.inf
            if not self.rolls_back and not self._handle.is_searching:
                self._free_snapshots()  # `auto` has found its peak, and will not go back.
            return
        if ticks >= self._last_look.due_tick:
            self._last_look.look(self._losses)
            self._carry_out_decisions()
        if self._handle.is_on_trial:
            return
        if ticks >= taker.due_tick or self._controller.step >= taker.due_step:
            taker.look(self._last_look.end_step)
            if self._context.options.unit == "step":  # In mid-epoch, the pace would seem too slow.
                self._last_look.measure_pace()
        self.due_tick = min(taker.due_tick, self._last_look.due_tick)
        self.due_step = taker.due_step

    def note_deadline(self, updates_left: float) -> None:
        """It may open a trial. All ranks must call it at one tick, with the same estimate."""
        if self.rolls_back and self._taker is not None and not self._controller.stopped:
            self._taker.note_deadline(updates_left)
            self._last_look.look_if_near_deadline(self._losses, updates_left)

    def make_room_for_branch(self, nbytes: int) -> float:
        """Give up spare snapshots if need be, or raise ValueError. Every rank must call it.

        Returns the bytes that are then left, for a branch of the branch.
        """
        ranks = self._host.ranks()
        held = 0 if self._store is None else self._store.held_bytes
        budget = MemoryBudget(ranks, self._context.options.snapshot_settings.max_bytes)
        most_bytes = budget.most_bytes(held)
        room = most_bytes - (0 if self._taker is None else self._taker.bytes_that_must_stay())
        tightest = tightest_of(gather_needs(ranks, Need(nbytes, max(room, 0))))
        if tightest.need.how_many_fit < 1:
            raise ValueError(
                f"branch: there is no room for its copy of the run. {tightest}. Give the job more "
                "memory, pass snapshots=Snapshots(max_bytes=...), or branch from a checkpoint"
            )
        if self._taker is None:
            return room - nbytes
        self._taker.make_room(most_bytes - nbytes)
        return most_bytes - nbytes - self._taker.store.held_bytes

    # Saves.

    def are_weights_sound(self) -> bool:
        """Whether a checkpoint of them may replace an earlier one. Every rank must call it.

        Weights that are not finite set the plan's rule off at once.
        """
        if not self.is_on:
            return True
        self.saves.agree_on_those_held_alone(self._host.ranks())
        if self.has_just_restored:
            return True
        if self.checks is None:
            return self._handle.trouble_since() is None
        return self.checks.are_sound()

    @contextlib.contextmanager
    def weights_for_urgent_save(self, *, is_alone: bool) -> Iterator[bool]:
        """In this block the model holds sound weights, unless it gives False.

        It makes no decision, so the run goes on as it would have. With `is_alone` it makes no
        collective either.
        """
        self._losses.collect()
        onset = self._likely_harm_since(None if is_alone else self._host.ranks())
        store = self._store
        is_on_trial = store is not None and store.has_set_aside
        if onset is None and not is_on_trial:
            yield True
        elif store is None or self.checks is None or not self.rolls_back:
            yield False
        else:
            with store.restored_for_a_while(onset, is_alone=is_alone) as is_restored:
                # The weights on trial are themselves from before the trouble.
                may_save = is_restored or (
                    is_on_trial and is_alone and not self.checks.are_non_finite_on_this_rank()
                )
                if may_save and is_first(self._host.ranks()):
                    logger.warning(_EARLIER_WEIGHTS_SAVED, self._controller.step)
                yield may_save

    def _likely_harm_since(self, ranks: Ranks | None) -> int | None:
        """The earliest onset that any of these ranks sees."""
        if self.checks is None:
            onset = self._handle.trouble_since()
        else:
            onset = self.checks.harm_on_this_rank_since(self._store)
        earliest = min(all_gather(ranks, math.inf if onset is None else onset))
        return None if earliest == math.inf else int(earliest)
