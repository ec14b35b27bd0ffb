"""Which snapshots to take and to keep, and which one to go back to. All ranks keep the same."""

import math
import time
from typing import Any, NamedTuple

from paceline._driver.diagnostics import warn
from paceline._driver.host import Host, Weights, is_jump
from paceline._driver.memory import snapshot_budget
from paceline._driver.ranks import all_gather, any_over
from paceline.snapshots import Snapshots

_CLOSEST, _WIDEST, _PER_RUN = 64, 1000, 16  # The default spacing.
_LEAST_IN_A_RUN = 8  # A short run's are closer, or a rollback would undo most of it.
_LEAST_REACH = 4  # In closest spacings, besides two periods of late losses.
_COPY_BYTES_PER_SECOND = 1e10  # About what PCIe 3 or a core's memcpy gives.
_COPY_SHARE = 0.01  # Of the run's time.


class _Kept(NamedTuple):
    updates: int
    content: Any  # None where there was no memory for it.
    size: int


class SnapshotStore:
    def __init__(self, host: Host, weights: Weights, settings: Snapshots, total: float) -> None:
        self._host, self._weights, self._settings = host, weights, settings
        self._closest = math.ceil(min(_CLOSEST, total / _LEAST_IN_A_RUN))
        self._kept: list[_Kept] = []
        self._count, self._sized_for, self._least_spacing = settings.count, 0, 0

    def take_first(self, updates: int) -> str | None:
        """Of weights that no update has harmed. If there is no room for it, this says so."""
        self._kept = []
        self._start, self._latest, self._start_time = updates, updates, time.monotonic()
        size, budget = self._weights.snapshot_bytes(), self._budget()
        content = self._copy(None) if size <= budget else None
        if self._all_have(content):
            self._kept = [_Kept(updates, content, size)]
            return None
        return f"a snapshot takes {size / 1e6:,.1f} MB, and they may take {budget / 1e6:,.1f} MB"

    def next_due(self, updates: int) -> int:
        return self._latest + self._spacing(updates)

    def take_if_due(self, updates: int, period: int) -> None:
        if updates < self.next_due(updates):
            return
        # Not at the first snapshot, when an optimizer has no state yet.
        size = self._weights.snapshot_bytes()
        if not self._sized_for or (size > self._sized_for and self._host.ranks() is None):
            self._fit_to(size, updates)
            if updates < self.next_due(updates):
                return
        self._latest, reuse = updates, None
        if len(self._kept) >= self._count:
            if (place := self._least_useful(updates, period)) is None:
                return
            reuse = self._kept.pop(place).content
        content = self._copy(reuse) if self._held_bytes() + size <= self._most_bytes else None
        self._kept.append(_Kept(updates, content, size))

    def restore_before(self, onset: int) -> int:
        """Go back to the latest sound one, or to the oldest. Returns its count of updates.

        A loss shows the harm that the update before it did, so the snapshot must precede that too.
        """
        ranks = self._host.ranks()
        lacking = [float(each.content is None) for each in self._kept]
        lacking = lacking if ranks is None else ranks.all_reduce_sum(lacking)
        first, *later = (k for k, lacks in zip(self._kept, lacking, strict=True) if not lacks)
        self._kept = [first, *(each for each in later if each.updates < onset)]
        self._weights.restore(self._kept[-1].content)
        while len(self._kept) > 1 and self.weights_are_non_finite():
            self._kept.pop()
            self._weights.restore(self._kept[-1].content)
        return self._kept[-1].updates

    def weights_are_non_finite(self) -> bool:
        return any_over(self._host.ranks(), math.isnan(self._weights.norm()))[0]

    def weights_have_jumped(self, since: int) -> bool:
        """Since the latest snapshot before that update. They may grow fast from the first one."""
        earlier = [k.content for k in self._kept[1:] if k.updates < since and k.content is not None]
        has_jumped = bool(earlier) and is_jump(
            self._weights.norm_in(earlier[-1]), self._weights.norm()
        )
        return any_over(self._host.ranks(), has_jumped)[0]

    def count_from(self, updates: int) -> None:
        self._latest = updates

    def _copy(self, reuse: Any) -> Any:
        try:
            return self._weights.snapshot(reuse)
        except MemoryError:
            warn("There was no memory for a snapshot, so a rollback would go further back")
            return None

    def _held_bytes(self) -> int:
        return sum(each.size for each in self._kept if each.content is not None)

    def _budget(self) -> float:
        held = self._held_bytes()
        self._most_bytes = self._settings.max_bytes or snapshot_budget(self._host.ranks(), held)
        return self._most_bytes

    def _fit_to(self, size: int, updates: int) -> None:
        budget, ranks = self._budget(), self._host.ranks()
        count = int(min(all_gather(ranks, min(self._settings.count, budget / max(size, 1)))))
        if max(count, 1) < self._count:
            warn(
                f"A snapshot takes {size / 1e6:,.1f} MB, and they may take {budget / 1e6:,.1f} MB, "
                f"so only {max(count, 1)} of {self._settings.count} are kept, and a rollback goes "
                "further back. To change that, pass snapshots=Snapshots(max_bytes=...)"
            )
        self._count, self._sized_for = max(count, 1), max(size, 1)
        del self._kept[1 : 1 + max(len(self._kept) - self._count, 0)]
        update_seconds = (time.monotonic() - self._start_time) / (updates - self._start)
        spacing = size / _COPY_BYTES_PER_SECOND / _COPY_SHARE / max(update_seconds, 1e-9)
        # A power of two, so that the noise in the timing seldom changes it.
        self._least_spacing = 2 ** math.ceil(math.log2(max(*all_gather(ranks, spacing), 1)))

    def _spacing(self, updates: int) -> int:
        by_length = min(max((updates - self._start) // _PER_RUN, self._closest), _WIDEST)
        return self._settings.every or max(by_length, self._least_spacing)

    def _least_useful(self, now: int, period: int) -> int | None:
        """The oldest once the next reaches far enough back, or else the one in the densest part."""
        ages = [now - each.updates for each in self._kept] + [0]
        reach = max(_LEAST_REACH * self._closest + 2 * period, (now - self._start) // 2)
        if len(self._kept) > 1 and ages[1] >= reach:
            return 0 if self._all_have(self._kept[1].content) else 1
        if len(self._kept) < 3:
            return None
        soon = self._spacing(now)
        # The second stays, to grow old enough to take the oldest's place.
        return min(
            range(2, len(self._kept)), key=lambda i: (ages[i - 1] + soon) / (ages[i + 1] + soon)
        )

    def _all_have(self, content: Any) -> bool:
        return not any_over(self._host.ranks(), content is None)[0]
