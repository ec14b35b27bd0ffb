"""Where a fit starts: how long its run is, how much of that is done, and what `lr` stands for."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline._driver import migrations
from paceline._driver.driver import Driver
from paceline._driver.lengths import EvenEpochs
from paceline._driver.own_rate import Overwrite, own_rate
from paceline._driver.plans import RunInfo
from paceline._driver.rate_variable import from_float32, overwrites_in
from paceline._driver.resume import HostState
from paceline._driver.stored import State
from paceline.keras._saved_state import Slot
from paceline.keras._updates import Updates

_NO_LENGTH = "The data has no length: give fit its steps_per_epoch"


class RateAtTrainBegin(NamedTuple):
    """A backup may be restored after this, and replace both."""

    shown: float
    loaded: Overwrite | None


class Start(NamedTuple):
    run: RunInfo
    known: HostState
    updates_per_epoch: float  # The whole ones. Infinite if the data has no length.


def start_of_fit(
    driver: Driver,
    updates: Updates,
    slot: Slot,
    params: Mapping[str, Any],
    epoch: int,
    rate: RateAtTrainBegin,
    earlier_overwrite: Overwrite | None,
) -> Start:
    """
    Args:
        params: The callback's, with the fit's "epochs" and "steps".
        earlier_overwrite: What the callback's last fit wrote, or None if this is its first.
    """
    applied = updates.backend.batches_applied()
    saved = migrations.upgraded(json.loads(slot.loaded)) if slot.loaded else None
    previous = None if slot.latest_fit is None else slot.latest_fit.state()
    # The state, if any, that was made when the optimizer had the count that it has now.
    own_state = next((s for s in (saved, previous) if s and s["mark"] == applied), None)
    batches = _batches_before_rollbacks(applied, own_state, updates.batches_per_update)

    counts_epochs = driver.options.unit == "epoch"
    done: int | None
    if not counts_epochs:
        epochs = EvenEpochs(params.get("steps"), updates.batches_per_update, updates.may_skip)
        run = epochs.run_info(epoch, params["epochs"], batches, _NO_LENGTH)
        done = epochs.updates_done(epoch, batches)
    elif epoch == 0 and batches and earlier_overwrite is not None:
        # A second fit counts its epochs from 0 again, and the plan goes on.
        run = RunInfo(total=params["epochs"] + driver.controller.step, epoch=1)
        done = None
    else:
        run = RunInfo(total=params["epochs"], epoch=1)
        done = epoch

    # A checkpoint may be older than the variable, which an interrupted run went on writing.
    overwrites = overwrites_in([saved, previous] if batches else [own_state])
    if batches and earlier_overwrite is not None and earlier_overwrite.own is not None:
        overwrites.append(earlier_overwrite)
    known = HostState(done, saved, previous, host_step=applied or None, follows_host=counts_epochs)
    steps = params.get("steps")
    updates_per_epoch = max(steps // updates.batches_per_update, 1) if steps else math.inf
    return Start(run.with_lr(_own_rate_or_advice(rate, overwrites)), known, updates_per_epoch)


def _own_rate_or_advice(rate: RateAtTrainBegin, plans_overwrites: list[Overwrite]) -> float | str:
    before_load = own_rate(rate.shown, [] if rate.loaded is None else [rate.loaded])
    own = None if before_load is None else own_rate(before_load, plans_overwrites)
    if own is None:
        return (
            f"An .h5 file holds only the last rate that was used ({rate.shown:g}). Write the run's "
            "own rate as a number in the plan"
        )
    return from_float32(own)


def _batches_before_rollbacks(applied: int, state: State | None, per_update: int) -> int:
    """A rollback takes the optimizer's count back with it, though the plan and the data go on."""
    if state is None or state["unit"] != "step":
        return applied
    controller = state["controller"]
    # A trial, or a save that could not wait, may also have gone back.
    has_rollback_rule = any("Rollback(" in dict(rule)["rule"] for rule in controller["rules"])
    may_lag = has_rollback_rule or any("rollback" in event for event in controller["events"])
    return max(applied, controller["step"] * per_update) if may_lag else applied
