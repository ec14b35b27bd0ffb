"""The guard's record of a trainer's saves: those that it holds back, and those that were made."""

import os
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

from paceline._support.ranks import Ranks, all_gather
from paceline._support.reporting import logger
from paceline._support.text import escape_for_terminal

Save: TypeAlias = Callable[[], object]  # Makes one saver's checkpoint, of the weights as they are.

_NOT_WRITTEN = (
    "step %d: this checkpoint is not written, since the run is in trouble. It will be, if the run "
    "goes on and recovers. %s"
)


class _Made(NamedTuple):
    updates: int  # How many the saved weights had made.
    save: Save


class HeldSaves:
    def __init__(self) -> None:
        self._held: dict[Hashable, Save] = {}  # By saver.
        self._held_alone: dict[Hashable, Save] = {}  # The other ranks may not have held these.
        self._latest_made: dict[Hashable, _Made] = {}
        self._files: dict[str, int] = {}  # The updates that each one's weights had made.

    @property
    def are_held(self) -> bool:
        return bool(self._held)

    def hold(self, saver: Hashable, save: Save, step: int, *, is_alone: bool = False) -> None:
        if is_alone:  # The job is probably about to end.
            logger.warning(_NOT_WRITTEN, step, self.advice_on_sound_checkpoint(None))
            self._held_alone[saver] = save
            return
        if not self._held:
            logger.warning("step %d: a checkpoint is held back, since the run is in trouble", step)
        self._held[saver] = save

    def agree_on_those_held_alone(self, ranks: Ranks | None) -> None:
        """Every rank must call it. A later save takes them all, so each must have held it."""
        if len(set(all_gather(ranks, len(self._held_alone)))) == 1:
            self._held |= self._held_alone
        elif self._held_alone:
            logger.warning("A checkpoint that only some ranks held back will not be made")
        self._held_alone = {}

    def note_made(self, saver: Hashable, save: Save, updates: int) -> None:
        self._held.pop(saver, None)
        self._latest_made[saver] = _Made(updates, save)

    def note_file(self, path: str, updates: int) -> None:
        self._files.pop(path, None)
        self._files[path] = updates

    def advice_on_sound_checkpoint(self, onset: int | None) -> str:
        """`onset` is the update at which the trouble began, if that is known."""
        for path, updates in reversed(self._files.items()):
            if (onset is None or updates <= onset) and os.path.exists(path):
                return f"The last sound checkpoint is {escape_for_terminal(path, 1000)}"
        return "Do not save these weights: load a checkpoint from before the trouble"

    def make_held(self, updates: int) -> None:
        for saver, save in list(self._held.items()):
            self.note_made(saver, save, updates)
            save()

    def hold_those_made_since(self, onset: int) -> None:
        """After a rollback: a checkpoint from after the trouble began must be made again."""
        for saver, made in self._latest_made.items():
            if made.updates >= onset:
                self._held[saver] = made.save
