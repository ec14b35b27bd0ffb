"""Taking the guard's snapshots as often, and keeping as many, as time and memory allow.

It looks at the run about once a second. At each look it reads what the ranks reported at the
last one, takes a snapshot if one is due, and sends a new report. So all ranks decide alike, and
none waits for its device.
"""

import math
import time
from fractions import Fraction
from typing import NamedTuple

from paceline._driver.hook import Context
from paceline._driver.hooks.losses import DeferredLosses
from paceline._driver.late_messages import LateMessages
from paceline._driver.losses import DEFAULT_PERIOD
from paceline._state.memory import (
    FEWEST_SNAPSHOTS,
    MemoryBudget,
    Need,
    Tightest,
    gather_needs,
    tightest_of,
)
from paceline._state.spacing import EARLY_UPDATES, Spacing
from paceline._state.store import Kept, SnapshotStore
from paceline._state.training_state import AnyTrainingState, Scope
from paceline._support.ranks import is_first, true_on_any_rank
from paceline._support.reporting import warn

# The first updates compile, so the pace is measured from the end of this many.
_WARM_UP_TICKS = 2
# A look takes up to a millisecond, most of it to read the machine's memory.
_SECONDS_BETWEEN_LOOKS = 1.0
# A copy from an accelerator cannot be timed without a wait. It is taken to run at PCIe 3's speed.
_MOST_BYTES_PER_SECOND = 1e10
# The time of a smaller snapshot is mostly noise, which would make small runs unrepeatable.
_LEAST_BYTES_TIMED = 1e7
# By then the optimizer has made its state, and the ranks have reported its true size.
_TICKS_TO_KNOW_SIZE = 2 * DEFAULT_PERIOD


class _Place(NamedTuple):
    updates: int
    step: int


class _Report(NamedTuple):
    """One rank's."""

    nbytes: float  # These two are a `Need`.
    room: float
    copy_seconds: float
    seconds_per_tick: float  # 0 while that is unknown.


