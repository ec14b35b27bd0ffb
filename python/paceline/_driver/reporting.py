"""What the user is told: a controller's events, and doubts about a plan."""

import logging
import math
import warnings

from paceline._core import Controller, Event, Patience, Reins
from paceline._driver.host import Host
from paceline._driver.plans import Run
from paceline._support.text import inert

logger = logging.getLogger("paceline")

_REMARKS = ("plateau", "nonfinite")
_SHORT_PATIENCE = 20


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def report(reins: Reins, host: Host) -> None:
    for event in reins.take_events():
        level = logging.WARNING if event.kind in ("nonfinite", "rollback") else logging.INFO
        line = _describe(event)
        logger.log(level, "%s", line, extra={"paceline_event": event})
        if event.kind not in _REMARKS:
            host.announce(event, None if logger.isEnabledFor(level) else f"paceline: {line}")
    for notice in reins.take_notices():
        warn(notice)


def _describe(event: Event) -> str:
    text = f"step {event.step}: {event.kind}"
    if event.metric is not None and event.value is not None:
        text += f" ({inert(event.metric)} = {event.value:.6g})"
    elif event.kind == "peak" and event.value is not None:
        text += f" (found {event.value:.3g})"
    if event.new_rate != event.old_rate:
        text += f", rate {event.old_rate:.6g} -> {event.new_rate:.6g}"
    return text


def doubt_unused_rate(run: Run, lr: float | None) -> None:
    """For a host that is given `lr` only to pass it on."""
    if lr is not None and "lr" not in run.used:
        warn(f"lr={lr:g} has no effect, since the plan does not use the name `lr`")


def doubt_other_peak(run: Run, controller: Controller, name: str, given: float) -> None:
    """For a trainer that has an argument for the rate, which a plan may ignore or repeat."""
    if "lr" in run.used:
        return
    peak = max(controller.schedule([run.total * i // 10_000 for i in range(10_001)]))
    if not math.isclose(given, peak, rel_tol=0.05):
        warn(
            f"{name}={given:g} has no effect, since the plan sets the rate itself. To use it, as a "
            'sweep would, write `lr` in the plan: "cosine(lr, 0, total)"'
        )


def warn_of_other_writer(step: int) -> None:
    warn(
        "Something else has written the optimizer's rate, such as another scheduler or callback. "
        f"From step {step} on, the plan's rate replaces it. Put that change in the plan, or use "
        "controller.pin"
    )


def doubt_short_patience(controller: Controller) -> None:
    """For a host that gives the loss of each update."""
    for rule in controller.rules:
        if rule.metric != "loss" or rule.action is None:
            continue
        if isinstance(detector := rule.detector, Patience) and detector.patience < _SHORT_PATIENCE:
            warn(
                f"{rule!r} gets the loss of every update, whose noise alone will fire it again and "
                "again. To count epochs, give it metric='val_loss', or the callback unit='epoch'. "
                "For each update's loss, use Plateau() or Trend(window)"
            )
