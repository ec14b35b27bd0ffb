"""Applying a control file: about once a second, or with ranks at the same update on all."""

import math
import time
from collections.abc import Callable, Sequence

from paceline._driver.hook import DEFAULT_PERIOD, Context, Hook
from paceline._driver.host import LossBuffer
from paceline._driver.ranks import Ranks, broadcast, is_first
from paceline._driver.state import State
from paceline.control_file import ControlFile, Overrides

_SECONDS_BETWEEN_LOOKS = 1.0


class ControlFileHook(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        given = context.options.control_file
        self._file = given if isinstance(given, ControlFile) else None
        self._next_look = -math.inf
        self._ranks: Ranks | None = None
        self._buffer: LossBuffer | None = None
        self._on_its_way: Callable[[], list[float]] | None = None

    def start(self) -> None:
        saved, ranks = Overrides(*self._handle.overrides), self._host.ranks()
        if self._file is None:  # What lasts only while its line is there has ended.
            self._apply(saved._replace(stop=False, scale=None))
            return
        if not self._context.is_load:
            self._file._start_run()
        self._file._adopt(saved)
        if ranks is not None:  # They hear of the file only once training begins.
            self._apply(saved._replace(stop=False))

    def begin(self) -> None:
        if self._file is None:
            return
        if is_first(ranks := self._host.ranks()):
            self._file._warn_of_stale_orders()
        if ranks is not None:
            self._apply(_from_numbers(broadcast(ranks, _as_numbers(self._look(ranks)))))

    def replaced(self) -> None:
        self.due = math.inf

    def step(self) -> None:
        if self._file is None:
            return
        if (ranks := self._host.ranks()) is not self._ranks:
            self._ranks, self._on_its_way, self.due = ranks, None, math.inf
            self._buffer = self._host.loss_buffer(0, ranks) if ranks else None
        if ranks is None:
            self._apply(self._look(None))
            self.due_time = self._next_look
            return
        ticks, period = self._handle.ticks, self._period()
        if ticks >= self.due and self._buffer is not None:
            # As with the losses, what was sent a period ago has long arrived.
            if self._on_its_way is not None:
                self._apply(_from_numbers(self._on_its_way()))
            self._on_its_way = self._buffer.send(_as_numbers(self._look(ranks)))
            if period == 1:
                self._apply(_from_numbers(self._on_its_way()))
                self._on_its_way = None
        self.due, self.due_time = ticks // period * period + period, math.inf

    def _period(self) -> int:
        options = self._context.options
        default = 1 if options.unit == "epoch" else DEFAULT_PERIOD
        return self._context.period or options.sync_every or default

    def _look(self, ranks: Ranks | None) -> Overrides | None:
        """None unless a look is due, and this is the rank that looks."""
        if (now := time.monotonic()) < self._next_look or not (self._file and is_first(ranks)):
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        return self._file._overrides_for(self._handle)

    def _apply(self, overrides: Overrides | None) -> None:
        if overrides is not None:
            self._handle.apply_overrides(*overrides)


def _as_numbers(overrides: Overrides | None) -> list[float]:
    """Zeros for None, which is what every rank but the first gives."""
    if overrides is None:
        return [0.0] * 7
    return [1.0, float(overrides.rate is not None), *(float(each or 0) for each in overrides)]


def _from_numbers(numbers: Sequence[float]) -> Overrides | None:
    is_given, has_rate, rate, anneal, stop, scale, rewarm = numbers
    if not is_given:
        return None
    pinned = rate if has_rate else None
    return Overrides(pinned, int(anneal) or None, bool(stop), scale or None, int(rewarm) or None)
