"""What the driver may ask of torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline._core import Stepper
from paceline._driver import Host
from paceline._driver.host import Decision
from paceline._driver.ranks import Ranks as AnyRanks
from paceline.torch._losses import TensorBuffer
from paceline.torch._optimizers import comes_from, layers_of, unwrapped, with_nested
from paceline.torch._ranks import Ranks, is_distributed
from paceline.torch._tensors import to_scalar
from paceline.torch._weights import TorchWeights


class TorchHost(Host):
    restorer = "host"
    defers_losses = True
    resume_advice = "Start the run with this callback to have that state saved"

    def __init__(
        self,
        process_group: Any = None,
        models: Sequence[torch.nn.Module] = (),
        scaler: Any = None,
        announce: Callable[[Decision], None] | None = None,
    ) -> None:
        """`models` has the model, and other modules that its trainer keeps, such as averages."""
        self.process_group, self.models, self.scaler = process_group, list(models), scaler
        self.optimizers: list[Any] = []
        self.also: Sequence[Any] = ()  # What the trainer adds to `Snapshots.also`.
        self._announce = announce
        self._ranks: Ranks | None = None
        self._weights: TorchWeights | None = None

    def connect(self, stepper: Stepper) -> None:
        stepper.take_tensors(Tensor, torch.is_grad_enabled, torch._C._set_grad_enabled)
        if torch.distributed.is_available():  # So that a step sees a process group start or end.
            stepper.watch(torch.distributed.distributed_c10d._world, "_default_pg")

    def ranks(self) -> Ranks | None:
        if not is_distributed():
            self._ranks = None
        elif self._ranks is None:
            groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
            devices = (weight.device for group in groups for weight in group["params"])
            self._ranks = Ranks(self.process_group, next(devices, torch.device("cpu")))
        return self._ranks

    def to_scalar(self, name: str, value: Any) -> Tensor | float | None:
        return to_scalar(name, value)

    def is_on_device(self, value: object) -> bool:
        return isinstance(value, Tensor) and not value.is_cpu

    def loss_buffer(self, size: int, ranks: AnyRanks | None, like: object = None) -> TensorBuffer:
        device = like.device if isinstance(like, Tensor) else torch.device("cpu")
        return TensorBuffer(size, self.ranks() if ranks else None, device)

    def weights(self, also: Sequence[Any] = ()) -> TorchWeights:
        if self._weights is None or self._weights.optimizers is not self.optimizers:
            also = [*also, *self.also]
            self._weights = TorchWeights(self.optimizers, self.models, also, self.scaler)
        return self._weights

    def admit_new_weights(self) -> None:
        if self._weights is not None:
            self._weights.admit_new()

    def why_it_cannot_restore(self) -> str | None:
        advice = (
            "so a plan with Rollback cannot restore them. Use Stop(), and resume from a checkpoint"
        )
        if any(comes_from(each, "deepspeed") for o in self.optimizers for each in layers_of(o)):
            return f"DeepSpeed keeps weights that its optimizer's groups do not show, {advice}"
        for optimizer in map(unwrapped, self.optimizers):
            if not any(isinstance(getattr(o, "state", None), dict) for o in with_nested(optimizer)):
                return f"{type(optimizer).__name__} keeps its moments in no `state`, {advice}"
        return None

    def announce(self, decision: Decision) -> None:
        if self._announce is not None:
            self._announce(decision)


class LoopHost(TorchHost):
    """For a loop of the user's own, which may not have passed its model."""

    steps_at_each_update = False

    def check_rollback(self) -> None:
        super().check_rollback()
        if not self.models:
            raise ValueError(
                "a plan with Rollback needs model=, or it would miss buffers such as batch norm's: "
                "Scheduler(optimizer, plan, model=model)"
            )
