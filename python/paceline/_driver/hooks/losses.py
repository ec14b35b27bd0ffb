"""Bringing losses to the rules late, so that the host never waits for the device.

A period's losses collect in slots on their device. At the period's end they are summed across the
ranks and started on their way, and they are read a period later, when they have long arrived. The
controller knows which update each belongs to; this hook only moves the slots' values.
"""

from collections.abc import Callable, Sequence

from paceline._driver.hook import Context, Hook
from paceline._driver.losses import DEFAULT_PERIOD, LossBuffer
from paceline._driver.options import MAX_PERIOD
from paceline._driver.plans import LOSS
from paceline._driver.stored import State, field
from paceline._support.arguments import checked_whole
from paceline._support.ranks import Ranks, check_same_step, one_hot
from paceline._support.weak import weakly


class DeferredLosses(Hook):
    name = "period"  # What it saves is the period, or 0 if no loss is waiting.

    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        saved_period = field(saved, self.name, int) if self.name in saved else 0
        self._saved_period = checked_whole("state: period", saved_period, 0, MAX_PERIOD)
        self._watches_loss = LOSS in self._controller.metrics
        # The slots of the losses come first, and then those of the counts of dropped updates.
        self._has_slots = self._watches_loss or context.drops_updates
        self._ranks: Ranks | None = None  # Those that the losses are averaged over.
        self._losses: LossBuffer | None = None
        self._skips: LossBuffer | None = None  # For a fused optimizer's flags of skipped updates.
        # What reads the last period's values, while they are on their way.
        self._read_losses: Callable[[], list[float]] | None = None
        self._read_skips: Callable[[], list[float]] | None = None
        self._sent_tick = -1
        self._previous_sent_tick = -1
        self._slots_sent_ahead: int | None = None  # None if a whole period was sent.

    def on_start(self) -> None:
        self._context.stepper.prepare_with(weakly(self._prepare_slots))
        if not self._handle.has_deferred:
            return
        # A state was loaded with losses that the rules have yet to see.
        period = self._period_after_resume() if self._host.defers_losses else 1
        self._handle.align(period)
        if period > 1:
            self._context.loss_period = period
        else:
            self._handle.deliver()

    def on_wake(self) -> None:
        ticks = self._handle.ticks
        if ticks < self.due_tick:
            return
        self.due_tick = ticks + self._context.loss_period
        self._deliver_and_send()
        if self._context.loss_period == 1:
            self._deliver()

    def on_replaced(self) -> None:
        self._sent_tick = -1
        self._previous_sent_tick = -1
        self._context.stepper.prepare_with(weakly(self._prepare_slots))

    def on_finish(self) -> None:
        self.flush()

    def flush(self) -> None:
        """Feed the rules with every loss now. All ranks must call it."""
        if self._handle.has_deferred:
            self._deliver_and_send()
            self._deliver()

    def state(self) -> int:
        self.collect()
        return self._context.loss_period if self._handle.has_deferred else 0

    def share(self) -> None:
        """Give the controller each waiting loss as its mean over the ranks. All must call it."""
        self.collect()
        ranks = self._current_ranks()
        if ranks is not None and self._handle.has_deferred:
            sums = ranks.all_reduce_sum(self._message(ranks))
            self._fill(self._means_in(sums), None, were_sent=False, are_means=True)

    def send_ahead(self) -> None:
        """As `share`, with no wait: `receive_what_has_arrived` completes it at a later update."""
        slots = [slot for slot, _, _ in self._handle.unsent()]
        if slots and self._sent_tick < self._handle.ticks:
            self._send(self._receive_and_make_message())
            self._slots_sent_ahead = max(slots) + 1

    def receive_what_has_arrived(self) -> int:
        """Returns how many of the latest updates' losses the ranks have yet to share."""
        ticks = self._handle.ticks
        if self._sent_tick == ticks:
            return ticks - self._previous_sent_tick
        self._receive()
        return ticks - self._sent_tick

    def collect(self) -> None:
        """Give the controller every value that is on its way or in a slot, with no collective."""
        self._receive()
        losses = None if self._losses is None else self._losses.drain()
        skips = None if self._skips is None else self._skips.drain()
        self._fill(losses, skips, were_sent=False, are_means=False)

    def _fill(
        self,
        values: Sequence[float | None] | None,
        skips: Sequence[float] | None,
        *,
        were_sent: bool,
        are_means: bool,
        slot_count: int | None = None,
    ) -> None:
        """With a `slot_count`, only the period's first slots are filled."""
        period = self._context.loss_period
        count = period if slot_count is None else slot_count
        losses = None if values is None else values[:count]
        drops = None if values is None else values[period : period + count]
        skips = None if skips is None else skips[:count]
        self._handle.fill(losses, drops, skips, were_sent=were_sent, are_means=are_means)

    def _prepare_slots(self, loss: object, by: int, skipped: object, drops: object) -> None:
        """The compiled step calls this before its first update, and if devices or ranks change."""
        context = self._context
        self.collect()
        self._ranks = self._current_ranks()
        has_skip_array = not isinstance(skipped, bool)
        if not context.loss_period and self._should_defer(loss, skipped, drops):
            context.loss_period = context.options.sync_every or self._default_period(by)

        period = context.loss_period
        self._losses = None
        self._skips = None
        # If it expects the CPU, the compiled step calls this again when a value is elsewhere.
        expects_cpu = context.options.sync_every is None
        if period:
            like = drops if self._host.is_on_device(drops) else loss
            self._losses = self._host.loss_buffer(self._slot_count(), self._ranks, like)
            if has_skip_array:
                self._skips = self._host.loss_buffer(period, None, skipped)
            expects_cpu = self._losses.is_on_cpu
            self.due_tick = (self._handle.ticks // period + 1) * period
        if not self._watches_loss and self._host.is_on_device(skipped):
            # No rule reads the loss, and the flags of skips have their buffer on the device. So a
            # tensor there must not have the slots prepared again.
            expects_cpu = False
        slots = _slots_of(self._losses)
        context.stepper.set_slots(
            period, slots[:period], slots[period:], _slots_of(self._skips), expects_cpu
        )
        context.stepper.wake_at(0, 0, 0)

    def _slot_count(self) -> int:
        return self._context.loss_period * (2 if self._context.drops_updates else 1)

    def _should_defer(self, loss: object, skipped: object, drops: object) -> bool:
        if not self._host.defers_losses:
            return False
        if self._ranks is not None:
            return True
        values = [loss] if self._watches_loss else []
        if not isinstance(skipped, bool):
            values.append(skipped)
        if drops is not None:
            values.append(drops)
        sync_every = self._context.options.sync_every
        if sync_every is None:
            return any(self._host.is_on_device(value) for value in values)
        return bool(values) and sync_every > 1

    def _default_period(self, steps_per_update: int) -> int:
        """A short run of `auto` cannot wait long for its losses. Its limit is in steps."""
        limit = self._handle.longest_period
        if limit is None:
            return DEFAULT_PERIOD
        return min(max(limit // (steps_per_update or 1), 1), DEFAULT_PERIOD)

    def _period_after_resume(self) -> int:
        """The saved period keeps a resume exact, unless the run has become much shorter."""
        if self._context.options.sync_every is not None:
            return self._context.options.sync_every
        default = self._default_period(self._controller.step // max(self._controller.updates, 1))
        return self._saved_period if 0 < self._saved_period < 2 * default else default

    def _current_ranks(self) -> Ranks | None:
        return self._host.ranks() if self._has_slots and self._host.defers_losses else None

    def _deliver_and_send(self) -> None:
        """Feed the rules with the last period's losses, and start this period's on their way."""
        message = self._receive_and_make_message()
        self._handle.deliver()
        self._send(message)

    def _receive_and_make_message(self) -> list[float] | None:
        if self._losses is None or self._ranks is not self._current_ranks():
            self._prepare_slots(None, 1, False, None)
        self._receive()
        return None if self._ranks is None else self._message(self._ranks)

    def _send(self, message: list[float] | None) -> None:
        if self._sent_tick != self._handle.ticks:
            self._previous_sent_tick = self._sent_tick
            self._sent_tick = self._handle.ticks
        if self._losses is not None and self._has_slots:
            self._read_losses = self._losses.send(message)
        if self._skips is not None:
            self._read_skips = self._skips.send()

    def _deliver(self) -> None:
        self._receive()
        self._handle.deliver()

    def _receive(self) -> None:
        """Give the controller the values that were sent. The rules see them at `deliver`."""
        read_losses = self._read_losses
        read_skips = self._read_skips
        self._read_losses = None
        self._read_skips = None
        are_means = self._ranks is not None
        losses: Sequence[float | None] | None = None
        if read_losses is not None:
            losses = self._means_in(read_losses()) if are_means else read_losses()
        skips = None if read_skips is None else read_skips()
        ahead = self._slots_sent_ahead
        self._slots_sent_ahead = None
        self._fill(losses, skips, were_sent=ahead is None, are_means=are_means, slot_count=ahead)

    def _message(self, ranks: Ranks) -> list[float]:
        """What is summed over the ranks, in three parts.

        For each slot, its value if that is already on the host. For each loss's slot, 1 if this
        rank has a loss for it. And each rank's step.
        """
        period = self._context.loss_period
        values = [0.0] * self._slot_count()
        counts = [0.0] * period
        for slot, loss, drops in self._handle.unsent():
            counts[slot] = float(loss is not None)
            values[slot] = loss if isinstance(loss, float) else 0.0
            if self._context.drops_updates:
                values[period + slot] = float(drops)
        return values + counts + one_hot(ranks, self._controller.step)

    def _means_in(self, sums: Sequence[float]) -> list[float | None]:
        """Each slot's mean value, from the sum of the ranks' messages."""
        period = self._context.loss_period
        slot_count = self._slot_count()
        counts = sums[slot_count : slot_count + period]
        steps = sums[slot_count + period :]
        check_same_step(steps)
        losses = [
            total / count if count else None
            for total, count in zip(sums[:period], counts, strict=True)
        ]
        return losses + [total / len(steps) for total in sums[period:slot_count]]


def _slots_of(buffer: LossBuffer | None) -> tuple[Callable[[object], object], ...]:
    return () if buffer is None else buffer.slots
