"""Keeping what the program applied to a controller by hand, just before its run resumed.

A load replaces all of a controller's state, so those actions and pins are applied again. But a
program that is started again makes the same calls again, and the saved run may have had them.
"""

from collections.abc import Sequence
from typing import TypeAlias

from paceline._core import Anneal, Cut, Rewarm, Rollback, Stop
from paceline._driver.hook import Context, Hook
from paceline._driver.stored import State, list_field

# An action, or the rate of a pin, or None for a pin that was lifted.
ManualChange: TypeAlias = Cut | Rollback | Rewarm | Anneal | Stop | float | None


class ManualChanges(Hook):
    name = "manual_changes"

    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        # The texts of those that this run has had, before and since any resume.
        self._applied: set[str] = set()
        if self.name in saved:
            self._applied.update(list_field(saved, self.name, str))

    def carry_over(self, changes: Sequence[ManualChange], *, were_undone: bool) -> None:
        """The program made these before the session started, and a load may have undone them."""
        for change in changes:
            if were_undone and not self._has_had(change):
                self._apply(change)
        self._applied.update(_text_of(change) for change in changes)

    def on_begin(self) -> None:
        self._applied = set(self.state())

    def state(self) -> list[str]:
        latest = {_text_of(change) for change in self._handle.manual_changes}
        return sorted(self._applied | latest)

    def _has_had(self, change: ManualChange) -> bool:
        text = _text_of(change)
        kind = text.partition("(")[0].lower()  # Format version 2 knows only this much.
        return text in self._applied or kind in self._applied

    def _apply(self, change: ManualChange) -> None:
        if isinstance(change, float | int | None):
            self._controller.pin(change)
        else:
            self._controller.apply(change)


def _text_of(change: ManualChange) -> str:
    return f"pin({change})" if isinstance(change, float | None) else repr(change)
