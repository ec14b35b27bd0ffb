"""The state that adapters store around a controller's. Damage raises ValueError.

Version 2 is one dict with the same keys all through a run, and with no dict inside a list, so that
torch.distributed.checkpoint can load it in place. In version 1 each adapter had its own shape.
"""

import math
from collections.abc import Mapping
from typing import Any

from paceline.parsing import parse

VERSION = 2


def upgraded(state: Any) -> Mapping[str, Any]:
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
    newest: Mapping[str, Any] = state if version == VERSION else _from_version_1(state)
    if field(newest, "unit", str, type(None)) not in ("step", "epoch", None):
        raise ValueError("state is damaged: its 'unit' is neither 'step' nor 'epoch'")
    field(newest, "mark", int, type(None))
    if len(list_field(newest, "lr", float, int, type(None))) != 2:
        raise ValueError("state is damaged: 'lr' must hold two values")
    return newest


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    if "scheduler" in state:  # Lightning's and transformers'.
        observed = [list(pair) for pair in field(state, "observed_at", dict).items()]
        return {**upgraded(field(state, "scheduler", dict)), "observed": observed}
    controller = field(state, "controller", dict)
    new = {"version": VERSION, "controller": controller, "pending": [], "observed": []}
    new["lr"] = [None, None]
    new |= {"unit": state.get("unit"), "mark": state.get("batches", state.get("global_step"))}
    if new["mark"] is None:  # torch's.
        rates = list_field(state, "initial_rates", float, int)
        reference = field(state, "reference_rate", float, int)
        new["reference_rate"] = reference
        new["groups"] = [[r, r / reference if reference else 1.0, r, None] for r in rates]
        new["loss_scale"] = field(state, "loss_scale", float, int, type(None))
        new["pending"] = _pending_in_version_1(field(state, "losses", dict), controller)
    return new


def _pending_in_version_1(batches: object, controller: object) -> list[list[Any]]:
    kinds = float, int, type(None)
    losses = list_field(batches, "sent", *kinds) + list_field(batches, "filling", *kinds)
    if len(losses) > (end := field(controller, "step", int)):
        raise ValueError(f"state is damaged: it holds more losses than its {end} steps gave")
    if not losses:
        return []
    schedule, rows = parse(field(controller, "schedule", str)), []
    for step, loss in enumerate(losses, end - len(losses)):
        rate = schedule(step)
        rows.append([step, step, rate, False, schedule(step + 1) - rate > 2e-15 * abs(rate), loss])
    return rows


def nested(flat: Mapping[tuple[str | int, ...], Any]) -> Any:
    """A state from the paths of its values, as a loader that goes by keys has them."""
    if () in flat:
        return flat[()]
    branches: dict[Any, dict[tuple[str | int, ...], Any]] = {}
    for (first, *rest), value in flat.items():
        branches.setdefault(first, {})[tuple(rest)] = value
    if all(isinstance(key, int) for key in branches):
        return [nested(branches[index]) for index in sorted(branches)]
    return {key: nested(branch) for key, branch in branches.items()}


def pending_rows(rows: list[list[Any]], losses: list[float | None]) -> list[list[Any]]:
    """The core's row for each pending update, and then its loss, as text if not finite."""
    stored = [v if v is None or math.isfinite(v) else str(v) for v in losses]
    return [[*row, loss] for row, loss in zip(rows, stored, strict=False)]


def pending_in(state: object) -> tuple[list[list[Any]], list[float | None]]:
    whole, flag, loss = (int,), (bool,), (float, int, str, type(None))
    rows = rows_in(state, "pending", whole, whole, (float, int), flag, flag, loss)
    if any(isinstance(row[-1], str) and row[-1] not in ("nan", "inf", "-inf") for row in rows):
        raise ValueError("state is damaged: a pending loss is not a number")
    return [row[:-1] for row in rows], [None if row[-1] is None else float(row[-1]) for row in rows]


def rows_in(state: object, key: str, *columns: tuple[type, ...]) -> list[list[Any]]:
    """A list of rows, with the kinds that each of their cells may have."""
    rows = list_field(state, key, list, tuple)
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(f"state is damaged: each row of {key!r} must have {len(columns)} values")
    return [
        [_checked(c, key, kinds) for c, kinds in zip(row, columns, strict=True)] for row in rows
    ]


def field(state: object, key: str, *kinds: type) -> Any:
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be a dict, got {type(state).__name__}")
    if key not in state:
        raise ValueError(f"state is damaged: it has no {key!r}")
    return _checked(state[key], key, kinds)


def list_field(state: object, key: str, *kinds: type) -> list[Any]:
    return [_checked(item, key, kinds) for item in field(state, key, list, tuple)]


def _checked(value: object, key: str, kinds: tuple[type, ...]) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"state is damaged: {key!r} holds {type(value).__name__}, not {expected}")
    return value
