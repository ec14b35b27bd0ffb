"""What the Lightning and transformers callbacks share: an engine that a trainer starts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline._driver import Adapter, ControlPath, Driver, Plan, Run
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots
from paceline.torch._engine import Engine
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost


class Hosted(Adapter):
    _engine: Engine | None = None
    _loss: Any = None  # The sum over the batches of the next update so far,
    _batches = 0  # and how many they are.

    def __init__(
        self,
        plan: Plan,
        *,
        extra: Mapping[str, Plan] | None = None,
        sync_every: int | None = None,
        control_file: ControlPath = None,
        process_group: Any = None,
        schedules: Mapping[int, Plan] | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._driver = Driver(
            plan,
            TorchHost,
            sync_every=sync_every,
            control_file=control_file,
            deadline=deadline,
            rewarm=rewarm,
            snapshots=snapshots,
        )
        self._options = {"extra": extra, "schedules": schedules, "process_group": process_group}

    def __getstate__(self) -> dict[str, Any]:
        return {"_driver": self._driver, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._driver, self._options = state["_driver"], state["_options"]
        if "sync_every" in self._options:  # Format version 1.
            self._driver.sync_every = state["_options"]["sync_every"]

    def _groups_of(self, optimizers: Any, run: Run) -> Groups:
        return Groups(optimizers, self._driver, run, self._options)

    def _start(
        self, groups: Groups, done: int, saved: Mapping[str, Any] | None, *host: Any
    ) -> Engine:
        """`host` is the model, the gradient scaler and how to announce a decision."""
        engine = Engine(self._driver, TorchHost(self._options.get("process_group"), *host))
        engine._start(groups, done, saved)
        self._driver.begin()
        self._engine, self._loss, self._batches = engine, None, 0
        return engine

    def _collect(self, loss: Tensor, *, is_alone: bool) -> None:
        """Take the loss of one of the batches that make up the next update."""
        self._batches += 1
        if is_alone and self._batches == 1:
            self._loss = loss
        elif self._driver.watches_loss:
            # In float32 at least, since half precision would round the differences away.
            wide = loss.detach() if loss.element_size() >= 4 else loss.detach().float()
            self._loss = wide.clone() if self._loss is None else self._loss + wide

    def _finish_update(self, engine: Engine, weight: float = 1, *, skipped: bool) -> None:
        """Step, with `weight` times the sum of the collected losses."""
        loss, self._loss, self._batches = self._loss, None, 0
        if not self._driver.watches_loss:
            loss = None
        elif weight != 1 and loss is not None:
            loss = loss * weight
        if skipped:
            engine._step(loss, 1, skipped=True)
        else:
            engine.step(loss)
