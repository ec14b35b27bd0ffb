"""Steer a live run by editing a small text file."""

import os

from paceline._core import Controller, ControllerHandle
from paceline.control_file._orders import OrderReader, Overrides

__all__ = ["ControlFile"]


class ControlFile:
    """A file of `name: value` lines, which may change while a job runs.

    While their lines are there, `learning_rate: 1e-4` pins the rate, `scale: 0.5` multiplies it and
    `stop: 1` ends the run. `anneal: 2000` starts a cooldown and `rewarm: 200` a new warm-up, each
    once. A missing file means no orders. A bad file warns once and leaves the last good orders
    standing. An order that an earlier run obeyed counts only once it is written again.

    - `=` may stand for `:`, letter case does not matter, and `#` starts a comment. Of two lines
      with one name, the later wins. The file may have up to 64 KB.
    - A last line with no newline may be half-written, and so may a file that was just emptied. Each
      counts once it has stayed so for three seconds.
    - An order for over ten times the plan's peak rate is turned down, with a warning.
    - `scale` also multiplies a pinned or an annealing rate. The file does not lift a pin that the
      program has set.
    - To rewarm again, change the number. Removing the line does not call off an anneal.
    - A run notes what it has obeyed beside the file, as in `.control.txt.obeyed`.

    Args:
        path: The file. It need not exist yet.

    >>> plan = Controller(0.1)
    >>> ControlFile("no-such-file.txt").apply(plan)
    >>> plan.rate
    0.1
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._set_path(os.path.abspath(path))

    def _set_path(self, path: str) -> None:
        self.path = path
        self._reader = OrderReader(self.path)
        self._controller: Controller | None = None  # The one that `apply` was last given.

    def values(self) -> dict[str, float]:
        """Look at the file, and return its last good values under their lower-cased names."""
        return self._reader.values()

    def apply(self, controller: Controller) -> None:
        """Look at the file, and bring a plan in line with its orders.

        Args:
            controller: The plan. One that this file has not been given before starts a new run.
        """
        handle = ControllerHandle(controller)
        if controller is not self._controller:
            reader_for_new_run(self).keep_orders_of(Overrides(*handle.overrides))
            self._reader.warn_of_stale_orders()
            self._controller = controller
        overrides = self._reader.overrides_for(handle)
        if overrides is not None:
            handle.apply_overrides(*overrides)

    def __getstate__(self) -> dict[str, str]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, str]) -> None:
        self._set_path(state["path"])


def current_reader(file: ControlFile) -> OrderReader:
    """For a scheduler whose run goes on."""
    return file._reader


def reader_for_new_run(file: ControlFile) -> OrderReader:
    """For a scheduler whose run starts. The orders that earlier runs obeyed are now stale."""
    file._controller = None
    file._reader = OrderReader(file.path)
    file._reader.load_obeyed_orders()
    return file._reader
