"""What every adapter shows of its driver, so that all show it alike."""

from collections.abc import Mapping
from typing import Any

from paceline._core import Controller
from paceline._driver.driver import Driver


class Adapter:
    _driver: Driver

    @property
    def controller(self) -> Controller:
        return self._driver.controller


class LoopAdapter(Adapter):
    """For a loop that calls it by hand."""

    @property
    def stopped(self) -> bool:
        """Whether the run has been told to stop. It turns true at the same step on every rank."""
        return self._driver.stopped

    def flush(self) -> None:
        """Wait for the losses on their way, and act on them. It happens by itself at `total`."""
        self._driver.flush()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state, or raise ValueError and change nothing."""
        self._driver.load_state_dict(state_dict)
