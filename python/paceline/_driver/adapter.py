"""The public members that all adapters have, so that all have them alike."""

from collections.abc import Mapping
from typing import Any

from paceline._core import Controller, ControllerHandle
from paceline._driver.driver import Driver
from paceline._driver.session import Session


class Adapter:
    _driver: Driver

    @property
    def controller(self) -> Controller:
        """The plan, with its step, its rate and its events."""
        return self._driver.controller

    @property
    def skipped(self) -> int:
        """How many updates were dropped because their gradients were not finite.

        It does not wait for the device, so drops on an accelerator are counted with their losses.
        """
        return ControllerHandle(self.controller).dropped

    def safe_to_save(self) -> bool:
        """Whether a checkpoint made now would hold sound weights. Call it on every rank.

        It is false while a rule on blow-ups suspects trouble, in a branch, and in a trial of
        `tune`. All ranks get the same answer. It waits for the device, as a save does. It also
        averages the losses that are on their way over the ranks, so that a resume from any rank's
        state is exact.
        """
        return not self._session.is_trial and self._session.safe_to_save()

    @property
    def _session(self) -> Session:
        return self._driver.session


class LoopAdapter(Adapter):
    """For a loop that calls it by hand."""

    @property
    def stopped(self) -> bool:
        """Whether the run has been told to stop. It turns true at the same step on every rank."""
        session = self._session
        return session.controller.stopped or session.controller.step >= session.last_step

    def flush(self) -> None:
        """End the run: act on the losses on their way, and under `Rollback` leave sound weights.

        It happens by itself at `total` and at a stop. Every rank must call it.
        """
        self._session.finish()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, always under the same keys. One rank alone may call it."""
        return self._session.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state, or raise ValueError and change nothing.

        Args:
            state_dict: What `state_dict` gave, in this release or an earlier one.
        """
        self._driver.load_state_dict(state_dict)
