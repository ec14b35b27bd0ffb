"""Refusing a plan that would do harm, and warning of one that may not do what was meant."""

import logging
import math
import warnings
from collections.abc import Iterable
from typing import NoReturn

from paceline._core import Controller, ControllerHandle, Patience, mistake_in
from paceline._driver.host import Host
from paceline._driver.plans import LOSS, RunInfo

logger = logging.getLogger("paceline")

_SHORT_PATIENCE = 20


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def check_plan(controller: Controller, host_kind: type[Host], unit: str) -> None:
    if ControllerHandle(controller).rolls_back and host_kind.restorer is None:
        raise ValueError(
            "this adapter cannot restore weights, so it cannot run a plan with Rollback. Use "
            "Stop() there, and resume from a checkpoint"
        )
    if mistake := mistake_in(controller.schedule):
        raise ValueError(mistake)
    if host_kind.steps_at_each_update and unit == "step" and (doubt := _short_patience(controller)):
        raise ValueError(doubt)


def warn_if_patience_is_short(controller: Controller) -> None:
    """For a loop of the user's own, which may step once an epoch."""
    if doubt := _short_patience(controller):
        warn(f"If step is called after each update, {doubt}")


def _short_patience(controller: Controller) -> str | None:
    for rule in controller.rules:
        if rule.metric != LOSS or rule.action is None:
            continue
        if isinstance(detector := rule.detector, Patience) and detector.patience < _SHORT_PATIENCE:
            return (
                f"{rule!r} gets the loss of every update, whose noise alone will fire it again and "
                "again. To count epochs, give it metric='val_loss', or in Keras and tensorpack "
                'give the callback unit="epoch". For the loss of each update, use Plateau()'
            )
    return None


def warn_if_lr_is_unused(run: RunInfo, lr: float | None, controller: Controller) -> None:
    """For a host that is given `lr` only to pass it on. `auto` may fall back on it."""
    if lr is not None and "lr" not in run.used and not ControllerHandle(controller).is_search:
        warn(f"lr={lr:g} has no effect, since the plan does not use the name `lr`")


def peak_of(controller: Controller, run: RunInfo) -> float:
    """The highest rate on the schedule, by sampling it."""
    if (total := run.known_total) == math.inf:
        return ControllerHandle(controller).peak
    return float(max(controller.schedule([total * i // 10_000 for i in range(10_001)])))


def warn_if_peak_differs(run: RunInfo, controller: Controller, name: str, given: float) -> None:
    """For a trainer that has an argument for the rate, which a plan may ignore or repeat."""
    if "lr" not in run.used and not math.isclose(given, peak_of(controller, run), rel_tol=0.05):
        warn(
            f"{name}={given:g} has no effect, since the plan sets the rate itself. To use it, as a "
            'sweep would, write `lr` in the plan: "cosine(lr, 0, total)"'
        )


def warn_of_join(controller: Controller, host: Host, step: int) -> None:
    if controller.metrics:
        warn(
            f"The run resumes at step {step}, but its checkpoint holds no paceline state, so "
            f"earlier cuts are lost and the rules start afresh. {host.resume_advice}"
        )


def warn_of_external_write(step: int) -> None:
    warn(
        "Something else has written the optimizer's rate, such as another scheduler or callback. "
        f"From step {step} on, the plan's rate replaces it. Put that change in the plan, or use "
        "controller.pin"
    )


def check_is_only_scheduler(callbacks: Iterable[object], kind: type) -> None:
    """Each would write its own rate over the other's."""
    if sum(isinstance(each, kind) for each in callbacks) > 1:
        raise ValueError(
            "the callbacks hold more than one paceline Scheduler, and each would set the rate. "
            "Keep one, and give it both the plan and the rules: Scheduler(plan, rules=...)"
        )


def refuse_other_schedule(name: str) -> NoReturn:
    """For a scheduler that was given rules and no plan, beside another that sets the rate."""
    raise ValueError(
        f"with no plan, paceline would hold the rate constant, and {name} would have no effect. "
        'Write that schedule as the plan, as in "cosine(lr, 0, total)", and leave the other out'
    )
