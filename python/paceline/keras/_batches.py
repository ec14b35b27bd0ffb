"""Which updates some batches made, and with which losses."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Loss = float | None
OnUpdate = Callable[[Loss, bool], None]  # Takes the update's loss, and whether it was skipped.


class Batches:
    """Calls `on_update` for each update, with the mean loss of its batches."""

    def __init__(self, per_update: int, applied: int, on_update: OnUpdate) -> None:
        """`applied` is how many batches the optimizer has already had."""
        self._per_update = per_update
        self._on_update = on_update
        self._accumulated: list[Loss] = [None] * (applied % per_update)

    def add(self, count: int, latest: list[Loss], *, may_skip: bool) -> None:
        """`count` more were applied. `latest` has the last few losses, even of skipped ones."""
        if may_skip and count < len(latest):
            latest = self._report_skips(count, latest)
        elif count == 0:
            self._on_update(None, True)
        for loss in _last(count, latest):
            self._add_one(loss)

    def add_checked(
        self, count: int, latest: list[Loss], drops: list[bool], on_gradient: Callable[[bool], None]
    ) -> None:
        """As `add`, with no loss scale. `drops` says which of the last few were dropped."""
        for loss, is_dropped in zip(_last(count, latest), _last(count, drops), strict=True):
            if is_dropped is not None:
                on_gradient(is_dropped)
            self._add_one(loss)

    def _report_skips(self, count: int, latest: list[Loss]) -> list[Loss]:
        """Returns the finite losses."""
        known = [loss for loss in latest if loss is not None]
        finite: list[Loss] = [loss for loss in known if math.isfinite(loss)]
        skipped: list[Loss] = [loss for loss in known if not math.isfinite(loss)]
        if not skipped and count == 0:  # Only the gradients overflowed.
            skipped = finite[-1:]
        for loss in skipped:
            self._on_update(loss, True)
        return finite

    def _add_one(self, loss: Loss) -> None:
        self._accumulated.append(loss)
        if len(self._accumulated) == self._per_update:
            known = [loss for loss in self._accumulated if loss is not None]
            self._accumulated = []
            self._on_update(sum(known) / len(known) if known else None, False)


def _last(count: int, items: Sequence[Item]) -> list[Item | None]:
    """Exactly `count` of them, with None for any that is unknown."""
    unknown: list[Item | None] = [None] * count
    return [*unknown, *items][len(items) :]