class SnapshotTaker:
    """Every rank must make the same calls."""

    def __init__(self, context: Context, state: AnyTrainingState, losses: DeferredLosses) -> None:
        self.store = SnapshotStore(state, context.host.ranks)
        self.due_tick = context.handle.ticks  # Of the next look,
        self.due_step = math.inf  # unless the plan gets to this step first.
        self._losses = losses
        self._context = context
        self._handle = context.handle
        self._controller = context.controller
        self._host = context.host
        self._state = state
        self._settings = context.options.snapshot_settings
        self._spacing = Spacing(self._settings.every, self._controller.updates)
        self._messages = LateMessages(context.host)
        self._unconfirmed: Kept | None = None  # The snapshot that the report on its way is about.

        self._first_tick = self._handle.ticks
        self._latest = self._place()  # When a snapshot was last due, or was restored.
        self._updates_per_step = Fraction(1)
        self._length_by_deadline = math.inf

        self._budget = MemoryBudget(context.host.ranks(), self._settings.max_bytes)
        self._nbytes = 0  # Of one snapshot on this rank.
        self._room_expires = 0.0  # By `time.monotonic()`.
        self._promised_bytes = 0  # Room for two, which stays theirs when memory runs short.
        self._most_wanted = self._settings.count  # On this rank.
        self._most_kept = self._settings.count  # As all ranks have agreed.
        self._tightest = Tightest(None, Need(0, 0))
        self._fewest_warned_of = self._settings.count

        # A tick, and the clock's time then, less the time spent copying.
        self._pace_start: tuple[int, float] | None = None
        self._seconds_spent_copying = 0.0
        self._latest_copy_seconds = 0.0
        self._agreed_seconds_per_tick = 0.0

    def take_first(self) -> bool:
        """Copy weights that no update has harmed, and return whether there was room.

        A plan with `Rollback` is refused, unless two fit once the optimizer has made its state.
        """
        self._state.compare_ranks()
        self._nbytes = self._state.expected_nbytes()
        self._measure_room()
        self._tightest = tightest_of(gather_needs(self._host.ranks(), self._need()))
        self._most_kept = int(self._tightest.need.how_many_fit)
        updates = self._controller.updates
        if not self._handle.rolls_back:
            return self.store.take_first(updates)
        if self._most_kept < FEWEST_SNAPSHOTS or not self.store.take_first(updates):
            raise ValueError(self._refusal())
        return True

    def look(self, end_step: float) -> None:
        """Call it when it is due. `end_step` is where the plan ends, and may be infinite."""
        updates = self._controller.updates
        self._receive_reports()
        self._spacing.run_length = min(self._updates_until(end_step), self._length_by_deadline)
        is_due_by_updates = updates >= self._spacing.next_due(updates)
        is_due_by_steps = self._controller.step >= self.due_step
        if is_due_by_updates or is_due_by_steps or self.store.has_lost_latest:
            self._take(updates)
        self._send_report()

        ticks_to_snapshot = self._spacing.next_due(updates) - updates
        if self._needs_latest_losses(updates):
            ticks_to_snapshot -= 1
            if ticks_to_snapshot <= 0:
                self._losses.send_ahead()
        self.due_tick = self._handle.ticks + max(min(ticks_to_snapshot, self._ticks_to_look()), 1)
        if not self._context.counts_epochs_and_updates:
            self.due_step = self._latest.step + self._spacing.most_steps_behind(end_step)

    def note_rollback(self) -> None:
        self._spacing.note_rollback(self._controller.updates)
        self.due_step += self._controller.step - self._latest.step
        self._latest = self._place()

    def note_deadline(self, updates_left: float) -> None:
        self._length_by_deadline = self._controller.updates + max(updates_left, 0)

    def bytes_that_must_stay(self) -> int:
        """What `make_room` would not give up."""
        sizes = sorted(kept.nbytes for kept in self.store.kept)
        spare = [] if self.store.has_set_aside else sizes[:-FEWEST_SNAPSHOTS]
        return self.store.held_bytes - sum(spare)

    def make_room(self, most_held: float) -> None:
        """Give up snapshots, down to two, until they hold no more than this on any rank."""
        if self.store.has_set_aside:
            return
        self._receive_reports()
        while len(self.store.kept) > FEWEST_SNAPSHOTS:
            if not true_on_any_rank(self._host.ranks(), [self.store.held_bytes > most_held])[0]:
                return
            self.store.keep_at_most(len(self.store.kept) - 1)

    # Taking one.

    def _take(self, updates: int) -> None:
        is_early = self._spacing.is_early(updates)
        self._spacing.note_snapshot(updates)
        self._latest = self._place()
        replaced = None
        if self.store.kept[-1].is_flawed:
            replaced = -1
        elif len(self.store.kept) >= self._most_kept:
            self._warn_if_fewer_are_kept()
            replaced = self._index_to_give_up(updates)
            if replaced is None:
                return

        reused_bytes = 0 if replaced is None else self.store.kept[replaced].nbytes
        start = time.monotonic()
        kept = self.store.take(updates, is_early, replaced)
        seconds = time.monotonic() - start
        self._seconds_spent_copying += seconds
        if kept.nbytes == reused_bytes:  # New memory is slow, but only once, whatever the spacing.
            self._latest_copy_seconds = seconds
        self._unconfirmed = kept
        if kept.snapshot is None:
            self._note_lack_of_memory()
        elif kept.nbytes != self._nbytes:
            self._nbytes = kept.nbytes
            self._measure_room()

    def _note_lack_of_memory(self) -> None:
        """A limit that cannot be read may have been met, so later ones take an old one's memory."""
        warn("There was no memory for a snapshot, so a rollback would go further back")
        self._most_wanted = max(len(self.store.kept) - 1, FEWEST_SNAPSHOTS)
        self._nbytes = self._state.nbytes(Scope.LEARNED, split=True)
        self._measure_room()

    def _index_to_give_up(self, updates: int) -> int | None:
        """The latest snapshot from before a suspected rise stays, as does one yet to be tried."""
        onset = self._handle.onset_to_try_later
        if onset is None:
            onset = self._handle.trouble_since(unshared=self._losses.receive_what_has_arrived())
        needed = None if onset is None else self.store.index_before(onset)
        period = self._context.loss_period
        return self._spacing.index_to_give_up(self.store.kept, updates, period, needed)

    def _needs_latest_losses(self, updates: int) -> bool:
        """Whether to fetch them, an update ahead, for the choice of the snapshot to give up."""
        is_full = len(self.store.kept) >= self._most_kept
        period = self._context.loss_period
        return is_full and period > 1 and self._spacing.is_close(updates, period)

    def _place(self) -> _Place:
        return _Place(self._controller.updates, self._controller.step)

    def _updates_until(self, end_step: float) -> float:
        """From the run's start, at the latest pace. A step may count epochs or tokens."""
        if self._context.counts_epochs_and_updates:
            return end_step * self._host.updates_per_epoch
        steps = self._controller.step - self._latest.step
        updates = self._controller.updates - self._latest.updates
        if steps > 0 and updates > 0:
            self._updates_per_step = Fraction(updates, steps)
        return end_step * self._updates_per_step.numerator / self._updates_per_step.denominator

    def _ticks_to_look(self) -> int:
        ticks_done = self._handle.ticks - self._first_tick
        for ticks in _WARM_UP_TICKS, EARLY_UPDATES[0]:  # The first pace is from between these.
            if ticks_done < ticks:
                return ticks - ticks_done
        if self._unconfirmed is not None or not self._agreed_seconds_per_tick:
            return DEFAULT_PERIOD
        return max(int(_SECONDS_BETWEEN_LOOKS / self._agreed_seconds_per_tick), DEFAULT_PERIOD)

    # Reports.

    def _send_report(self) -> None:
        copy_seconds = self._nbytes / _MOST_BYTES_PER_SECOND
        if self._nbytes >= _LEAST_BYTES_TIMED:
            copy_seconds = max(copy_seconds, self._latest_copy_seconds)
        if time.monotonic() >= self._room_expires:
            self._measure_room()
        report = _Report(*self._need(), copy_seconds, self._measure_pace())
        self._messages.send(report, 0.0 if self._unconfirmed is None else self._unconfirmed.flaw)

    def _receive_reports(self) -> None:
        messages = self._messages.receive()
        if messages is None:
            return
        reports = [_Report(*values) for values in messages.by_rank]
        if messages.is_flagged and self._unconfirmed is not None:
            self.store.note_flaw(self._unconfirmed)
            self._state.compare_ranks()
        self._unconfirmed = None

        self._tightest = tightest_of([Need(report.nbytes, report.room) for report in reports])
        count = int(self._tightest.need.how_many_fit)
        has_just_begun = self._handle.ticks - self._first_tick <= _TICKS_TO_KNOW_SIZE
        if count < FEWEST_SNAPSHOTS and has_just_begun:
            raise ValueError(self._refusal())
        self._most_kept = max(count, FEWEST_SNAPSHOTS)
        self.store.keep_at_most(self._most_kept)

        self._agreed_seconds_per_tick = max(report.seconds_per_tick for report in reports)
        if self._agreed_seconds_per_tick:
            copy_seconds = max(report.copy_seconds for report in reports)
            self._spacing.note_cost(copy_seconds / self._agreed_seconds_per_tick)

    def _measure_pace(self) -> float:
        ticks = self._handle.ticks
        training_time = time.monotonic() - self._seconds_spent_copying
        if self._pace_start is None:
            if ticks >= self._first_tick + _WARM_UP_TICKS:
                self._pace_start = (ticks, training_time)
            return 0.0
        start_tick, start_time = self._pace_start
        return (training_time - start_time) / (ticks - start_tick)

    def _measure_room(self) -> None:
        """It also sets the store's limit."""
        budget = self._budget.bytes_for_snapshots(self._nbytes, self.store.held_bytes)
        if budget >= FEWEST_SNAPSHOTS * self._nbytes:
            self._promised_bytes = max(self._promised_bytes, FEWEST_SNAPSHOTS * self._nbytes)
        self.store.most_bytes = max(budget, self._promised_bytes)
        self._room_expires = time.monotonic() + _SECONDS_BETWEEN_LOOKS / 2

    def _need(self) -> Need:
        """The room is less what any older snapshot takes beyond the size of a new one."""
        size = max(self._nbytes, 1)
        excess = sum(max(kept.nbytes - size, 0) for kept in self.store.kept)
        return Need(size, min(self.store.most_bytes - excess, self._most_wanted * size))

    # Telling the user.

    def _warn_if_fewer_are_kept(self) -> None:
        if self._most_kept >= self._fewest_warned_of:
            return
        self._fewest_warned_of = self._most_kept
        # With room for under two, `_note_lack_of_memory` gives the warning.
        has_room = self._tightest.need.how_many_fit >= FEWEST_SNAPSHOTS
        if has_room and is_first(self._host.ranks()):
            warn(
                f"{self._tightest}, so only {self._most_kept} of {self._settings.count} "
                "are kept, and they reach less far back. To change that, pass "
                "snapshots=Snapshots(max_bytes=...)"
            )

    def _refusal(self) -> str:
        skip = "optax.apply_if_finite" if self._host.program_may_drop else "skip_non_finite=True"
        return (
            "Rollback cannot work, since it needs room for two snapshots on every rank. "
            f"{self._tightest}. Give the job more memory, or pass snapshots="
            f"Snapshots(max_bytes=...). Or guard it with no snapshots, by {skip} and "
            "Rule(Divergence(), Stop())"
        )
