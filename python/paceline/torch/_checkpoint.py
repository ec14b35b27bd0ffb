"""What a scheduler needs to know of torch.distributed.checkpoint."""

import inspect
import os
import sys
from typing import Any

import torch

from paceline._driver.state import nested
from paceline._support.callers import locals_of_caller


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
    depths = {name: name[len(key) :].count(".") for name in flat}
    return dict(nested({tuple(paths[name][-depths[name] :]): flat[name] for name in flat}))


def is_in_a_save_by_all(world_size: int) -> bool:
    """Whether the caller is in the middle of a `dcp.save` that so many ranks make together."""
    saver = sys.modules.get("torch.distributed.checkpoint.state_dict_saver")
    functions = [inspect.unwrap(getattr(saver, name)) for name in ("save", "async_save") if saver]
    if (arguments := locals_of_caller([each.__code__ for each in functions], within=16)) is None:
        return False
    size = torch.distributed.get_world_size(arguments["process_group"])
    return size == world_size and not arguments.get("no_dist")
