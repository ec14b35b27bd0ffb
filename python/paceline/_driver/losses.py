"""Bringing losses to the rules late, so that the host never waits for the device.

A period's losses collect in slots on their device. At the period's end they are summed across the
ranks and started on their way, and they are read a period later, when they have long arrived. The
controller knows which update each belongs to; this only moves the slots' values.
"""

from collections.abc import Callable, Sequence

from paceline._driver.hook import DEFAULT_PERIOD, Context, Hook
from paceline._driver.host import LossBuffer
from paceline._driver.options import MAX_PERIOD
from paceline._driver.plans import LOSS
from paceline._driver.ranks import Ranks, check_steps, one_hot
from paceline._driver.state import State, field
from paceline._support.arguments import checked_whole
from paceline._support.weak import weakly

_Read = Callable[[], Sequence[float | None]]


class DeferredLosses(Hook):
    name = "period"

    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        period = field(saved, self.name, int) if self.name in saved else 0
        self._saved_period = checked_whole("state: period", period, 0, MAX_PERIOD)
        self._watches_loss = LOSS in self._controller.metrics
        self._ranks: Ranks | None = None  # Those that the losses are averaged over.
        self._losses: LossBuffer | None = None
        self._skips: LossBuffer | None = None
        self._on_their_way: tuple[_Read | None, _Read | None] = None, None

    def start(self) -> None:
        self._context.stepper.prepare_with(weakly(self._prepare))
        if not self._handle.has_deferred:
            return
        # The saved period keeps a resume exact, unless the run has become much shorter.
        default = self._default_period(self._controller.step // max(self._controller.updates, 1))
        kept = self._saved_period if self._saved_period < 2 * default else 0
        period = self._context.options.sync_every or kept or default
        self._handle.align(period if self._host.defers_losses else 1)
        if self._host.defers_losses and period > 1:
            self._context.period = period
        else:
            self._handle.deliver()

    def step(self) -> None:
        if (ticks := self._handle.ticks) >= self.due:
            self.due = ticks + self._context.period
            self._exchange()
            if self._context.period == 1:
                self._deliver()

    def replaced(self) -> None:
        self._context.stepper.prepare_with(weakly(self._prepare))

    def finish(self) -> None:
        if self._handle.has_deferred:
            self._exchange()
            self._deliver()

    def state(self) -> int:
        self.collect()
        return self._context.period if self._handle.has_deferred else 0

    def collect(self) -> None:
        """Give the controller every loss that is in a slot. It makes no collective."""
        self._receive()
        losses, skips = (each.drain() if each else None for each in (self._losses, self._skips))
        self._handle.fill(False, losses, skips, False)

    def share(self) -> None:
        """As `collect`, but with the means over the ranks, which must all call it."""
        self.collect()
        if self._handle.has_deferred and (ranks := self._ranks_now()) is not None:
            sums = ranks.all_reduce_sum(self._message(ranks))
            self._handle.fill(False, self._means_in(sums), None, True)

    def _prepare(self, loss: object, by: int, skipped: object) -> None:
        """Called before the first update, and again if the losses' device or the ranks change."""
        context, host = self._context, self._host
        self.collect()
        self._ranks = self._ranks_now()
        has_skips = not isinstance(skipped, bool)
        arrays = [loss] * self._watches_loss + [skipped] * has_skips
        sync_every = context.options.sync_every
        would_wait = any(map(host.is_on_device, arrays)) if sync_every is None else sync_every > 1
        if not context.period and host.defers_losses and (self._ranks or (arrays and would_wait)):
            context.period = sync_every or self._default_period(by)
        period = context.period
        self._losses = host.loss_buffer(period, self._ranks, loss) if period else None
        self._skips = host.loss_buffer(period, None, skipped) if period and has_skips else None
        losses, skips = (each.slots if each else () for each in (self._losses, self._skips))
        expects_cpu = self._losses.is_on_cpu if self._losses else sync_every is None
        context.stepper.set_slots(period, losses, skips, expects_cpu and self._needs(loss, skipped))
        if period:
            self.due = self._handle.ticks // period * period + period
        context.stepper.wake_at(0, 0, 0)

    def _needs(self, loss: object, skipped: object) -> bool:
        """Whether a later value from an accelerator would call for other buffers."""
        return self._watches_loss or not self._host.is_on_device(skipped)

    def _default_period(self, by: int) -> int:
        """A short run of `auto` cannot wait long for its losses. Its limit is in steps."""
        limit = self._handle.longest_period
        return DEFAULT_PERIOD if limit is None else min(max(limit // (by or 1), 1), DEFAULT_PERIOD)

    def _ranks_now(self) -> Ranks | None:
        return self._host.ranks() if self._watches_loss and self._host.defers_losses else None

    def _exchange(self) -> None:
        """Feed the rules with the last period's losses, and send this period's."""
        if self._losses is None or self._ranks is not self._ranks_now():
            self._prepare(None, 1, False)
        message = None if self._ranks is None else self._message(self._ranks)
        self._deliver()
        self._on_their_way = (
            self._losses.send(message) if self._losses and self._watches_loss else None,
            self._skips.send() if self._skips else None,
        )

    def _deliver(self) -> None:
        self._receive()
        self._handle.deliver()

    def _receive(self) -> None:
        (read_losses, read_skips), self._on_their_way = self._on_their_way, (None, None)
        losses, are_sums = read_losses and read_losses(), self._ranks is not None
        if losses is not None and are_sums:
            losses = self._means_in(losses)
        self._handle.fill(True, losses, read_skips and read_skips(), are_sums)

    def _message(self, ranks: Ranks) -> list[float]:
        """For each slot a loss that is on the host, then whether it has a loss, then the step."""
        numbers, counts = [0.0] * self._context.period, [0.0] * self._context.period
        for slot, loss in self._handle.unsent():
            counts[slot] = float(loss is not None)
            numbers[slot] = loss if isinstance(loss, float) else 0.0
        return numbers + counts + one_hot(ranks, self._controller.step)

    def _means_in(self, sums: Sequence[float | None]) -> list[float | None]:
        period, numbers = self._context.period, [each or 0.0 for each in sums]
        check_steps(numbers[2 * period :])
        pairs = zip(numbers[:period], numbers[period:], strict=False)
        return [total / count if count else None for total, count in pairs]
