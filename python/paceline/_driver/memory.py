"""How much host memory a rank's snapshots may take."""

import math
import os
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path

from paceline._driver.ranks import Ranks, all_gather

_SHARE_OF_LIMIT, _SHARE_OF_FREE = 0.5, 0.75
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def snapshot_budget(ranks: Ranks | None, held: int) -> float:
    """In bytes, with the `held` that snapshots already take. Every rank must call it."""
    sharing = _ranks_on_this_host(ranks)
    shared = [(limit / sharing, free / sharing) for limit, free in (*_machine(), *_cgroups())]
    return min(
        (
            min(_SHARE_OF_LIMIT * limit, _SHARE_OF_FREE * (free + held))
            for limit, free in (*shared, *_address_space())
        ),
        default=math.inf,
    )


def _ranks_on_this_host(ranks: Ranks | None) -> int:
    """Only torchrun says so in the environment, and it counts those outside `ranks` too."""
    host = float(zlib.crc32(socket.gethostname().encode()))
    return max(all_gather(ranks, host).count(host), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


# Each of these gives the limits that it finds, with how much of each is free.


def _machine() -> Iterator[tuple[float, float]]:
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        yield total, 1024 * _numbers_in(_PROC / "meminfo").get("MemAvailable:", math.inf)


def _cgroups() -> Iterator[tuple[float, float]]:
    """Those of a container or a Slurm job, in version 2 or 1. A parent's limit binds too."""
    for line in _text_of(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (own, *own.parents)):
            limit = _text_of(folder / ("memory.limit_in_bytes" if controllers else "memory.max"))
            if limit.strip().isdigit():
                stat = _numbers_in(folder / "memory.stat")  # The page cache can be given back.
                used = sum(stat.get(key, 0) for key in ("anon", "shmem", "total_rss"))
                yield int(limit), int(limit) - used


def _address_space() -> Iterator[tuple[float, float]]:
    if os.name == "posix":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield limit, limit - 1024 * _numbers_in(_PROC / "self/status").get("VmPeak:", 0)


def _numbers_in(path: Path) -> dict[str, float]:
    rows = (line.split() for line in _text_of(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
