"""What the driver may ask of torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline._core import Event
from paceline._driver import Host
from paceline.torch import _snapshots
from paceline.torch._groups import layers_of
from paceline.torch._losses import Slots
from paceline.torch._ranks import Ranks, is_distributed
from paceline.torch._tensors import single


class TorchHost(Host):
    rolls_back = "itself"
    resume_advice = "Start the run with this callback to have that state saved"
    single = staticmethod(single)

    def __init__(
        self,
        process_group: Any = None,
        model: torch.nn.Module | None = None,
        scaler: Any = None,
        announce: Callable[[Event, str | None], None] | None = None,
    ) -> None:
        self.process_group, self.model, self.scaler = process_group, model, scaler
        self.optimizers: list[Any] = []
        self._announce = announce
        self._ranks: Ranks | None = None
        self._first_scaler_state: dict[str, Any] | None = None

    def ranks(self) -> Ranks | None:
        if not is_distributed():
            self._ranks = None
        elif self._ranks is None:
            groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
            devices = (weight.device for group in groups for weight in group["params"])
            self._ranks = Ranks(self.process_group, next(devices, torch.device("cpu")))
        return self._ranks

    def is_on_device(self, loss: object) -> bool:
        return isinstance(loss, Tensor) and not loss.is_cpu

    def carrier(self, period: int) -> Slots:
        return Slots(period, self.ranks())

    def announce(self, event: Event, line: str | None) -> None:
        if self._announce is not None:
            self._announce(event, line)

    def snapshot_bytes(self) -> int:
        return _snapshots.size_in_bytes(self.optimizers, self.model)

    def snapshot(self, old: Any) -> Any:
        if self.scaler is not None and self._first_scaler_state is None:
            self._first_scaler_state = self.scaler.state_dict()
        return _snapshots.take(self.optimizers, self.model, old)

    def restore(self, snapshot: Any) -> None:
        _snapshots.restore(self.optimizers, self.model, snapshot)
        if self._first_scaler_state:  # Each NaN has halved the scale, perhaps to nothing.
            self.scaler.load_state_dict(self._first_scaler_state)

    def check_that_it_can_roll_back(self) -> None:
        layers = (layer for optimizer in self.optimizers for layer in layers_of(optimizer))
        if any(k.__module__.startswith("deepspeed") for each in layers for k in type(each).__mro__):
            raise ValueError(
                "DeepSpeed keeps weights that its optimizer's groups do not show, so a plan with "
                "Rollback cannot restore them. Use Stop(), and resume from a checkpoint"
            )
