"""What the Lightning and transformers callbacks share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from paceline._driver import migrations
from paceline._driver.adapter import Adapter
from paceline._driver.driver import Driver
from paceline._driver.host import Decision
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.plans import Plan, Rules, RunInfo
from paceline._driver.resume import HostState
from paceline._driver.session import Session
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots
from paceline.torch._group_writer import GroupWriter
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost
from paceline.torch._losses import AccumulatedLoss
from paceline.torch._skips import Skips


class TrainerUpdates:
    """One run of a trainer: it moves the batches' losses in, and has the rates written."""

    def __init__(
        self, session: Session, host: TorchHost, writer: GroupWriter, skips: Skips | None
    ) -> None:
        self.session = session
        self.host = host
        self.writer = writer
        self.batches = 0  # Those that have given a loss for the next update.
        self._skips = skips
        self._accumulated = AccumulatedLoss()
        self._only_loss: Tensor | None = None

    def add_loss(self, loss: Tensor, *, is_whole_update: bool) -> None:
        """Take the loss of one of the batches that make up the next update."""
        self.batches += 1
        if not self.session.watches_loss:
            return
        if is_whole_update and self.batches == 1:
            self._only_loss = loss  # It needs no copy.
            return
        if self._only_loss is not None:
            self._accumulated.add(self._only_loss)
            self._only_loss = None
        self._accumulated.add(loss)

    def end_update(self, weight: float = 1, by: int = 1) -> None:
        """Step, with `weight` times the sum of the batches' losses."""
        loss = self._accumulated.take_total() if self._only_loss is None else self._only_loss
        self._only_loss = None
        self.batches = 0
        if weight != 1 and loss is not None:
            loss = loss * weight
        if self._skips is not None:
            self.writer.after_scaled_update()
        self.session.step(loss, by, self._skips is not None and self._skips.take())

    def end_batch_without_loss(self) -> None:
        if self._skips is not None:
            self._skips.take()
        self.session.end_batch_without_loss()

    def close(self) -> None:
        self._skips = None
        self.writer.close()
        self.session.close()


class TrainerCallbackBase(Adapter):
    def __init__(
        self,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        extra: Mapping[str, Plan] | None = None,
        sync_every: int | None = None,
        control_file: ControlPath = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        schedules: Mapping[int, Plan] | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        snapshots: Snapshots | None = None,
        on_event: OnEvent = None,
        skip_non_finite: bool | None = None,
    ) -> None:
        options = Options(
            rules=rules,
            sync_every=sync_every,
            control_file=control_file,
            deadline=deadline,
            rewarm=rewarm,
            snapshots=snapshots,
            on_event=on_event,
            skip_non_finite=skip_non_finite,
        )
        self._driver = Driver(plan, TorchHost, options)
        # Those that only torch has. Pickles hold this dict, and older ones lack some of its keys.
        self._options: dict[str, Any] = {
            "extra": extra,
            "schedules": schedules,
            "process_group": process_group,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"_driver": self._driver, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.upgraded_callback_pickle(state)
        self._driver = state["_driver"]
        self._options = state["_options"]

    def _new_groups(self, optimizers: Optimizer | Sequence[Optimizer], run: RunInfo) -> Groups:
        schedules = self._options.get("schedules")
        return Groups(optimizers, run, schedules, self._options.get("extra"), self._driver.plan)

    def _new_host(
        self,
        models: Sequence[Module],
        scaler: "torch.amp.GradScaler | None",
        announce: Callable[[Decision], None],
        also: Sequence[object] = (),
        show_skipped: Callable[[int], None] | None = None,
    ) -> TorchHost:
        process_group = self._options.get("process_group")
        return TorchHost(process_group, models, scaler, announce, also, show_skipped)

    def _begin(
        self,
        groups: Groups,
        host: TorchHost,
        known: HostState,
        *,
        expects_other_writes: bool,
        rate_argument: float | None = None,
    ) -> TrainerUpdates:
        """`rate_argument` is the trainer's argument for the rate, if it has one."""
        session = groups.start_session(self._driver, host, known)
        groups.check_plan(self._driver, rate_argument)
        writer = GroupWriter(groups, host, session, expects_other_writes=expects_other_writes)
        skips = Skips.if_scaled(groups.optimizers, host.scaler, is_trial=session.is_trial)
        session.begin()
        return TrainerUpdates(session, host, writer, skips)


def modules_held_by(callbacks: Iterable[object]) -> list[Module]:
    """Such as the average of the weights that a callback keeps."""
    return [
        value
        for callback in callbacks
        for value in getattr(callback, "__dict__", {}).values()
        if isinstance(value, Module)
    ]
