"""Losses that reach the rules late, so that the host never waits for the device.

A period's losses collect in slots on their device. At the period's end they are summed across the
ranks and started on their way, and they are read a period later, when they have long arrived.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paceline._core import Reins
from paceline._driver.agreement import (
    check_steps,
    means_of,
    orders_as_numbers,
    orders_from,
    steps_as_numbers,
)
from paceline._driver.host import Carrier, Ranks
from paceline.control_file import Orders

_Losses = list[float | None]


class _Parcel(NamedTuple):
    upto: int  # The core's count of deferred updates, when the last of these was.
    open: Callable[[], tuple[_Losses, Orders | None]]


class LateLosses:
    def __init__(self, reins: Reins, carrier: Carrier, period: int, ranks: Ranks | None) -> None:
        self._reins, self.carrier, self.period, self.ranks = reins, carrier, period, ranks
        # The slots whose loss is a number, or is missing, and so never goes to the device.
        self._on_host: dict[int, float | None] = dict.fromkeys(range(reins.ticks % period))
        self._sent: _Parcel | None = None
        self._sent_upto = reins.deferred

    def add(self, loss: Any, by: int, *, skipped: bool) -> None:
        slot, is_plain = self._reins.ticks % self.period, loss is None or type(loss) is float
        if not is_plain:
            self.carrier.put(slot, loss)
        if skipped:
            self._reins.defer_skip()
        else:
            self._reins.defer(by)
        if is_plain:
            self._on_host[slot] = loss
        else:
            self._on_host.pop(slot, None)

    @property
    def is_due(self) -> bool:
        return self._reins.ticks % self.period == 0 and self._reins.deferred != self._sent_upto

    def end_period(self, step: int, orders: Orders | None) -> None:
        """Send this period's losses with the first rank's orders, and act on the last period's."""
        self._sent_upto = self._reins.deferred
        arrived, self._sent = [self._sent], _Parcel(self._sent_upto, self._send(step, orders))
        if self.period == 1:
            arrived, self._sent = [*arrived, self._sent], None
        self._take(arrived)

    def flush(self, step: int) -> None:
        """Wait for every loss that is on its way, and act on it. All ranks must, at one step."""
        filled, self._sent_upto = self._reins.ticks % self.period, self._reins.deferred
        arrived, self._sent = [self._sent], None
        if filled:
            read = self._send(step, None)
            arrived.append(_Parcel(self._sent_upto, lambda: (read()[0][:filled], None)))
            self._on_host = dict.fromkeys(range(filled))
        self._take(arrived)

    def _take(self, arrived: list[_Parcel | None]) -> None:
        for parcel in filter(None, arrived):
            losses, obeyed = parcel.open()
            self._reins.deliver(parcel.upto, losses)
            if obeyed is not None:
                self._reins.obey(*obeyed)

    def _send(
        self, step: int, orders: Orders | None
    ) -> Callable[[], tuple[_Losses, Orders | None]]:
        on_host, self._on_host = self._on_host, {}
        size, ranks = self.period, self.ranks
        if ranks is None:
            read = self.carrier.send(None)
            return lambda: (_overlaid(read(), on_host), None)
        numbers, counts = [0.0] * size, [1.0] * size
        for slot, loss in on_host.items():
            numbers[slot], counts[slot] = (0.0, 0.0) if loss is None else (loss, 1.0)
        message = steps_as_numbers(ranks, step) + orders_as_numbers(orders)
        read = self.carrier.send(numbers + counts + message)

        def open_sums() -> tuple[_Losses, Orders | None]:
            sums = read()
            check_steps(sums[2 * size : 2 * size + ranks.size])
            return means_of(sums[:size], sums[size:]), orders_from(sums[2 * size + ranks.size :])

        return open_sums

    def waiting(self) -> _Losses:
        """A loss for each update that is pending. It makes no collective."""
        filled = min(self._reins.ticks % self.period, self._reins.deferred - self._sent_upto)
        losses = [] if self._sent is None else self._sent.open()[0]
        if filled:
            end = self._reins.ticks % self.period
            losses = losses + _overlaid(self.carrier.peek(), self._on_host)[end - filled : end]
        count, missing = self._reins.waiting, [None] * self._reins.waiting
        return [*missing, *losses][len(losses) :] if count else []

    def expect(self, losses: Sequence[float | None]) -> None:
        """Take back what `waiting` gave, perhaps under another period."""
        end = self._reins.ticks % self.period
        filled = min(end, len(losses))
        earlier = list(losses[: len(losses) - filled])
        self._on_host.update(enumerate(losses[len(earlier) :], end - filled))
        self._sent_upto = self._reins.deferred - filled
        self._sent = _Parcel(self._sent_upto, lambda: (earlier, None))


def _overlaid(slots: list[Any], on_host: dict[int, float | None]) -> _Losses:
    for slot, loss in on_host.items():
        slots[slot] = loss
    return slots
