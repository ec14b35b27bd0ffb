"""A transformers callback that drives the optimizer's rate from a plan."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from paceline._driver import HostState, migrations
from paceline._driver.dashboards import plan_config
from paceline._driver.diagnostics import check_is_only_scheduler
from paceline._driver.hooks.deadline import DeadlineHook
from paceline._driver.host import Decision
from paceline._driver.losses import DeferredLosses
from paceline._support.callers import calling_instance
from paceline.torch._callback_base import TrainerCallbackBase, modules_held_by
from paceline.torch._groups import Groups
from paceline.transformers import _arguments
from paceline.transformers._best_model import beats_the_best, excuse_lost_updates
from paceline.transformers._dashboards import log_plan, name_the_plan_in_mlflow, take_a_row


class _First(TrainerCallback):
    """Stands before the other callbacks, so that the rows that they log have the decisions."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._scheduler._take_row(state, control, kwargs["logs"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._scheduler._finish(args, state)  # Before the loggers close their runs.


class _PacelineState(TrainerCallback, ExportableState):
    """Stands behind the other callbacks, which may ask for a save or a stop.

    It also puts the state in trainer_state.json, under this class's name. The Scheduler cannot be
    the ExportableState itself: a trainer that restores callbacks replaces them with new ones built
    from JSON, which would lose the rules.
    """

    def __init__(self, scheduler: "Scheduler | None" = None) -> None:
        self._scheduler = scheduler

    def state(self) -> dict[str, Any]:
        own = {} if self._scheduler is None else self._scheduler._state()
        return {"args": {}, "attributes": {}, "paceline": own}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._scheduler is not None:
            self._scheduler._before_saving(args, control, kwargs.get("metrics"))

    on_evaluate = on_epoch_end = on_step_end


class _StandIn:
    """Replaces the trainer's scheduler, which it would step, ask for the rate and save."""

    def __init__(self, theirs: Any, groups: Groups, state: Any) -> None:
        self.theirs, self._groups, self._state = theirs, groups, state

    def get_last_lr(self) -> list[float]:
        return self._groups.writer.rates

    def step(self, *_: object) -> None:
        """The callback sets the rates."""

    def state_dict(self) -> Any:
        """So that the run can also resume without the callback."""
        saved = self.theirs.state_dict()
        return {**saved, "last_epoch": self._state.global_step} if "last_epoch" in saved else saved

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("theirs"), name)


