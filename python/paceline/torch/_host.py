"""What a session may ask of torch."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from paceline._core import Stepper
from paceline._driver.host import Decision, Host
from paceline._support.patches import Patches
from paceline._support.ranks import Ranks
from paceline.torch import _internals
from paceline.torch._losses import TensorBuffer
from paceline.torch._optimizers import is_under_deepspeed, weights_in, why_state_is_out_of_reach
from paceline.torch._ranks import TorchRanks, is_distributed
from paceline.torch._state.training_state import TorchState
from paceline.torch._tensors import to_scalar

_CPU = torch.device("cpu")
_MODEL_ADVICE = (
    "needs model=, or it would miss buffers such as batch norm's: "
    "Scheduler(optimizer, plan, model=model)"
)


class TorchHost(Host):
    restorer = "host"
    defers_losses = True
    resume_advice = "Start the run with this callback to have that state saved"

    def __init__(
        self,
        process_group: "torch.distributed.ProcessGroup | None",
        models: Sequence[Module],
        scaler: "torch.amp.GradScaler | None",
        announce: Callable[[Decision], None] | None = None,
        also: Sequence[object] = (),
        show_skipped: Callable[[int], None] | None = None,
    ) -> None:
        """
        Args:
            models: The model, and other modules that its trainer keeps, such as averages.
            also: What the trainer adds to `Snapshots.also`.
        """
        self.process_group = process_group
        self.models = list(models)
        self.scaler = scaler
        self.optimizers: list[Optimizer] = []  # The list of the `Groups` that is being driven.
        self._announce = announce
        self._show_skipped = show_skipped
        self._also = also
        self._restore_listeners: list[Callable[[], None]] = []
        self._ranks: TorchRanks | None = None
        self._states: weakref.WeakSet[TorchState] = weakref.WeakSet()

    def connect(self, stepper: Stepper) -> None:
        _internals.connect_stepper(stepper)

    def ranks(self) -> TorchRanks | None:
        if not is_distributed():
            self._ranks = None
        elif self._ranks is None:
            devices = (weight.device for weight in weights_in(self.optimizers))
            self._ranks = TorchRanks(self.process_group, next(devices, _CPU))
        return self._ranks

    def to_scalar(self, name: str, value: object) -> Tensor | float | None:
        return to_scalar(name, value)

    def is_on_device(self, value: object) -> bool:
        return isinstance(value, Tensor) and not value.is_cpu

    def loss_buffer(self, size: int, ranks: Ranks | None, like: object = None) -> TensorBuffer:
        device = like.device if isinstance(like, Tensor) else _CPU
        return TensorBuffer(size, None if ranks is None else self.ranks(), device)

    def training_state(self, also: Sequence[object]) -> TorchState:
        state = TorchState(
            self.optimizers,
            self.models,
            [*also, *self._also],
            self.scaler,
            on_restore=self._restore_listeners,
            ranks=self.ranks,
        )
        self._states.add(state)
        return state

    def on_restore(self, listener: Callable[[], None], patches: Patches) -> None:
        """Call it each time that a snapshot has been put into the model."""
        listeners = self._restore_listeners
        listeners.append(listener)
        patches.on_undo(lambda: listeners.remove(listener))

    def admit_new_weights(self) -> None:
        """A group has been added to an optimizer."""
        for state in self._states:
            state.admit_new_weights()

    def why_it_cannot_restore(self) -> str | None:
        reason = why_state_is_out_of_reach(self.optimizers)
        if reason is None:
            return None
        return (
            f"{reason}, so a plan with Rollback cannot restore them. Use Stop(), and resume from a "
            "checkpoint"
        )

    def why_it_cannot_drop(self) -> str | None:
        if is_under_deepspeed(self.optimizers):
            return "DeepSpeed keeps the gradients to itself, and has its own check for overflows"
        return None

    def show_skipped(self, count: int) -> None:
        if self._show_skipped is not None:
            self._show_skipped(count)

    def announce(self, decision: Decision) -> None:
        if self._announce is not None:
            self._announce(decision)


class LoopHost(TorchHost):
    """For a loop of the user's own, which may not have passed its model."""

    steps_at_each_update = False

    def check_rollback(self) -> None:
        super().check_rollback()
        if not self.models:
            raise ValueError(f"a plan with Rollback {_MODEL_ADVICE}")

    def check_branch(self) -> None:
        if not self.models:
            raise ValueError(f"branch {_MODEL_ADVICE}")
        reason = why_state_is_out_of_reach(self.optimizers)
        if reason is not None:
            raise ValueError(
                f"branch: {reason}, so the run cannot be put back. Resume from a checkpoint "
                "instead, and apply the action there"
            )
