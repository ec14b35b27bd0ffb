"""Keeping what the program applied to a controller just before its run resumed.

A load replaces all of a controller's state, so those actions and pins are applied again. But a
program that is started again makes the same calls again, and the saved run may have had them.
"""

from typing import Any

from paceline._driver.hook import Context, Hook
from paceline._driver.state import State, list_field


class ManualChanges(Hook):
    name = "manual_changes"

    def __init__(self, context: Context, saved: State) -> None:
        super().__init__(context, saved)
        self._had = set(list_field(saved, self.name, str) if self.name in saved else ())

    def start(self) -> None:
        changes = self._context.manual_changes
        for change in changes if self._context.was_replaced else ():
            text = _text_of(change)
            if self._had.isdisjoint((text, text.partition("(")[0].lower())):
                is_pin = change is None or isinstance(change, float)
                self._controller.pin(change) if is_pin else self._controller.apply(change)
        self._had.update(map(_text_of, changes))

    def begin(self) -> None:
        self._had = set(self.state())

    def state(self) -> list[str]:
        return sorted(self._had.union(map(_text_of, self._handle.manual_changes)))


def _text_of(change: Any) -> str:
    return f"pin({change})" if change is None or isinstance(change, float) else repr(change)
