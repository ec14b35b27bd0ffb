"""Reading a scheduler's state from a torch.distributed.checkpoint, whatever its keys."""

import os
from typing import Any

from paceline._driver import stored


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
    return dict(stored.nested({tuple(paths[name][-depths[name] :]): flat[name] for name in flat}))
