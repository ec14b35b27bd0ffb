"""The guard's last chance to hold a trial, in a run whose end is known.

A detector takes a while to confirm a rise. One that is only suspected at the very end is rolled
back, which would undo a planned change of data. So a rise that is suspected shortly before the end,
and still suspected a few updates later, gets its trial then.
"""

import math

from paceline._driver.hook import Context
from paceline._driver.hooks.losses import DeferredLosses

# Between the two looks, the current weights give the losses that the trial starts from.
_UPDATES_BETWEEN_LOOKS = 8
_UPDATES_AFTER_LOOKS = 16


class LastLook:
    def __init__(self, context: Context) -> None:
        self.due_tick = math.inf
        self._handle = context.handle
        self._controller = context.controller
        self._total = context.run.known_total
        self._first_tick = self._handle.ticks
        self._first_step = self._controller.step
        self._has_looked = False

    def measure_pace(self) -> None:
        """Work out when to look, since a step may count tokens. All ranks call it at one tick."""
        if self._has_looked or self._total == math.inf:
            return
        ticks = self._handle.ticks
        steps_done = self._controller.step - self._first_step
        updates_per_step = (ticks - self._first_tick) / steps_done if steps_done > 0 else 1
        updates_left = int((self._total - self._controller.step) * updates_per_step)
        updates_until_look = updates_left - _UPDATES_AFTER_LOOKS - _UPDATES_BETWEEN_LOOKS
        self.due_tick = ticks + updates_until_look if updates_until_look > 0 else self.due_tick

    def look(self, losses: DeferredLosses) -> None:
        """It waits for the device and for the other ranks."""
        losses.share()
        self.due_tick = math.inf
        if self._has_looked:
            self._handle.try_suspicion()
        elif self._handle.trouble_since() is not None:
            self.due_tick = self._handle.ticks + _UPDATES_BETWEEN_LOOKS
        self._has_looked = True
