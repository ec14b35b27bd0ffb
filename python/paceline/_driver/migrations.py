"""Reading the states and the pickles of earlier format versions.

Pickles name classes by their modules, so `Driver`, `RunInfo` and the hosts must keep theirs.
"""

from collections.abc import Mapping
from typing import Any

from paceline._driver.host import Host
from paceline._driver.stored import (
    NUMBER,
    OPTIONAL_NUMBER,
    VERSION,
    State,
    field,
    list_field,
    rows_in,
)
from paceline.parsing import parse

# The keys that version 1 added to an optimizer's groups.
GROUP_RATIO = "paceline_ratio"
GROUP_DECAY = "initial_weight_decay"

_ROUNDING = 2e-15  # A rate that grows by a smaller share than this has not risen.


def upgraded(state: State) -> State:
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
    if version <= 1:
        state = _from_version_1(state)
    if version <= 2:
        state = _from_version_2(state)
    if version <= 3:
        state = _from_version_3(state)
    if field(state, "unit", str, type(None)) not in ("step", "epoch", None):
        raise ValueError("state is damaged: its 'unit' is neither 'step' nor 'epoch'")
    field(state, "mark", int, type(None))
    if len(list_field(state, "lr", *OPTIONAL_NUMBER)) != 2:
        raise ValueError("state is damaged: 'lr' must hold two values")
    return state


def _from_version_3(state: State) -> State:
    """It checked no gradients."""
    pending = [[*row, 0, 0] for row in list_field(state, "pending", list, tuple)]
    return {**state, "version": 4, "pending": pending}


def _from_version_2(state: State) -> State:
    """It had no hooks, no late skips and no optimizer's default rate."""
    hook_states = [
        ["metrics", rows_in(state, "observed", (str,), (int,))],
        ["manual_changes", _manual_changes_in_version_2(state)],
    ]
    new = {**state, "version": 3, "observed": hook_states}
    new["pending"] = [[*row, 0, False] for row in list_field(state, "pending", list, tuple)]
    if "groups" in state:
        new["groups"] = [[*row, None] for row in list_field(state, "groups", list, tuple)]
    return new


def _manual_changes_in_version_2(state: State) -> list[str]:
    """It did not record them, but their events are those at step 0 that have no metric."""
    kinds = []
    for event in list_field(field(state, "controller", dict), "events", list, dict):
        if isinstance(event, list) and len(event) >= 3:
            step, kind, metric = event[:3]
            if step == 0 and metric == "":
                kinds.append(kind)
    return kinds


def _from_version_1(state: State) -> State:
    """Each adapter had its own shape."""
    if "scheduler" in state:  # Lightning's and transformers', which hold torch's.
        observed = [list(pair) for pair in field(state, "observed_at", dict).items()]
        return {**_from_version_1(field(state, "scheduler", dict)), "observed": observed}
    controller = field(state, "controller", dict)
    new = {
        "version": 2,
        "unit": state.get("unit"),
        "mark": state.get("batches", state.get("global_step")),
        "lr": [None, None],
        "controller": controller,
        "pending": [],
        "observed": [],
    }
    if new["mark"] is None:  # torch's.
        rates = list_field(state, "initial_rates", *NUMBER)
        reference = field(state, "reference_rate", *NUMBER)
        new["reference_rate"] = reference
        new["groups"] = [
            [rate, rate / reference if reference else 1.0, rate, None] for rate in rates
        ]
        new["loss_scale"] = field(state, "loss_scale", *OPTIONAL_NUMBER)
        new["pending"] = _pending_in_version_1(field(state, "losses", dict), controller)
    return new


def _pending_in_version_1(buffers: State, controller: State) -> list[list[object]]:
    """It stored only the losses, which are those of the last steps."""
    losses = list_field(buffers, "sent", *OPTIONAL_NUMBER)
    losses += list_field(buffers, "filling", *OPTIONAL_NUMBER)
    last_step = field(controller, "step", int)
    if len(losses) > last_step:
        raise ValueError(f"state is damaged: it holds more losses than its {last_step} steps gave")
    if not losses:
        return []
    schedule = parse(field(controller, "schedule", str))
    rows: list[list[object]] = []
    for step, loss in enumerate(losses, last_step - len(losses)):
        rate = schedule(step)
        then_rose = schedule(step + 1) - rate > _ROUNDING * abs(rate)
        rows.append([step, step, rate, False, then_rose, loss])
    return rows


def upgraded_driver_pickle(state: dict[str, Any]) -> dict[str, Any]:
    if "plan" not in state:  # Version 1.
        state = {
            "plan": None,
            "controller": state["controller"],
            "control_file": state["control_file"],
        }
    return {"host": Host, "is_late": state["plan"] is not None, **state}


def upgraded_callback_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept two of the driver's options in the callback."""
    options = state["_driver"].options
    if "sync_every" in state.get("_options", ()):
        options.sync_every = state["_options"]["sync_every"]
    if "_by_step" in state:
        options.unit = "step" if state["_by_step"] else "epoch"
    return state
