"""When a snapshot is due, and which old one makes room for it. Times are counts of updates."""

import math
from collections.abc import Sequence

from paceline._state.store import Kept

# By default, snapshots are 1/16 of the run so far apart, but from 64 to 1,000 updates.
_SPACING_DIVISOR = 16
_CLOSEST_SPACING = 64
_WIDEST_SPACING = 1000
# Whatever copying costs, the latest sound snapshot is at most this share of the run behind.
_MOST_SHARE_BEHIND = 1 / 8
# Otherwise, copying may take this share of the run's time.
_COPY_SHARE = 0.01
# A new run also gets early snapshots, before its first regular one. Without them, corrupt data
# could send it back to its first weights, and training those on random labels can kill their ReLUs.
EARLY_UPDATES = (8, 16, 32)
# The oldest snapshot is kept until the second is this many of the closest spacings old, plus two
# periods of late losses.
_LEAST_REACH = 4


class Spacing:
    """Every rank must give it the same values."""

    def __init__(self, every: int | None, updates: int) -> None:
        """`every` is `Snapshots.every`, and `updates` how many the run has made."""
        self.run_length = math.inf
        self._every = every
        self._start = updates
        self._latest_regular = updates
        self._early_due = list(EARLY_UPDATES) if every is None and updates == 0 else []
        self._affordable_spacing = 0

    def note_cost(self, updates_per_copy: float) -> None:
        """A snapshot takes as long as this many updates."""
        spacing = max(updates_per_copy / _COPY_SHARE, 1)
        # A power of two, so that the noise in the timing seldom changes it.
        self._affordable_spacing = 2 ** math.ceil(math.log2(spacing))

    def next_due(self, updates: int) -> int:
        """It may be in the past."""
        early = [due for due in self._early_due if self._affordable_spacing <= due < self._closest]
        return min([self._next_regular(updates), *early])

    def most_steps_behind(self, end_step: float) -> float:
        """The bound in the plan's steps. These may count tokens, and the batch size may grow."""
        return math.inf if self._every is not None else _an_eighth_of(end_step)

    def is_close(self, updates: int, loss_period: int) -> bool:
        """Whether a snapshot may be replaced before the losses that follow the next are read."""
        return self._spacing(updates) < _LEAST_REACH * loss_period

    def is_early(self, updates: int) -> bool:
        """Whether a snapshot now would precede a new run's first regular one."""
        return bool(self._early_due) and updates < self._closest

    def note_snapshot(self, updates: int) -> None:
        if self.is_early(updates):
            self._early_due = [due for due in self._early_due if due > updates]
        else:
            self._early_due = []
            self._latest_regular = updates

    def note_rollback(self, updates: int) -> None:
        """The weights are a snapshot's again."""
        self._latest_regular = updates

    def index_to_give_up(
        self, kept: Sequence[Kept], updates: int, loss_period: int, needed: int | None
    ) -> int | None:
        """The snapshot that makes room for a new one, or None if each is worth more than that.

        Args:
            kept: At least two sound ones, oldest first.
            loss_period: How many losses come to the host at a time.
            needed: The index of one that must stay.
        """
        ages = [updates - entry.updates for entry in kept]
        spacing = self._spacing(updates)
        least_reach = _LEAST_REACH * self._closest + 2 * loss_period
        reach = max(least_reach, (updates - self._start) // 2)
        index: int | None
        if kept[1].is_early:
            index = 1
        elif ages[1] >= reach:
            index = 0
        else:
            index = _most_crowded(ages, spacing)
        latest = len(ages) - 1
        if index is not None and index == needed:
            index = index + 1 if index < latest else None

        if self._gap_left_by(index, ages, spacing) <= self._most_behind:
            return index
        older = [other for other in range(max(latest - 1, 1)) if other != needed]
        if not older:
            return index
        return older[0] if ages[1] >= least_reach else older[-1]

    @staticmethod
    def _gap_left_by(index: int | None, ages: Sequence[int], spacing: int) -> int:
        """How far back NaN weights would send the run, for the lack of that snapshot.

        The new one may hold NaN, and the trouble may be dated to the update of the one before it.
        So only the latest two count. For None, it is the new one that is lacking.
        """
        if index is None:
            return ages[-1] + spacing
        if index == 0 or index < len(ages) - 2:
            return 0
        return ages[index - 1] - [*ages, 0][index + 1]

    @property
    def _most_behind(self) -> float:
        return _an_eighth_of(self.run_length)

    @property
    def _closest(self) -> int:
        return int(min(_CLOSEST_SPACING, self._most_behind))

    def _next_regular(self, updates: int) -> int:
        return self._latest_regular + self._spacing(updates)

    def _spacing(self, updates: int) -> int:
        if self._every is not None:
            return self._every
        by_length = (updates - self._start) // _SPACING_DIVISOR
        by_length = min(max(by_length, _CLOSEST_SPACING), _WIDEST_SPACING)
        return int(min(max(by_length, self._affordable_spacing), self._most_behind))


def _an_eighth_of(length: float) -> float:
    return length if length == math.inf else max(math.floor(_MOST_SHARE_BEHIND * length), 1)


def _most_crowded(ages: Sequence[int], spacing: int) -> int | None:
    """The snapshot whose neighbours will be closest for their age, when the next one is due.

    The second stays, so that it can grow old enough to take the oldest's place.
    """
    later_ages = [age + spacing for age in [*ages, 0]]

    def gap_without(index: int) -> float:
        return later_ages[index - 1] / later_ages[index + 1]

    return min(range(2, len(ages)), key=gap_without, default=None)
