"""What a trainer's arguments say of the run, and checking a plan against them."""

import dataclasses
import math
from typing import Any
from weakref import WeakKeyDictionary

from transformers.trainer_utils import has_length

from paceline._core import Controller, ControllerHandle
from paceline._driver import RunInfo, warn
from paceline._driver.diagnostics import peak_of, warn_if_peak_differs
from paceline.transformers._own_schedule import follows_a_metric, own_schedule

# What `tune` found for each trainer. A plan with that peak is meant to replace `learning_rate`.
tuned_rates: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


def run_of(trainer: Any, loader: Any) -> RunInfo:
    total, epoch = trainer.state.max_steps, updates_per_epoch(trainer, loader)
    warmup = trainer.args.get_warmup_steps(total)
    no_length = "The data set has no length, so write the plan with total, which is max_steps"
    run = RunInfo(total=total, epoch=epoch or no_length, warmup=warmup)
    scheduler = trainer.lr_scheduler
    run.own_schedule = lambda: own_schedule(trainer.args, scheduler, total, warmup)
    return run


def updates_per_epoch(trainer: Any, loader: Any) -> int | None:
    if not has_length(loader):
        return None
    batches = len(loader) * getattr(trainer, "get_sp_size", lambda: 1)()
    updates: int = max(math.ceil(batches / trainer.args.gradient_accumulation_steps), 1)
    return updates


def modes_in(args: Any) -> dict[str, str]:
    if (name := args.metric_for_best_model) is None:
        return {}
    name = name if name.startswith("eval_") else f"eval_{name}"
    return {name: "max" if args.greater_is_better else "min"}


def check_against_arguments(controller: Controller, run: RunInfo, trainer: Any) -> None:
    """For a plan that replaces the trainer's schedule."""
    args, schedule = trainer.args, controller.schedule
    warmup, is_auto = args.get_warmup_steps(run.total), ControllerHandle(controller).is_search
    rises = (
        is_auto
        or "warmup" in run.used
        or schedule(1) > schedule(0)
        or schedule(warmup) > schedule(0)
    )
    if trainer.state.global_step < warmup and not (rises or follows_a_metric(trainer.lr_scheduler)):
        raise ValueError(
            f"the arguments ask for a warm-up of {warmup} steps, and the plan, which replaces "
            "their schedule, has none. Write it in the plan, as in "
            '"cosine(lr, 0, total, warmup=warmup)" or "warmup(lr, warmup)", or set warmup_steps=0'
        )
    default = next(
        each.default for each in dataclasses.fields(args) if each.name == "learning_rate"
    )
    tuned = tuned_rates.get(trainer)
    is_tuned = tuned is not None and math.isclose(tuned, peak_of(controller, run), rel_tol=0.05)
    if args.learning_rate != default and not (is_auto or is_tuned):
        warn_if_peak_differs(run, controller, "learning_rate", args.learning_rate)


def warn_if_never_logged(watched: list[str], args: Any, state: Any) -> None:
    if args.eval_strategy == "no" and (names := [n for n in watched if n.startswith("eval_")]):
        warn(
            f"A rule watches {names[0]!r}, but this trainer never evaluates. Set eval_strategy, or "
            "watch the training loss as metric='loss'"
        )
    is_too_rare = args.logging_strategy == "steps" and state.logging_steps > state.max_steps
    names = [name for name in watched if not name.startswith("eval_")]
    if names and (is_too_rare or args.logging_strategy == "no"):
        warn(
            f"A rule watches {names[0]!r}, but this trainer will not log it in its "
            f"{state.max_steps} steps. Set logging_strategy='steps' and a small logging_steps"
        )
