"""Reading the states and the pickles of earlier format versions.

Pickles name classes by their modules, so `Driver` and the hosts must stay where they are, or be
listed in `RENAMED`.
"""

import sys
from collections.abc import Mapping
from typing import Any

from paceline._driver.host import Host
from paceline._driver.plans import RunInfo
from paceline._driver.state import (
    NUMBER,
    OPTIONAL_NUMBER,
    VERSION,
    State,
    field,
    list_field,
    rows_in,
)
from paceline.parsing import parse

RENAMED = {("paceline._driver.plans", "Run"): RunInfo}
for (_module, _name), _kind in RENAMED.items():
    setattr(sys.modules[_module], _name, _kind)

# The keys that version 1 added to an optimizer's groups.
GROUP_RATIO, GROUP_DECAY = "paceline_ratio", "initial_weight_decay"


def upgraded(state: Any) -> State:
    """Any adapter's state, as the newest version has it."""
    if isinstance(state, Mapping) and "last_epoch" in state and "version" not in state:
        raise ValueError(
            "this is the state of one of torch's own schedulers. To join its run, leave it out, "
            "and set scheduler.last_epoch to the number of updates done"
        )
    version = field(state, "version", int)
    if not 1 <= version <= VERSION:
        origin = "from a newer paceline" if version > VERSION else "which is unknown"
        raise ValueError(
            f"state has format version {version}, {origin}: this one reads up to version {VERSION}"
        )
    newest: State = state
    for upgrade in (_from_version_1, _from_version_2)[version - 1 :]:
        newest = upgrade(newest)
    if field(newest, "unit", str, type(None)) not in ("step", "epoch", None):
        raise ValueError("state is damaged: its 'unit' is neither 'step' nor 'epoch'")
    field(newest, "mark", int, type(None))
    if len(list_field(newest, "lr", *OPTIONAL_NUMBER)) != 2:
        raise ValueError("state is damaged: 'lr' must hold two values")
    return newest


def _from_version_2(state: State) -> State:
    """It had no hooks, no late skips and no optimizer's default rate."""
    fed_at = rows_in(state, "observed", (str,), (int,))
    # It did not record what the program had applied by hand, but those events have no metric.
    events = list_field(field(state, "controller", dict), "events", list, dict)
    by_hand = [e[1] for e in events if isinstance(e, list) and e[:1] == [0] and e[2:3] == [""]]
    new = {**state, "version": 3, "observed": [["metrics", fed_at], ["manual_changes", by_hand]]}
    new["pending"] = [[*row, 0, False] for row in list_field(state, "pending", list, tuple)]
    if "groups" in state:
        new["groups"] = [[*row, None] for row in list_field(state, "groups", list, tuple)]
    return new


def _from_version_1(state: State) -> State:
    """Each adapter had its own shape."""
    if "scheduler" in state:  # Lightning's and transformers'.
        observed = [list(pair) for pair in field(state, "observed_at", dict).items()]
        return {**_from_version_1(field(state, "scheduler", dict)), "observed": observed}
    controller = field(state, "controller", dict)
    new = {"version": 2, "controller": controller, "pending": [], "observed": []}
    new["lr"] = [None, None]
    new |= {"unit": state.get("unit"), "mark": state.get("batches", state.get("global_step"))}
    if new["mark"] is None:  # torch's.
        rates = list_field(state, "initial_rates", *NUMBER)
        reference = field(state, "reference_rate", *NUMBER)
        new["reference_rate"] = reference
        new["groups"] = [[r, r / reference if reference else 1.0, r, None] for r in rates]
        new["loss_scale"] = field(state, "loss_scale", *OPTIONAL_NUMBER)
        new["pending"] = _pending_in_version_1(field(state, "losses", dict), controller)
    return new


def _pending_in_version_1(batches: object, controller: object) -> list[list[Any]]:
    losses = [v for key in ("sent", "filling") for v in list_field(batches, key, *OPTIONAL_NUMBER)]
    if len(losses) > (end := field(controller, "step", int)):
        raise ValueError(f"state is damaged: it holds more losses than its {end} steps gave")
    if not losses:
        return []
    schedule, rows = parse(field(controller, "schedule", str)), []
    for step, loss in enumerate(losses, end - len(losses)):
        rate = schedule(step)
        rows.append([step, step, rate, False, schedule(step + 1) - rate > 2e-15 * abs(rate), loss])
    return rows


def upgraded_driver_pickle(state: dict[str, Any]) -> dict[str, Any]:
    if "plan" not in state:  # Version 1.
        state = {name: state[name] for name in ("controller", "control_file")} | {"plan": None}
    return {"host": Host, "is_late": state["plan"] is not None, **state}


def upgraded_callback_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept two of the driver's options in the callback."""
    options = state["_driver"].options
    if "sync_every" in state.get("_options", ()):
        options.sync_every = state["_options"]["sync_every"]
    if "_by_step" in state:
        options.unit = "step" if state["_by_step"] else "epoch"
    return state
