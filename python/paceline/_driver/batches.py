"""Which updates some batches made, and with which losses, for a host that reads each loss."""

import math
from collections.abc import Callable

Loss = float | None


class Batches:
    """Calls `on_update(loss, skipped)` for each update, with the mean over its batches."""

    def __init__(
        self, per_update: int, applied: int, on_update: Callable[[Loss, bool], None]
    ) -> None:
        self._per_update, self._on_update = per_update, on_update
        self._accumulated: list[Loss] = [None] * (applied % per_update)

    def add(self, count: int, latest: list[Loss], *, may_skip: bool) -> None:
        """`count` more were applied. `latest` has the last few losses, even of skipped ones."""
        if may_skip and count < len(latest):
            overflows = [loss for loss in latest if loss is not None and not math.isfinite(loss)]
            latest = [loss for loss in latest if loss is not None and math.isfinite(loss)]
            for loss in overflows or latest[-1:] * (count == 0):
                self._on_update(loss, True)
        elif count == 0:
            self._on_update(None, True)
        padded: list[Loss] = [None] * count
        for loss in (padded + latest)[len(latest) :]:
            self._accumulated.append(loss)
            if len(self._accumulated) == self._per_update:
                given = [each for each in self._accumulated if each is not None]
                self._accumulated = []
                self._on_update(sum(given) / len(given) if given else None, False)
