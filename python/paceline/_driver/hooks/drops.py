"""Telling the user of the updates that were dropped because their gradients were not finite."""

from paceline._driver.hook import Context, Hook
from paceline._driver.stored import State
from paceline._support.ranks import is_first
from paceline._support.reporting import logger


class Drops(Hook):
    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self._has_told_of_first = False
        self._total_told = 0
        self._must_tell_total = False
        self._dropped_by_program: int | None = None  # None until the run's first state is read.

    def on_begin(self) -> None:
        self._dropped_by_program = None

    def on_wake(self) -> None:
        if self._take_new_drops():
            self._tell_of_first()
            self._host.show_skipped(self._count())
        if self._must_tell_total and not self._host.is_mid_update:
            self._must_tell_total = False
            self._tell_total()

    def on_finish(self) -> None:
        self._must_tell_total = True

    def on_close(self) -> None:
        """A trainer that has loaded its best weights ends with no `on_finish`."""
        if self._has_told_of_first:
            self._tell_total()

    def _take_new_drops(self) -> bool:
        if self._context.drops_updates:
            return self._handle.take_new_drops()
        before = self._dropped_by_program
        self._dropped_by_program = self._host.updates_dropped_by_program()
        return before is not None and self._dropped_by_program > before

    def _count(self) -> int:
        return self._handle.dropped + self._host.updates_dropped_by_program()

    def _tell_of_first(self) -> None:
        if not self._has_told_of_first:
            self._has_told_of_first = True
            self._log(
                "an update was dropped, since its gradient was not finite. More are counted in "
                "the scheduler's `skipped`"
            )

    def _tell_total(self) -> None:
        total = self._count()
        if total > self._total_told:
            self._total_told = total
            self._log(f"updates dropped in all, for gradients that were not finite: {total}")

    def _log(self, text: str) -> None:
        if is_first(self._host.ranks()):
            logger.warning("step %d: %s", self._controller.step, text)
