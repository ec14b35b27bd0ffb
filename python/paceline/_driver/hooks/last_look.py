"""The guard's last chance to hold a trial, in a run whose end is known.

A detector takes a while to confirm a rise. One that is only suspected at the very end may be rolled
back, which would undo a planned change of data. So the guard looks for one a few times before that.
"""

import math

from paceline._driver.hook import Context
from paceline._driver.hooks.losses import DeferredLosses

# How many updates are left at each look. A rise gets its trial when it is seen for the second time,
# so that there are more losses to go by, or else once there is no time to wait.
_UPDATES_LEFT = (24, 16, 8, 4)
_FEWEST_LEFT_TO_WAIT = 16
_HIGH_LOSSES_TO_SUSPECT = 3


class LastLook:
    def __init__(self, context: Context) -> None:
        self.due_tick = math.inf
        self._handle = context.handle
        self._controller = context.controller
        self._total = context.run.known_total
        self._first_tick = self._handle.ticks
        self._first_step = self._controller.step
        self._looks = 0
        self._high_since: int | None = None  # The update, if the last look found a rise.

    def measure_pace(self) -> None:
        """Work out when to look, since a step may count tokens. All ranks call it at one tick."""
        if self._looks or self._total == math.inf:
            return
        ticks = self._handle.ticks
        steps_done = self._controller.step - self._first_step
        updates_per_step = (ticks - self._first_tick) / steps_done if steps_done > 0 else 1
        updates_left = int((self._total - self._controller.step) * updates_per_step)
        updates_until_look = updates_left - _UPDATES_LEFT[0]
        if updates_until_look > 0:
            self.due_tick = ticks + updates_until_look

    def look(self, losses: DeferredLosses) -> None:
        """It waits for the device and for the other ranks."""
        updates_left, *later = _UPDATES_LEFT[self._looks :]
        self._looks += 1
        self.due_tick = self._handle.ticks + updates_left - later[0] if later else math.inf

        losses.share()
        if self._handle.trouble_since() is None:
            self._high_since = None
            return
        was_seen_before = self._high_since is not None
        if self._high_since is None:
            self._high_since = self._controller.updates - _HIGH_LOSSES_TO_SUSPECT
        if was_seen_before or updates_left < _FEWEST_LEFT_TO_WAIT:
            self._handle.try_suspicion(self._high_since)
