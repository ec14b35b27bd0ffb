"""The Lightning adapter."""

import warnings
from collections.abc import Mapping
from typing import Any

from paceline._extras import needs_extra

with needs_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.trainer.states import TrainerFn
    from torch import Tensor

from paceline.torch._hosted import Hosted

__all__ = ["Scheduler"]


class Scheduler(Hosted, Callback):
    """A callback that sets the rates of a trainer's optimizers from a plan, once per update.

    Rules on the loss get what `training_step` returns, averaged over accumulated batches. Other
    rules get the logged metric of their name after each validation, or after each epoch if there is
    no validation. The arguments are those of `paceline.torch.Scheduler`.
    """

    _loaded: dict[str, Any] | None = None
    _global_step = 0

    @property
    def state_key(self) -> str:
        return "paceline.Scheduler"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or ({} if self._scheduler is None else self._state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # The optimizers do not exist yet.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.lr_scheduler_configs:
            warnings.warn(
                "paceline sets the rate, so the scheduler from configure_optimizers has no effect",
                stacklevel=1,
            )
        self._global_step = trainer.global_step
        saved, self._loaded = self._loaded, None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning counts each optimizer's step; here they make one update together.
        updates = trainer.global_step // max(len(trainer.optimizers), 1)
        self._start(trainer.optimizers, scaler, updates, saved)
        trainer.should_stop |= self.controller.stopped

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._running._settle()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self._collect(loss)
        if trainer.global_step == self._global_step:
            return
        self._global_step = trainer.global_step
        if pl_module.automatic_optimization and not self._losses:
            return  # training_step returned None, and so skipped the update.
        # Lightning has divided each loss by the accumulation, even in an epoch's short last group.
        self._finish_update(trainer.accumulate_grad_batches / max(len(self._losses), 1))
        trainer.should_stop |= self.controller.stopped

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._feed_metrics(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._feed_metrics(trainer)

    def _feed_metrics(self, trainer: Trainer) -> None:
        self._evaluated(trainer.callback_metrics)
        trainer.should_stop |= self.controller.stopped
