"""How much host memory a rank's snapshots may take."""

import math
import os
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paceline._support.ranks import Ranks, all_gather

# Snapshots take at most these shares of a limit, and of what is free under it.
_SHARE_OF_LIMIT = 0.5
_SHARE_OF_FREE = 0.75

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_KIB = 1024  # The unit of the files in /proc.


class _Limit(NamedTuple):
    """In bytes."""

    total: float
    free: float


def snapshot_budget(ranks: Ranks | None, held_bytes: int) -> float:
    """In bytes, including those that snapshots already hold. Every rank must call it."""
    sharing = _count_ranks_on_this_machine(ranks)
    limits = [
        _Limit(limit.total / sharing, limit.free / sharing)
        for limit in (*_machine_limits(), *_cgroup_limits())
    ]
    limits += _address_space_limits()  # Each process has its own.
    budget = math.inf
    for limit in limits:
        budget = min(budget, _SHARE_OF_LIMIT * limit.total)
        budget = min(budget, _SHARE_OF_FREE * (limit.free + held_bytes))
    return budget


def _count_ranks_on_this_machine(ranks: Ranks | None) -> int:
    machine = float(zlib.crc32(socket.gethostname().encode()))
    in_group = all_gather(ranks, machine).count(machine)
    # Only torchrun sets this. It also counts the processes that are outside `ranks`.
    launched = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(in_group, launched)


def _machine_limits() -> Iterator[_Limit]:
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        available = _numbers_in(_PROC / "meminfo").get("MemAvailable:", math.inf)
        yield _Limit(total, _KIB * available)


def _cgroup_limits() -> Iterator[_Limit]:
    """Those of a container or a Slurm job. A parent group's limit applies too."""
    for line in _text_of(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):  # Version 2 names no controller.
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for ancestor in group, *group.parents:
            folder = _CGROUPS / controllers / ancestor
            limit = _text_of(folder / limit_file).strip()
            if limit.isdigit():
                usage = _numbers_in(folder / "memory.stat")
                # The page cache is not counted, since it can be given back.
                used = sum(usage.get(key, 0) for key in ("anon", "shmem", "total_rss"))
                yield _Limit(int(limit), int(limit) - used)


def _address_space_limits() -> Iterator[_Limit]:
    if os.name != "posix":
        return
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        peak = _numbers_in(_PROC / "self/status").get("VmPeak:", 0)
        yield _Limit(limit, limit - _KIB * peak)


def _numbers_in(path: Path) -> dict[str, float]:
    """From a file whose lines begin with a name and a number."""
    numbers: dict[str, float] = {}
    for line in _text_of(path).splitlines():
        words = line.split()
        if len(words) > 1 and words[1].isdigit():
            numbers[words[0]] = int(words[1])
    return numbers


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
