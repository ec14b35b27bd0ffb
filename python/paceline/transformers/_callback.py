"""A transformers callback that drives the optimizer's rate from a plan."""

import functools
from collections.abc import Sized
from typing import Any

from torch.optim import Optimizer
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from paceline._driver import migrations
from paceline._driver.dashboards import plan_config
from paceline._driver.diagnostics import check_is_only_scheduler
from paceline._driver.host import Decision
from paceline._driver.resume import HostState
from paceline._support.patches import Patches
from paceline.torch._callback_base import TrainerCallbackBase, modules_held_by
from paceline.torch._optimizers import innermost
from paceline.transformers import _arguments, _internals
from paceline.transformers._dashboards import SCHEDULER_TYPE, UnloggedDecisions
from paceline.transformers._training import Training, stored_state_in


class Scheduler(TrainerCallbackBase, TrainerCallback):
    """A callback that sets a Trainer's rate from a plan, or adds rules to its own schedule.

    Rules on the loss get each update's training loss. Other rules get each value of their name that
    the trainer logs, such as "eval_loss", "grad_norm" or "reward".

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
            The trainer supplies `total`, `epoch` and `warmup`. By default it is the schedule that
            the trainer's arguments describe.
        rules, extra, sync_every, control_file, process_group: As for `paceline.torch.Scheduler`.
        schedules, rewarm, deadline, snapshots, on_event, skip_non_finite: Likewise.

    >>> callback = Scheduler(rules="Rule(Divergence(), Rollback())")
    >>> callback = Scheduler("wsd(lr, total, warmup=warmup, decay=0.2 * total)")
    """

    # A pickle holds neither of these.
    _training: Training | None = None  # The latest.
    _mlflow_patches: Patches | None = None

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = _internals.calling_trainer()
        if trainer is not None and self._driver.has_plan:
            self._mlflow_patches = self._mlflow_patches or Patches()
            _internals.correct_mlflows_arguments(
                trainer, self, SCHEDULER_TYPE, self._mlflow_patches
            )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._training is not None:  # An error may have ended the last run.
            self._training.close()
        trainer = _internals.calling_trainer()
        if trainer is None:
            raise RuntimeError("this callback works only inside transformers.Trainer.train()")
        check_is_only_scheduler(trainer.callback_handler.callbacks, Scheduler)
        self._training = self._start(trainer, kwargs["optimizer"], kwargs["train_dataloader"])

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self._training is not None
        self._training.begin_epoch(control)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self._training is not None
        self._training.begin_step()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self._training is not None
        self._training.end_step(control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._training is not None and self._training.is_open:
            self._training.take_evaluation(kwargs["metrics"], control)

    def _start(self, trainer: Trainer, optimizer: Optimizer, loader: Sized) -> Training:
        args = trainer.args
        step = trainer.state.global_step
        stored = stored_state_in(trainer.state)
        saved = migrations.upgraded(stored) if stored else None
        decisions = UnloggedDecisions(saved.get("decisions", ()) if saved else ())

        layers = _optimizers_of_layers(optimizer)
        groups = self._new_groups(layers or optimizer, _arguments.run_of(trainer, loader))
        # A checkpoint replaces the groups' rates, even if the run has been given a new one.
        if saved and saved.get("learning_rate"):
            groups.rates.scale_saved_rates(saved, args.learning_rate / saved["learning_rate"])
        assert trainer.model is not None
        host = self._new_host(
            models=[trainer.model, *modules_held_by(trainer.callback_handler.callbacks)],
            scaler=trainer.accelerator.scaler,
            announce=functools.partial(_announce, trainer, decisions),
        )
        updates = self._begin(
            groups,
            host,
            HostState(step, saved, modes=_arguments.modes_in(args)),
            expects_other_writes=bool(layers),
            rate_argument=args.learning_rate,
        )
        if self._driver.has_plan:
            names_used = groups.names_used(self._driver)
            _arguments.check_plan_against_arguments(trainer, self.controller, names_used)
        _arguments.warn_if_seldom_logged(trainer, self.controller.rules)
        epoch = _arguments.updates_per_epoch(trainer, loader)
        return Training(
            trainer,
            updates,
            decisions,
            plan_config(self._driver),
            has_plan=self._driver.has_plan,
            resumes_at_epoch_end=bool(saved and epoch and step % epoch == 0),
        )


def _optimizers_of_layers(optimizer: Optimizer) -> list[Optimizer]:
    """Layer-wise optimizers sit in a dummy, and each has a scheduler that a hook steps."""
    by_weight = getattr(innermost(optimizer), "optimizer_dict", None) or {}
    return list(by_weight.values())


def _announce(trainer: Trainer, decisions: UnloggedDecisions, decision: Decision) -> None:
    decisions.add(decision)
    if decision.line is not None and trainer.state.is_world_process_zero:
        tqdm.write(decision.line)
