"""What the Lightning and transformers callbacks share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline._driver import (
    Adapter,
    ControlPath,
    Driver,
    HostState,
    OnEvent,
    Plan,
    Rules,
    RunInfo,
    migrations,
)
from paceline._driver.held_saves import HeldSaves
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost
from paceline.torch._skips import Skips


class TrainerCallbackBase(Adapter):
    _groups: Groups | None = None
    _skips: Skips | None = None
    _loss: Any = None  # The sum over the batches of the next update so far,
    _batches = 0  # and how many they are.

    def __init__(
        self,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        extra: Mapping[str, Plan] | None = None,
        sync_every: int | None = None,
        control_file: ControlPath = None,
        process_group: Any = None,
        schedules: Mapping[int, Plan] | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        snapshots: Snapshots | None = None,
        on_event: OnEvent = None,
    ) -> None:
        self._driver = Driver(
            plan,
            TorchHost,
            rules=rules,
            sync_every=sync_every,
            control_file=control_file,
            deadline=deadline,
            rewarm=rewarm,
            snapshots=snapshots,
            on_event=on_event,
        )
        self._options = {"extra": extra, "schedules": schedules, "process_group": process_group}

    def __getstate__(self) -> dict[str, Any]:
        return {"_driver": self._driver, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.upgraded_callback_pickle(state)
        self._driver, self._options = state["_driver"], state["_options"]

    def _groups_of(self, optimizers: Any, run: RunInfo) -> Groups:
        return Groups(optimizers, self._driver, run, self._options)

    def _new_host(self, *arguments: Any) -> TorchHost:
        return TorchHost(self._options.get("process_group"), *arguments)

    def _start(
        self,
        groups: Groups,
        host: TorchHost,
        known: HostState,
        modes: Mapping[str, str],
        given_rate: float | None = None,
    ) -> None:
        """`given_rate` is the trainer's argument for the rate, if it has one."""
        groups.start(host, known._replace(modes=modes))
        groups.rates.check_peak(self.controller, given_rate)
        groups.follow(host)
        self._groups, self._loss, self._batches = groups, None, 0
        self._skips = Skips.if_scaled(groups.optimizers, host.scaler)
        self._held_saves = HeldSaves(self)
        self._driver.begin()

    def _leave_optimizers(self) -> None:
        self._skips = None
        if self._groups is not None:
            self._groups.unfollow()

    def _collect(self, loss: Tensor, *, is_alone: bool) -> None:
        """Take the loss of one of the batches that make up the next update."""
        self._batches += 1
        if is_alone and self._batches == 1:
            self._loss = loss
        elif self._driver.watches_loss:
            # In float32 at least, since half precision would round the differences away.
            wide = loss.detach() if loss.element_size() >= 4 else loss.detach().float()
            self._loss = wide.clone() if self._loss is None else self._loss + wide

    def _finish_update(self, weight: float = 1, by: int = 1) -> None:
        """Step, with `weight` times the sum of the collected losses."""
        loss, self._loss, self._batches = self._loss, None, 0
        if not self._driver.watches_loss:
            loss = None
        elif weight != 1 and loss is not None:
            loss = loss * weight
        self._driver.step(loss, by, self._skips is not None and self._skips.take())


def modules_held_by(callbacks: list[Any], kind: type) -> list[Any]:
    """Such as the average of the weights that a callback keeps."""
    held = (each for callback in callbacks for each in getattr(callback, "__dict__", {}).values())
    return [each for each in held if isinstance(each, kind)]
