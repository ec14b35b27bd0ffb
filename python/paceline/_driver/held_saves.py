"""Holding a trainer's checkpoints back while its weights may be ruined, and making them later."""

from collections.abc import Callable, Hashable

from paceline._driver.adapter import Adapter
from paceline._driver.diagnostics import logger
from paceline._driver.hooks.saves import Saves

_Save = Callable[[], object]


class HeldSaves:
    def __init__(self, adapter: Adapter) -> None:
        self._is_safe, self._controller = adapter.safe_to_save, adapter.controller
        self._saves = adapter._driver.hook(Saves)
        self.can_hold = self._saves.can_hold
        self._owed: dict[Hashable, _Save] = {}
        self._made: dict[Hashable, tuple[int, _Save]] = {}  # With the updates that each holds.
        self._restoration = self._saves.restoration

    @property
    def was_just_restored(self) -> bool:
        return self._saves.was_just_restored

    def allows(self, saver: Hashable, save_later: _Save) -> bool:
        """Whether `saver` may save now. If not, `catch_up` calls `save_later` once it may."""
        if not self._is_safe():
            if not self._owed:
                step = self._controller.step
                logger.warning(
                    "step %d: a checkpoint is held back, since the run is in trouble", step
                )
            self._owed[saver] = save_later
            return False
        self._note_restoration()
        self._owed.pop(saver, None)
        self._made[saver] = self._controller.updates, save_later
        return True

    def catch_up(self) -> None:
        """Call it after each update, on every rank."""
        self._note_restoration()
        if self._owed and self._is_safe():
            self._restoration, owed, self._owed = self._saves.restoration, self._owed, {}
            for saver, save in owed.items():
                self._made[saver] = self._controller.updates, save
                save()

    def _note_restoration(self) -> None:
        """A save from after the trouble began is made again."""
        if (restoration := self._saves.restoration) not in (None, self._restoration):
            assert restoration is not None
            self._restoration = restoration
            for saver, (updates, save) in self._made.items():
                if updates >= restoration.onset:
                    self._owed[saver] = save
