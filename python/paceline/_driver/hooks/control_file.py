"""Applying a control file: about once a second, or with ranks at the same update on all."""

import math
import time
from collections.abc import Callable, Sequence

from paceline._driver.hook import Context, Hook, Origin
from paceline._driver.losses import DEFAULT_PERIOD, LossBuffer
from paceline._driver.stored import State
from paceline._support.ranks import Ranks, broadcast, is_first
from paceline.control_file import ControlFile, current_reader, reader_for_new_run
from paceline.control_file._orders import Overrides

_SECONDS_BETWEEN_LOOKS = 1.0
_MESSAGE_LENGTH = 7


class ControlFileHook(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        file = context.options.control_file
        self._file = file if isinstance(file, ControlFile) else None
        self._next_look = -math.inf  # By `time.monotonic()`.
        # With ranks, only the first reads the file. Its orders reach the others as losses do.
        self._ranks: Ranks | None = None
        self._buffer: LossBuffer | None = None
        self._read_message: Callable[[], list[float]] | None = None

    def on_start(self) -> None:
        saved = Overrides(*self._handle.overrides)
        if self._file is None:  # `stop` and `scale` last only while their lines are in a file.
            self._apply(saved._replace(stop=False, scale=None))
            return
        if self._context.origin is Origin.BRANCH:
            return
        if self._context.origin is Origin.RUN:
            reader_for_new_run(self._file)
        current_reader(self._file).keep_orders_of(saved)
        if self._host.ranks() is not None:  # They hear of the file only once training begins.
            self._apply(saved._replace(stop=False))

    def on_begin(self) -> None:
        if self._file is None:
            return
        ranks = self._host.ranks()
        if is_first(ranks):
            current_reader(self._file).warn_of_stale_orders()
        if ranks is not None:
            message = broadcast(ranks, _to_message(self._look(self._file)))
            self._apply(_from_message(message))

    def on_replaced(self) -> None:
        self.due_tick = math.inf

    def on_wake(self) -> None:
        if self._file is None:
            return
        ranks = self._host.ranks()
        if ranks is not self._ranks:
            self._ranks = ranks
            self._buffer = None if ranks is None else self._host.loss_buffer(0, ranks)
            self._read_message = None
            self.due_tick = math.inf
        if self._buffer is not None:
            self._exchange_if_due(self._file, self._buffer)
        else:
            self._apply(self._look(self._file))
            self.due_time = self._next_look

    def _exchange_if_due(self, file: ControlFile, buffer: LossBuffer) -> None:
        ticks = self._handle.ticks
        period = self._period()
        if ticks >= self.due_tick:
            self._receive()  # What was sent a period ago has long arrived.
            self._read_message = buffer.send(_to_message(self._look(file)))
            if period == 1:
                self._receive()
        self.due_tick = (ticks // period + 1) * period
        self.due_time = math.inf

    def _receive(self) -> None:
        if self._read_message is not None:
            self._apply(_from_message(self._read_message()))
            self._read_message = None

    def _period(self) -> int:
        default = DEFAULT_PERIOD if self._context.counts_updates else 1
        return self._context.loss_period or self._context.options.sync_every or default

    def _look(self, file: ControlFile) -> Overrides | None:
        """The file's orders, or None unless a look is due and this is the rank that looks."""
        now = time.monotonic()
        if now < self._next_look or not is_first(self._host.ranks()):
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        overrides = current_reader(file).overrides_for(self._handle)
        if overrides is not None and self._context.origin is Origin.BRANCH:
            # A branch obeys only `stop`. Other new orders wait for the run.
            return Overrides(*self._handle.overrides)._replace(stop=overrides.stop)
        return overrides

    def _apply(self, overrides: Overrides | None) -> None:
        if overrides is not None:
            self._handle.apply_overrides(*overrides)


def _to_message(overrides: Overrides | None) -> list[float]:
    """Numbers to sum over the ranks. All are 0 for None, which every rank but the first has."""
    if overrides is None:
        return [0.0] * _MESSAGE_LENGTH
    has_rate = overrides.rate is not None  # A rate of 0 is an order too.
    return [1.0, float(has_rate), *(float(value or 0) for value in overrides)]


def _from_message(message: Sequence[float]) -> Overrides | None:
    is_given, has_rate, rate, anneal, stop, scale, rewarm = message
    if not is_given:
        return None
    return Overrides(
        rate=rate if has_rate else None,
        anneal=int(anneal) or None,
        stop=bool(stop),
        scale=scale or None,
        rewarm=int(rewarm) or None,
    )
