"""The adapter for the transformers `Trainer`."""

from collections.abc import Callable
from typing import Any

from paceline._extras import needs_extra

with needs_extra("transformers"):
    from torch import Tensor
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers.trainer_callback import ExportableState

from paceline._callers import calling_instance
from paceline.torch._hosted import Hosted

__all__ = ["Scheduler"]


class _PacelineState(TrainerCallback, ExportableState):
    """Puts the state in trainer_state.json, under this class's name.

    The Scheduler cannot be the ExportableState itself: a trainer that restores callbacks replaces
    them with new ones built from JSON, which would lose the rules.
    """

    def __init__(self, get_state: Callable[[], dict[str, Any]] = dict) -> None:
        self._get_state = get_state

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "paceline": self._get_state()}


class Scheduler(Hosted, TrainerCallback):
    """A callback that sets a Trainer's rate from a plan, in place of `lr_scheduler_type`.

    Rules on the loss get each update's training loss. Other rules get the metric of their name,
    such as "eval_loss", after each evaluation. The arguments are those of
    `paceline.torch.Scheduler`.
    """

    _trainer: Any = None
    _own_training_step: Any = None

    def on_train_begin(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._leave_trainer()
        # Callbacks are told neither the loss nor the trainer, and the loss is needed at each step.
        trainer = calling_instance(Trainer, within=12)
        if trainer is None:
            raise RuntimeError("this callback works only inside transformers.Trainer.train()")
        stored: Any = state.stateful_callbacks
        saved = stored.setdefault(_PacelineState.__name__, {}).get("paceline")
        self._start([kwargs["optimizer"]], trainer.accelerator.scaler, state.global_step, saved)
        self._enter_trainer(trainer)
        control.should_training_stop |= self.controller.stopped

    def on_step_begin(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._running._settle()
        # The trainer's own scheduler still steps, to no effect, and is asked what rate to log.
        theirs = kwargs["lr_scheduler"]
        getattr(theirs, "scheduler", theirs)._last_lr = self._running.get_last_lr()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._finish_update()  # training_step has already divided by the accumulation.
        control.should_training_stop |= self.controller.stopped

    def on_evaluate(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._trainer is not None:
            self._evaluated(kwargs["metrics"])
            control.should_training_stop |= self.controller.stopped

    def on_train_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._leave_trainer()

    def _enter_trainer(self, trainer: Any) -> None:
        self._trainer, self._own_training_step = trainer, vars(trainer).get("training_step")
        training_step = trainer.training_step

        def collecting_step(*args: Any, **kwargs: Any) -> Tensor:
            loss: Tensor = training_step(*args, **kwargs)
            self._collect(loss)
            return loss

        trainer.training_step = collecting_step
        trainer.add_callback(_PacelineState(self._state))

    def _leave_trainer(self) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer is None:
            return
        del trainer.training_step
        if self._own_training_step is not None:
            trainer.training_step = self._own_training_step
        handler = trainer.callback_handler  # It may be walking its list, so that is left whole.
        handler.callbacks = [c for c in handler.callbacks if not isinstance(c, _PacelineState)]