class Scheduler(TrainerCallbackBase, TrainerCallback):
    """A callback that sets a Trainer's rate from a plan, or adds rules to its own schedule.

    Rules on the loss get each update's training loss. Other rules get each value of their name that
    the trainer logs, such as "eval_loss", "grad_norm" or "reward". The arguments are those of
    `paceline.torch.Scheduler`, and the trainer supplies the others.

    >>> callback = Scheduler(rules="Rule(Divergence(), Rollback())")
    >>> callback = Scheduler("wsd(lr, total, warmup=warmup, decay=0.2 * total)")
    """

    _trainer: Any = None
    _has_evaluated = False
    _held_at = -1  # The step whose checkpoint was held back, until another is saved.

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._driver.has_plan and (trainer := calling_instance(Trainer, within=12)) is not None:
            name_the_plan_in_mlflow(trainer.callback_handler, self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._leave_trainer()
        # Callbacks are told neither the loss nor the trainer, and the loss is needed at each step.
        trainer = calling_instance(Trainer, within=12)
        if trainer is None:
            raise RuntimeError("this callback works only inside transformers.Trainer.train()")
        check_is_only_scheduler(trainer.callback_handler.callbacks, Scheduler)
        optimizer, loader = kwargs["optimizer"], kwargs["train_dataloader"]
        # Layer-wise optimizers sit in a dummy, and each has a scheduler that a hook steps.
        layers = getattr(getattr(optimizer, "optimizer", optimizer), "optimizer_dict", None)
        run = _arguments.run_of(trainer, loader)
        groups = self._groups_of([*layers.values()] if layers else optimizer, run)
        groups.ignore_external_writes = bool(layers)
        stored = state.stateful_callbacks.setdefault(_PacelineState.__name__, {}).get("paceline")
        saved = migrations.upgraded(stored) if stored and state.global_step else None
        self._given_rate, self._prints = args.learning_rate, state.is_world_process_zero
        groups.rates.follow_argument(args.learning_rate, saved)
        self._decisions: list[dict[str, float]] = [
            {name: float(value) for name, value in each.items()}
            for each in (saved or {}).get("decisions", ())
        ]
        models = [
            trainer.model,
            *modules_held_by(trainer.callback_handler.callbacks, torch.nn.Module),
        ]
        host = self._new_host(models, trainer.accelerator.scaler, self._announce)
        known = HostState(state.global_step, saved)
        self._start(groups, host, known, _arguments.modes_in(args), args.learning_rate)
        if self._driver.has_plan:
            _arguments.check_against_arguments(self.controller, run, trainer)
        _arguments.warn_if_never_logged(self._metrics.watched, args, state)
        epoch = _arguments.updates_per_epoch(trainer, loader)
        self._is_at_epoch_end = bool(saved and epoch and state.global_step % epoch == 0)
        self._enter_trainer(trainer, groups)
        self._unlogged_config: dict[str, str] | None = plan_config(self._driver)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._unlogged_config:  # By now every logger has started its run, whatever its place.
            log_plan(self._trainer, self._unlogged_config, replaces_schedule=self._driver.has_plan)
            self._unlogged_config = None
        # A checkpoint that was saved by its step comes before the evaluation of its epoch.
        is_due = (
            self._is_at_epoch_end
            and args.eval_strategy == "epoch"
            and args.eval_delay <= state.epoch
        )
        self._is_at_epoch_end = False
        watched = [name for name in self._metrics.watched if name.startswith("eval_")]
        if is_due and watched and not any(map(self._metrics.is_up_to_date, watched)):
            self._trainer.evaluate()
        if self.controller.stopped:  # The trainer looks at its flag only after an update.
            self._replace("get_batch_samples", lambda *_, **__: ([], None))
            control.should_training_stop = self._is_halted = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_evaluated:  # Each evaluation set is reported by itself.
            self._has_evaluated = False
            self._warn_of_missing_metrics()
        self._driver.stepper.write()
        if args.load_best_model_at_end and state.best_global_step == self._held_at:
            # The first evaluation has no checkpoint, and would keep later ones from being the best.
            state.best_metric = state.best_global_step = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish_update()  # training_step has already divided by the accumulation.
        if self._generates and self._held_saves.can_hold:
            self.safe_to_save()  # Sampling from NaN weights raises, before any loss can show them.
        if self._driver.controller.stopped:
            self._end_as_at_max_steps(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._held_at = -1

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trainer is None:
            return
        self._has_evaluated = self._has_ever_evaluated = True
        self._driver.evaluated()
        self._take_logged(kwargs["metrics"])
        if self.controller.stopped:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"
        if args.save_strategy == "best":  # The trainer decides on that save after its callbacks.
            self._driver.hook(DeferredLosses).share()

    def _finish(self, args: Any, state: Any) -> None:
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            self._driver.finish()
        trainer, self._has_logged = self._trainer, True
        self._leave_trainer()
        while self._decisions:  # No more rows will come for them to ride on.
            trainer.log(take_a_row(self._decisions))
        self._warn_of_missing_metrics()

    def _state(self) -> dict[str, Any]:
        assert self._groups is not None
        decisions = [
            {name: repr(value) for name, value in each.items()} for each in self._decisions
        ]
        return {
            **self._groups.state_dict(),
            "learning_rate": self._given_rate,
            "decisions": decisions,
        }

    def _take_row(self, state: Any, control: Any, row: dict[str, Any]) -> None:
        """An extra `log()` would take TRL's metrics off the loss's row, so decisions ride on it."""
        if "loss" in row:
            self._has_logged, was_stopped = True, self.controller.stopped
            self._take_logged(self._without_overflow(row))
            if self.controller.stopped and not was_stopped:
                self._end_as_at_max_steps(self._trainer.args, state, control)
            if self._metrics.watched:
                self._before_saving(self._trainer.args, control)
        if "loss" in row or "train_runtime" in row:
            row.update(decisions := take_a_row(self._decisions))
            state.log_history[-1].update(decisions)

    def _without_overflow(self, row: dict[str, Any]) -> dict[str, Any]:
        """Under fp16 the scaler overflows the gradients on purpose, to find its largest scale."""
        scaler, norm = self._trainer.accelerator.scaler, row.get("grad_norm") or 0
        if scaler is None or "grad_norm" not in self._metrics.watched or math.isfinite(norm):
            return row
        return row | {"grad_norm": None} if scaler.get_scale() > 1 else row

    def _before_saving(self, args: Any, control: Any, metrics: Any = None) -> None:
        if self._is_halted:
            control.should_save = control.should_evaluate = False
            return
        if control.should_training_stop:
            self._driver.finish()
            if self._driver.options.deadline is not None and control.should_evaluate:
                control.should_evaluate = self._driver.hook(DeadlineHook).has_time_to_evaluate()
        state = self._trainer.state
        if control.should_save:
            control.should_save = self._held_saves.allows(Trainer, self._ask_for_a_save)
            if not control.should_save:
                self._held_at = state.global_step
        elif self._held_saves.can_hold:
            self._held_saves.catch_up()
        if metrics and args.load_best_model_at_end and self._held_at == state.global_step:
            # They are not ruined, and the trainer will look for its best model at this very step.
            control.should_save |= beats_the_best(args, state, metrics)

    def _ask_for_a_save(self) -> None:
        self._trainer.control.should_save = True

    def _end_as_at_max_steps(self, args: Any, state: Any, control: Any) -> None:
        control.should_training_stop = True
        control.should_evaluate |= (
            args.eval_strategy == "steps" and args.eval_delay <= state.global_step
        )
        control.should_save |= args.save_strategy == "steps"

    def _warn_of_missing_metrics(self) -> None:
        """Only of a kind of row that the trainer has already logged."""
        has_row = {True: self._has_ever_evaluated, False: self._has_logged}
        later = [name for name in self._metrics.watched if not has_row[name.startswith("eval_")]]
        self._metrics.warn_if_missing(but=later)

    def _announce(self, decision: Decision) -> None:
        self._decisions.append(decision.as_metrics())
        if decision.back_to is not None and self._trainer is not None:
            excuse_lost_updates(self._trainer, decision.back_to)
        if decision.line is not None and self._prints:
            tqdm.write(decision.line)

    def _enter_trainer(self, trainer: Any, groups: Groups) -> None:
        self._trainer, self._replaced = trainer, dict[str, Any]()
        self._has_evaluated = self._has_ever_evaluated = self._has_logged = self._is_halted = False
        self._held_at = -1
        self._generates = hasattr(trainer, "generation_config") or hasattr(trainer, "use_vllm")
        training_step = trainer.training_step
        is_alone = trainer.args.gradient_accumulation_steps == 1

        def collecting_step(*args: Any, **kwargs: Any) -> Tensor:
            loss: Tensor = training_step(*args, **kwargs)
            self._collect(loss, is_alone=is_alone)
            return loss

        self._replace("training_step", collecting_step)
        trainer.lr_scheduler = _StandIn(trainer.lr_scheduler, groups, trainer.state)
        handler = trainer.callback_handler  # It is walking its list, so that is left whole.
        handler.callbacks = [_First(self), *handler.callbacks, _PacelineState(self)]

    def _replace(self, method: str, function: Callable[..., Any]) -> None:
        self._replaced.setdefault(method, vars(self._trainer).get(method))
        setattr(self._trainer, method, function)

    def _leave_trainer(self) -> None:
        self._leave_optimizers()
        trainer, self._trainer = self._trainer, None
        if trainer is None:
            return
        for method, own in self._replaced.items():
            delattr(trainer, method) if own is None else setattr(trainer, method, own)
        if isinstance(trainer.lr_scheduler, _StandIn):
            trainer.lr_scheduler = trainer.lr_scheduler.theirs
        handler = trainer.callback_handler
        handler.callbacks = [
            c for c in handler.callbacks if not isinstance(c, _First | _PacelineState)
        ]
