"""An LRScheduler that a paceline plan drives."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._arguments import is_number, whole, within
from paceline._core import Controller
from paceline._driver import LOSS, ControlPath, Driver, Plan, ScheduleLike
from paceline._stored import check_version, field, list_field
from paceline._text import listing
from paceline.torch._groups import Groups
from paceline.torch._losses import Batch, LossQueue
from paceline.torch._ranks import Ranks, calls_per_update, is_distributed

_VERSION = 1
_DEFAULT_PERIOD = 32
_MAX_PERIOD = 1_000_000
_WARN_WITHOUT_LOSS, _FAIL_WITHOUT_LOSS = 10, 100


class Scheduler(LRScheduler):
    """Set optimizers' rates from a plan. Call `step(loss)` once after each update.

    Args:
        optimizer: An optimizer, or a list of them. The plan gives the rate of the group whose
            initial rate is the largest, and every other group keeps its ratio to that one.
        plan: A schedule, its text, a number or a `Controller`.
        extra: Schedules for other group keys, such as `{"weight_decay": s, "betas[0]": s}`.
        sync_every: How many losses come to the host at a time. A decision takes effect at most two
            such periods late. The default is 32 for accelerator tensors and distributed runs, and
            otherwise 1, which reads each loss and acts on it at once.
        scaler: A `GradScaler`. Call `step` after `scaler.update()`, and a skipped update neither
            advances the schedule nor feeds a rule. This reads the scale on the host at each step.
        process_group: The ranks that average their losses; by default, all.
        control_file: A file of orders, as `paceline.ControlFile` reads.
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        plan: Plan,
        *,
        extra: Mapping[str, ScheduleLike] | None = None,
        sync_every: int | None = None,
        scaler: "torch.amp.GradScaler | None" = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        control_file: ControlPath = None,
    ) -> None:
        # The base class's constructor takes one optimizer, patches it and steps: it is not called.
        if sync_every is not None:
            sync_every = whole("sync_every", sync_every, 1, _MAX_PERIOD)
        self._driver = Driver(plan, control_file)
        self._controller = self._driver.controller
        self._extra = dict(extra or {})
        self._sync_every = sync_every
        self._period = sync_every or 1
        self._scaler = scaler
        self._loss_scale = None if scaler is None else scaler.get_scale()
        self._process_group = process_group
        self._ranks: Ranks | None = None
        self._queue = LossQueue()
        self._step_count = 0  # accelerate adds to this; nothing reads it.
        self._repeats_to_ignore = 0
        self._steps_without_loss = 0
        self._awaits_loss = self._driver.watches_loss
        self._is_direct = False  # Whether a step with a number needs nothing but the controller.
        self.attach(optimizer)
        self._settle()

    @property
    def controller(self) -> Controller:
        return self._controller

    @property
    def stopped(self) -> bool:
        """Whether the run has been told to stop. It turns true at the same step on every rank."""
        return self._controller.stopped

    def step(self, loss: Tensor | SupportsFloat | None = None) -> None:
        """Say that one update is done, with this loss, and set the rates for the next."""
        if self._is_direct and (loss is None or type(loss) is float):
            controller = self._controller
            self._groups.write(controller.advance(loss))
            if controller._events_recorded != self._driver.reported:
                self._driver.report()
        else:
            self._step(None if loss is None else _single("loss", loss))

    def observe(self, metric: str, value: Tensor | SupportsFloat) -> None:
        """Feed the rules on `metric` now. Every rank must call this: the value is averaged."""
        if metric not in self._controller.metrics:
            known = listing(self._controller.metrics)
            raise ValueError(
                f"no rule watches {metric!r} (the rules watch: {known}). "
                f"Correct the name, or add Rule(..., metric={metric!r}) to the plan"
            )
        number = _as_float(_single(metric, value))
        ranks = self._find_ranks()
        self._controller.observe(metric, number if ranks is None else ranks.mean(number))
        self._awaits_loss &= metric != LOSS
        self._settle()

    def attach(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Move to other optimizers. The step, the cuts and the rules carry on."""
        self._groups = Groups(optimizer, self._controller, self._extra)
        self.optimizer = self._groups.optimizers[0]

    def get_last_lr(self) -> list[float | Tensor]:
        """Each group's rate, across all the optimizers, as floats and without a host read."""
        return list(self._groups.rates())

    get_lr = get_last_lr

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return self._controller.step

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        return self._groups.initial_rates()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins. Makes no collective, so one rank alone may call it."""
        return {
            "version": _VERSION,
            "controller": self._controller.state_dict(),
            "reference_rate": self._groups.reference,
            "initial_rates": self._groups.initial_rates(),
            "losses": self._queue.state_dict(self._controller.step),
            "loss_scale": self._loss_scale,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all of the state and set the rates, or raise ValueError and change nothing."""
        check_version(state_dict, _VERSION)
        saved = field(state_dict, "controller", dict)
        reference = within("reference_rate", field(state_dict, "reference_rate", float, int), 0)
        initial_rates = list_field(state_dict, "initial_rates", float, int)
        loss_scale = field(state_dict, "loss_scale", float, int, type(None))
        period = self._sync_every or _DEFAULT_PERIOD
        queue = LossQueue.from_state(state_dict, field(saved, "step", int), period)
        self._driver.load(saved)
        self._queue, self._is_direct = queue, False
        if not queue.is_empty:
            self._period = period
        if self._scaler is not None and loss_scale is not None:
            self._loss_scale = loss_scale
        # The reference group may since have been outgrown or removed. But optimizers that were
        # built with other rates than the saved ones keep their own reference.
        if {*self._groups.initial_rates()} <= {reference, *initial_rates}:
            self._groups.set_reference(reference)
        self._settle()

    def __reduce__(self) -> tuple[Any, ...]:
        options = {
            "extra": self._extra,
            "sync_every": self._sync_every,
            "scaler": self._scaler,
            "process_group": self._process_group,
            "control_file": self._driver.control_file and self._driver.control_file.path,
        }
        arguments = (self._groups.optimizers, self._controller, options, self.state_dict())
        return object.__new__, (type(self),), arguments

    def __setstate__(self, arguments: tuple[Any, ...]) -> None:
        optimizers, controller, options, state = arguments
        Scheduler.__init__(self, optimizers, controller, **options)
        self.load_state_dict(state)

    def _step(self, loss: Tensor | float | None) -> None:
        ranks = self._find_ranks()
        if (ranks is not None and self._is_repeat()) or self._was_skipped():
            return
        if self._awaits_loss:
            self._count_missing_loss(loss)
        if isinstance(loss, Tensor):
            if not self._driver.watches_loss:
                loss = None
            elif not loss.is_cpu:
                self._period = self._sync_every or _DEFAULT_PERIOD
        has_orders = self._driver.control_file is not None
        if ranks is None:
            queued = self._driver.watches_loss and self._period > 1
        else:
            queued = self._driver.watches_loss or has_orders
        queued |= not self._queue.is_empty
        if queued:
            self._enqueue(loss, ranks)
        else:
            self._controller.advance(None if loss is None else _as_float(loss))
        self._is_direct = not (queued or has_orders or ranks or self._scaler or self._awaits_loss)
        self._settle()

    def _enqueue(self, loss: Tensor | float | None, ranks: Ranks | None) -> None:
        step = self._controller.step
        self._controller._advance_ahead()
        if (full := self._queue.add(step, loss, self._period)) is None:
            return
        control_file = self._driver.control_file
        reads_orders = ranks is not None and ranks.is_first and self._driver.look_is_due()
        full.send(ranks, control_file._orders() if control_file and reads_orders else None)
        earlier, self._queue.sent = self._queue.sent, full if self._period > 1 else None
        if earlier is not None:
            self._deliver(earlier)
        if self._period == 1:
            self._deliver(full)
        if not self._driver.watches_loss and (ranks is None or control_file is None):
            self._queue.sent = None  # Left from a checkpoint of a plan that watched the loss.

    def _deliver(self, batch: Batch) -> None:
        losses, orders = batch.read()
        self._controller._deliver(batch.first_step, losses)
        if orders is not None:
            self._controller._obey(*orders)

    def _settle(self) -> None:
        if is_distributed():
            self._driver.report()  # Orders come from the first rank, with the losses.
        else:
            self._driver.settle()
        self._groups.refresh()

    def _find_ranks(self) -> Ranks | None:
        """Asked late, because a process group may be started after the scheduler is built."""
        if not is_distributed():
            self._ranks = None
        elif self._ranks is None:
            devices = (weight.device for group in self._groups for weight in group["params"])
            self._ranks = Ranks(self._process_group, next(devices, torch.device("cpu")))
            self._period = self._sync_every or _DEFAULT_PERIOD
        return self._ranks

    def _is_repeat(self) -> bool:
        is_repeat = self._repeats_to_ignore > 0
        self._repeats_to_ignore = (self._repeats_to_ignore or calls_per_update()) - 1
        return is_repeat

    def _was_skipped(self) -> bool:
        """A skip lowers the scale. Step hooks cannot tell: fused Adam runs them anyway."""
        if self._scaler is None or self._loss_scale is None:
            return False
        previous, self._loss_scale = self._loss_scale, self._scaler.get_scale()
        fell = self._loss_scale < previous or self._loss_scale == 0
        # A scale that was loaded or set by hand may fall too, but leaves the count of good steps.
        return fell and self._scaler.state_dict()["_growth_tracker"] == 0

    def _count_missing_loss(self, loss: object) -> None:
        if loss is not None:
            self._awaits_loss = False
            return
        self._steps_without_loss += 1
        message = (
            f"rules watch the loss, but {self._steps_without_loss} steps gave none. Call "
            "step(loss), or give those rules the metric= that you pass to observe()"
        )
        if self._steps_without_loss >= _FAIL_WITHOUT_LOSS:
            raise ValueError(message)
        if self._steps_without_loss == _WARN_WITHOUT_LOSS:
            warnings.warn(message, stacklevel=4)


def _single(name: str, value: object) -> Tensor | float:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"{name} must be one real number, got a {value.dtype} tensor of shape "
                f"{tuple(value.shape)}. Reduce it first, as with .mean()"
            )
        return value
    if not is_number(value):
        raise TypeError(f"{name} must be a tensor or a number, got {type(value).__name__}")
    return float(value)


def _as_float(value: Tensor | float) -> float:
    return float(value.item()) if isinstance(value, Tensor) else value
