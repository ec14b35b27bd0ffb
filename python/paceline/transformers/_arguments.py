"""What a trainer's arguments say of the run, and checking a plan against them."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence, Sized

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import has_length

from paceline._core import Controller, ControllerHandle, Divergence, Rule, Spike
from paceline._driver.diagnostics import peak_of
from paceline._driver.plans import LOSS, RunInfo
from paceline._driver.tuned import tuned_of
from paceline._support.reporting import warn
from paceline.transformers._own_schedule import evaluation_name, follows_a_metric, own_schedule

_TUNED_RATE = "paceline_tuned_rate"  # An attribute of a trainer that has been tuned.
_NO_EPOCH = "The data set has no length, so write the plan with total, which is max_steps"
_SAME_PEAK = 0.05  # Two peaks that differ by a smaller share than this are meant to be the same.
_VALUES_NEEDED: dict[type, int] = {Divergence: 24, Spike: 16}  # As their docstrings say.


def run_of(trainer: Trainer, loader: Sized) -> RunInfo:
    total = trainer.state.max_steps
    warmup = trainer.args.get_warmup_steps(total)
    return RunInfo(
        total=total,
        epoch=updates_per_epoch(trainer, loader) or _NO_EPOCH,
        warmup=warmup,
        own_schedule=functools.partial(
            own_schedule, trainer.args, trainer.lr_scheduler, total, warmup
        ),
    )


def updates_per_epoch(trainer: Trainer, loader: Sized) -> int | None:
    if not has_length(loader):
        return None
    batches = len(loader)
    if hasattr(trainer, "get_sp_size"):  # Sequence parallelism, which older versions lack.
        batches *= trainer.get_sp_size()
    return max(math.ceil(batches / trainer.args.gradient_accumulation_steps), 1)


def modes_in(args: TrainingArguments) -> dict[str, str]:
    if args.metric_for_best_model is None:
        return {}
    return {evaluation_name(args.metric_for_best_model): "max" if args.greater_is_better else "min"}


def note_tuned_rate(trainer: Trainer, rate: float) -> None:
    """A plan with this peak is meant to replace `learning_rate`, and so gets no warning."""
    setattr(trainer, _TUNED_RATE, rate)


def check_plan_against_arguments(
    trainer: Trainer, controller: Controller, names_used: Collection[str]
) -> None:
    """For a plan that replaces the trainer's schedule."""
    if ControllerHandle(controller).is_search:
        return
    if "warmup" not in names_used:
        _check_warmup(trainer, controller)
    if "lr" not in names_used and tuned_of(controller) is None:
        _warn_if_learning_rate_is_ignored(trainer, controller)


def _check_warmup(trainer: Trainer, controller: Controller) -> None:
    warmup = trainer.args.get_warmup_steps(trainer.state.max_steps)
    schedule = controller.schedule
    rises = max(schedule(1), schedule(warmup)) > schedule(0)
    if trainer.state.global_step < warmup and not (rises or follows_a_metric(trainer.lr_scheduler)):
        raise ValueError(
            f"the arguments ask for a warm-up of {warmup} steps, and the plan, which replaces "
            "their schedule, has none. Write it in the plan, as in "
            '"cosine(lr, 0, total, warmup=warmup)" or "warmup(lr, warmup)", or set warmup_steps=0'
        )


def _warn_if_learning_rate_is_ignored(trainer: Trainer, controller: Controller) -> None:
    given = trainer.args.learning_rate
    defaults = {field.name: field.default for field in dataclasses.fields(trainer.args)}
    if given == defaults["learning_rate"]:
        return
    peak = peak_of(controller, trainer.state.max_steps)
    meant_peaks = [given, getattr(trainer, _TUNED_RATE, given)]
    if not any(math.isclose(peak, meant, rel_tol=_SAME_PEAK) for meant in meant_peaks):
        warn(
            f"learning_rate={given:g} has no effect, since the plan sets the rate itself. To use "
            'it, as a sweep would, write `lr` in the plan: "cosine(lr, 0, total)"'
        )


def warn_if_seldom_logged(trainer: Trainer, rules: Sequence[Rule]) -> None:
    """Of a rule whose metric the trainer will log never, or too seldom to be judged."""
    watched = [rule.metric for rule in rules if rule.metric != LOSS]
    args = trainer.args
    state = trainer.state
    of_evaluation = [name for name in watched if name.startswith("eval_")]
    if of_evaluation and args.eval_strategy == "no":
        warn(
            f"A rule watches {of_evaluation[0]!r}, but this trainer never evaluates. Set "
            "eval_strategy, or watch the training loss as metric='loss'"
        )
    of_training = [name for name in watched if name not in of_evaluation]
    is_too_rare = args.logging_strategy == "steps" and state.logging_steps > state.max_steps
    if of_training and (is_too_rare or args.logging_strategy == "no"):
        warn(
            f"A rule watches {of_training[0]!r}, but this trainer will not log it in its "
            f"{state.max_steps} steps. Set logging_strategy='steps' and a small logging_steps"
        )
    elif args.logging_strategy == "steps":
        _warn_if_blind(trainer, [rule for rule in rules if rule.metric in of_training])


def _warn_if_blind(trainer: Trainer, rules: Sequence[Rule]) -> None:
    """Warn of a rule on blow-ups that would spend over half of the run waiting for its values."""
    state = trainer.state
    for rule in rules:
        needed = _VALUES_NEEDED.get(type(rule.detector))
        if needed is None:
            continue
        most_steps = max(state.max_steps // (2 * needed), 1)
        if state.logging_steps > most_steps:
            warn(
                f"{rule.detector!r} needs {needed} values of {rule.metric!r}, which would take "
                f"{needed * state.logging_steps} steps, in a run of {state.max_steps}. Set "
                f"logging_steps to {most_steps} or less"
            )
