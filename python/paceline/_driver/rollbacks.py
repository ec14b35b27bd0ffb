"""Which snapshots to take and to keep, and which one a rollback goes back to."""

import math
import os
from typing import Any, NamedTuple

from paceline._core import Controller
from paceline._driver.agreement import steps_as_numbers
from paceline._driver.host import Host
from paceline._driver.reporting import logger, warn
from paceline.snapshots import Snapshots

_CLOSEST, _WIDEST, _PER_RUN = 64, 1000, 16
_LEAST_REACH = 256  # In updates, besides two periods of late losses.


class _Kept(NamedTuple):
    updates: int
    serves_from: int  # The earliest onset for which it is clean.
    content: Any


class Rollbacks:
    def __init__(self, settings: Snapshots, host: Host, controller: Controller) -> None:
        self._settings, self._host, self._controller = settings, host, controller
        self._kept: list[_Kept] = []
        self._count = settings.count
        self._is_sized = False
        self._start = self._latest = 0

    def take_first(self) -> None:
        """Of the weights that training starts or resumes from, which no update has harmed yet."""
        if not self._kept:
            self._start = self._latest = updates = self._controller.updates
            self._kept = [_Kept(updates, updates, self._host.snapshot(None))]

    def keep_up(self, period: int) -> None:
        """Go back if a rule has asked to, or else take a snapshot if one is due."""
        updates = self._controller.updates
        if (
            not self._latest <= updates
            or updates - self._latest > 2 * self._spacing(updates) + 1000
        ):
            self._kept = []  # The program has loaded another part of the run.
        self.take_first()
        if (onset := self._controller.take_rollback()) is not None:
            self._go_back(onset)
        elif updates - self._latest >= self._spacing(updates) and not self._controller.stopped:
            self._take(updates, period)

    def _spacing(self, updates: int) -> int:
        return self._settings.every or min(
            max((updates - self._start) // _PER_RUN, _CLOSEST), _WIDEST
        )

    def _go_back(self, onset: int) -> None:
        self._kept[1:] = [each for each in self._kept[1:] if each.serves_from <= onset]
        self._host.restore(self._kept[-1].content)
        self._latest = self._controller.updates
        logger.warning(
            "The weights are back to those after %d updates. The trouble began at update %d",
            self._kept[-1].updates,
            onset,
        )

    def _take(self, updates: int, period: int) -> None:
        if not self._is_sized:  # Not at the first, when an optimizer has no state yet.
            self._count, self._is_sized = self._affordable(), True
        self._latest = updates
        old = None
        if len(self._kept) >= self._count:
            if (place := self._least_useful(updates, period)) is None:
                return
            old = self._kept.pop(place).content
        # A loss shows the harm that the update before it did, so a snapshot must precede that.
        self._kept.append(_Kept(updates, updates + 1, self._host.snapshot(old)))

    def _least_useful(self, now: int, period: int) -> int | None:
        """The oldest once the next reaches far enough back, or else the one in the densest part."""
        ages = [now - each.updates for each in self._kept] + [0]
        reach = max(_LEAST_REACH + 2 * period, (now - self._start) // 2)
        if len(self._kept) > 1 and ages[1] >= reach:
            return 0
        if len(self._kept) < 3:
            return None
        soon = self._spacing(now)
        # The second stays, to grow old enough to take the oldest's place.
        return min(
            range(2, len(self._kept)), key=lambda i: (ages[i - 1] + soon) / (ages[i + 1] + soon)
        )

    def _affordable(self) -> int:
        size, budget = self._host.snapshot_bytes(), self._settings.max_bytes or _share_of_memory()
        count = int(min(self._count, budget / max(size, 1)))
        if (ranks := self._host.ranks()) is not None:  # All must have the same ones.
            count = int(min(ranks.add_up(steps_as_numbers(ranks, count))))
        if count < self._count:
            warn(
                f"A snapshot takes {size / 1e6:,.1f} MB, and they may take {budget / 1e6:,.1f} MB, "
                f"so only {max(count, 1)} of {self._count} are kept, and a rollback goes further "
                "back. To change that, pass snapshots=Snapshots(max_bytes=...)"
            )
        return max(count, 1)


def _share_of_memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return memory / 2 / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
