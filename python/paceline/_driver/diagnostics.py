"""Refusing a plan that would do harm, and warning of one that may not do what was meant."""

import math
from collections.abc import Collection, Iterable
from typing import NoReturn

from paceline._core import Controller, ControllerHandle, Patience, mistake_in
from paceline._driver.host import Host
from paceline._driver.plans import LOSS
from paceline._support.reporting import warn

# On the noisy loss of each update, a shorter patience than this fires by chance.
_SHORT_PATIENCE = 20
_SAMPLES_FOR_PEAK = 10_000


def check_plan(controller: Controller, host_kind: type[Host], unit: str) -> None:
    if ControllerHandle(controller).rolls_back and host_kind.restorer is None:
        raise ValueError(
            "this adapter cannot restore weights, so it cannot run a plan with Rollback. Use "
            "Stop() there, and resume from a checkpoint"
        )
    mistake = mistake_in(controller.schedule)
    if mistake is None and host_kind.steps_at_each_update and unit == "step":
        mistake = _describe_short_patience(controller)
    if mistake is not None:
        raise ValueError(mistake)


def warn_if_patience_is_short(controller: Controller) -> None:
    """For a loop of the user's own, which may step once an epoch."""
    doubt = _describe_short_patience(controller)
    if doubt is not None:
        warn(f"If step is called after each update, {doubt}")


def _describe_short_patience(controller: Controller) -> str | None:
    for rule in controller.rules:
        if rule.metric != LOSS or rule.action is None:
            continue
        detector = rule.detector
        if isinstance(detector, Patience) and detector.patience < _SHORT_PATIENCE:
            return (
                f"{rule!r} gets the loss of every update, whose noise alone will fire it again and "
                "again. To count epochs, give it metric='val_loss', or in Keras and tensorpack "
                'give the callback unit="epoch". For the loss of each update, use Plateau()'
            )
    return None


def warn_if_lr_is_unused(
    controller: Controller, lr: float | None, names_used: Collection[str]
) -> None:
    """For a scheduler that takes `lr=` only to pass it to the plan. `auto` may fall back on it."""
    if lr is not None and "lr" not in names_used and not ControllerHandle(controller).is_search:
        warn(f"lr={lr:g} has no effect, since the plan does not use the name `lr`")


def peak_of(controller: Controller, total: float) -> float:
    """The highest rate on the schedule in a run of this length, which may be infinite."""
    if total == math.inf:
        return ControllerHandle(controller).peak
    steps = [total * sample // _SAMPLES_FOR_PEAK for sample in range(_SAMPLES_FOR_PEAK + 1)]
    return float(max(controller.schedule(steps)))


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
    """Two schedulers would each write their rate over the other's."""
    if sum(isinstance(callback, kind) for callback in callbacks) > 1:
        raise ValueError(
            "the callbacks hold more than one paceline Scheduler, and each would set the rate. "
            "Keep one, and give it both the plan and the rules: Scheduler(plan, rules=...)"
        )


def refuse_other_schedule(name: str) -> NoReturn:
    """For a scheduler that was given rules and no plan, beside something that sets the rate."""
    raise ValueError(
        f"with no plan, paceline would hold the rate constant, and {name} would have no effect. "
        'Write that schedule as the plan, as in "cosine(lr, 0, total)", and leave the other out'
    )
