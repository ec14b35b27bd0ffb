"""The adapter for the transformers `Trainer`."""

import math
from collections.abc import Callable
from typing import Any

from paceline._support.extras import needs_extra

with needs_extra("transformers"):
    from torch import Tensor
    from tqdm.auto import tqdm
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_callback import ExportableState
    from transformers.trainer_utils import has_length

from paceline._core import Event
from paceline._driver import Run, doubt_other_peak, warn
from paceline._support.callers import calling_instance
from paceline.torch._engine import Engine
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


class _StandIn:
    """Replaces the trainer's scheduler, which it would step, ask for the rate and save."""

    def __init__(self, theirs: Any, engine: Engine, state: Any) -> None:
        self.theirs, self._engine, self._state = theirs, engine, state

    def get_last_lr(self) -> list[Any]:
        """It is asked at every update, just after the write."""
        records = self._engine._groups.plain_records
        return [record[2] for record in records] if records else self._engine.get_last_lr()

    def step(self, *_: object) -> None:
        """The callback sets the rates."""

    def state_dict(self) -> Any:
        """So that the run can also resume without the callback."""
        saved = self.theirs.state_dict()
        return {**saved, "last_epoch": self._state.global_step} if "last_epoch" in saved else saved

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("theirs"), name)


class Scheduler(Hosted, TrainerCallback):
    """A callback that sets a Trainer's rate from a plan, in place of `lr_scheduler_type`.

    Rules on the loss get each update's training loss. Other rules get the metric of their name,
    such as "eval_loss", after each evaluation. The arguments are those of
    `paceline.torch.Scheduler`, and the trainer supplies the others.

    >>> callback = Scheduler("wsd(lr, total, warmup=0.01 * total, decay=0.2 * total)")
    """

    _trainer: Any = None
    _has_evaluated = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._leave_trainer()
        # Callbacks are told neither the loss nor the trainer, and the loss is needed at each step.
        trainer = calling_instance(Trainer, within=12)
        if trainer is None:
            raise RuntimeError("this callback works only inside transformers.Trainer.train()")
        optimizer = kwargs["optimizer"]
        # Layer-wise optimizers sit in a dummy, and each has a scheduler that a hook steps.
        layers = getattr(getattr(optimizer, "optimizer", optimizer), "optimizer_dict", None)
        run = _run_of(trainer, kwargs["train_dataloader"])
        groups = self._groups_of([*layers.values()] if layers else optimizer, run)
        groups.shares.has_company = bool(layers)
        saved = state.stateful_callbacks.setdefault(_PacelineState.__name__, {}).get("paceline")
        self._given_rate = args.learning_rate
        groups.shares.follow_argument(args.learning_rate, saved if state.global_step else None)
        self._decisions: dict[str, float] = {}
        self._prints = state.is_world_process_zero
        host = trainer.model, trainer.accelerator.scaler, self._announce
        self._running = self._start(groups, state.global_step, saved, *host)
        if args.learning_rate != TrainingArguments.learning_rate:
            doubt_other_peak(run, self.controller, "learning_rate", args.learning_rate)
        if args.eval_strategy == "no" and self._driver.other_metrics:
            warn(
                f"A rule watches {self._driver.other_metrics[0]!r}, but this trainer never "
                "evaluates. Set eval_strategy, or watch the training loss as metric='loss'"
            )
        self._enter_trainer(trainer)
        control.should_training_stop |= self._driver.stopped

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_evaluated:  # Each evaluation set is reported by itself.
            self._has_evaluated = False
            self._driver.check_metrics()
        self._running._groups.write()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # training_step has already divided by the accumulation.
        skipped = self._may_skip and self._trainer.accelerator.optimizer_step_was_skipped
        self._finish_update(self._running, skipped=skipped)
        if self._decisions:
            self._log_decisions(control)
        if self._driver.stopped:
            self._end_as_at_max_steps(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trainer is None:
            return
        self._has_evaluated = True
        self._driver.evaluated(kwargs["metrics"])
        self._running._groups.write()
        self._log_decisions(control)
        if self._driver.stopped:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._running.flush()
        self._leave_trainer()
        self._driver.check_metrics()

    def _state(self) -> dict[str, Any]:
        return {**self._running.state_dict(), "learning_rate": self._given_rate}

    def _end_as_at_max_steps(self, args: Any, state: Any, control: Any) -> None:
        control.should_training_stop = True
        control.should_evaluate |= (
            args.eval_strategy == "steps" and args.eval_delay <= state.global_step
        )
        control.should_save |= args.save_strategy == "steps"

    def _announce(self, event: Event, line: str | None) -> None:
        self._decisions[f"paceline/{event.kind}"] = event.new_rate
        if line is not None and self._prints:
            tqdm.write(line)

    def _log_decisions(self, control: Any) -> None:
        if self._decisions:
            decisions, self._decisions, should_log = self._decisions, {}, control.should_log
            self._trainer.log(decisions)
            control.should_log = should_log  # Logging clears it.

    def _enter_trainer(self, trainer: Any) -> None:
        self._trainer, self._own_training_step = trainer, vars(trainer).get("training_step")
        self._has_evaluated = False
        self._may_skip = trainer.accelerator.scaler is not None or trainer.is_deepspeed_enabled
        training_step = trainer.training_step
        is_alone = trainer.args.gradient_accumulation_steps == 1

        def collecting_step(*args: Any, **kwargs: Any) -> Tensor:
            loss: Tensor = training_step(*args, **kwargs)
            self._collect(loss, is_alone=is_alone)
            return loss

        trainer.training_step = collecting_step
        trainer.lr_scheduler = _StandIn(trainer.lr_scheduler, self._running, trainer.state)
        trainer.add_callback(_PacelineState(self._state))

    def _leave_trainer(self) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer is None:
            return
        del trainer.training_step
        if self._own_training_step is not None:
            trainer.training_step = self._own_training_step
        if isinstance(trainer.lr_scheduler, _StandIn):
            trainer.lr_scheduler = trainer.lr_scheduler.theirs
        handler = trainer.callback_handler  # It may be walking its list, so that is left whole.
        handler.callbacks = [c for c in handler.callbacks if not isinstance(c, _PacelineState)]


def _run_of(trainer: Any, loader: Any) -> Run:
    epoch: float | str = (
        "The data set has no length, so write the plan with total, which is max_steps"
    )
    if has_length(loader):
        batches = len(loader) * getattr(trainer, "get_sp_size", lambda: 1)()
        epoch = max(math.ceil(batches / trainer.args.gradient_accumulation_steps), 1)
    return Run(total=trainer.state.max_steps, epoch=epoch)
