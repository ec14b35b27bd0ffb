"""Reading a scheduler's state from a checkpoint of torch.distributed.checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

_KeyPath = tuple[str | int, ...]  # The keys and indices that lead to one value of a state.


def read_checkpoint_state(path: str | os.PathLike[str], key: str = "scheduler") -> dict[str, Any]:
    """The scheduler state that a `torch.distributed.checkpoint` holds under `key`.

    That loader goes by the keys of today's state, so it cannot find a state in format version 1.
    Give what this returns to `load_state_dict`. It reads nothing else. As with `dcp.load`, every
    rank calls it.

    Args:
        path: The checkpoint's folder.
        key: Where the scheduler was in what was saved. A nested key has dots: "app.scheduler".

    >>> import torch, torch.distributed.checkpoint as dcp
    >>> scheduler = Scheduler(torch.optim.SGD([torch.zeros(1)]), 0.1)
    >>> _ = dcp.save({"scheduler": scheduler}, checkpoint_id="saved")
    >>> scheduler.load_state_dict(read_checkpoint_state("saved"))
    """
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    key_paths = FileSystemReader(path).read_metadata().planner_data  # By their dotted names.
    values = {name: None for name in key_paths if name.startswith(f"{key}.")}
    if not values:
        suffix = ".controller.version"
        known = sorted(name.removesuffix(suffix) for name in key_paths if name.endswith(suffix))
        raise ValueError(f"the checkpoint has nothing under {key!r}. It has schedulers at: {known}")
    load(values, checkpoint_id=path)
    by_path: dict[_KeyPath, object] = {}
    for name, value in values.items():
        depth = name.removeprefix(key).count(".")
        by_path[tuple(key_paths[name][-depth:])] = value
    return dict(_nested(by_path))


def _nested(by_path: Mapping[_KeyPath, object]) -> Any:
    """The dicts and lists that have these values at these paths."""
    if () in by_path:
        return by_path[()]
    children: dict[Any, dict[_KeyPath, object]] = {}
    for (first, *rest), value in by_path.items():
        children.setdefault(first, {})[tuple(rest)] = value
    if all(isinstance(key, int) for key in children):
        return [_nested(children[index]) for index in sorted(children)]
    return {key: _nested(child) for key, child in children.items()}
