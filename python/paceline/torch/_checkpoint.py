"""Reading a scheduler's state from a torch.distributed.checkpoint, whatever its keys."""

import os
from typing import Any


def read_checkpoint_state(path: str | os.PathLike[str], key: str = "scheduler") -> dict[str, Any]:
    """The scheduler state that a `torch.distributed.checkpoint` holds under `key`.

    That loader goes by the keys of today's state, so it cannot find a state in format version 1.
    Give what this returns to `load_state_dict`. It reads nothing else. As with `dcp.load`, every
    rank calls it. A nested key is written with dots, as in "app.scheduler".

    >>> import torch, torch.distributed.checkpoint as dcp
    >>> scheduler = Scheduler(torch.optim.SGD([torch.zeros(1)]), 0.1)
    >>> _ = dcp.save({"scheduler": scheduler}, checkpoint_id="saved")
    >>> scheduler.load_state_dict(read_checkpoint_state("saved"))
    """
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    paths = FileSystemReader(path).read_metadata().planner_data
    flat = {name: None for name in paths if name.startswith(f"{key}.")}
    if not flat:
        known = sorted({name.removesuffix(".controller.version") for name in paths} - set(paths))
        raise ValueError(f"the checkpoint has nothing under {key!r}. It has schedulers at: {known}")
    load(flat, checkpoint_id=path)
    state: dict[Any, Any] = {}
    for name, value in flat.items():
        *parents, last = paths[name][len(paths[name]) - name[len(key) :].count(".") :]
        place = state
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = value
    restored: dict[str, Any] = _with_lists(state)
    return restored


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if all(isinstance(key, int) for key in tree):
        return [_with_lists(tree[index]) for index in sorted(tree)]
    return {key: _with_lists(child) for key, child in tree.items()}
