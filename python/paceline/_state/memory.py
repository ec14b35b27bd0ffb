"""How much host memory a rank's snapshots may take. All sizes are in bytes."""

import os
import socket
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from paceline._support.ranks import Ranks, all_gather

# With one snapshot, each new one would overwrite the only weights that are known to be sound.
FEWEST_SNAPSHOTS = 2

# Snapshots take at most these shares of a limit, and of what is free under it.
_SHARE_OF_LIMIT = 0.5
_SHARE_OF_FREE = 0.75
# Those after the first two take at most this share of what the two leave free. The job may yet
# need the rest, as for an evaluation or a checkpoint.
_SHARE_OF_REST = 0.2

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    """One rank's part of a limit on memory."""

    total: float
    free: float  # With what snapshots hold counted as free.

    def most_bytes(self) -> float:
        """For the copies that a run cannot do without."""
        return min(_SHARE_OF_LIMIT * self.total, _SHARE_OF_FREE * self.free)

    def bytes_for_snapshots(self, nbytes: int) -> float:
        """For as many snapshots of this size as may be kept."""
        needed = FEWEST_SNAPSHOTS * nbytes
        optional = _SHARE_OF_REST * max(self.free - needed, 0)
        return min(needed + optional, self.most_bytes())


class MemoryBudget:
    """Each method reads the machine's memory anew. `held` is what snapshots hold already."""

    def __init__(self, ranks: Ranks | None, max_bytes: int | None) -> None:
        """Every rank must call it. `max_bytes` is the user's, which overrules the machine's."""
        self._max_bytes = max_bytes
        self._ranks_on_machine = _count_ranks_on_this_machine(ranks)

    def most_bytes(self, held: int) -> float:
        return self._max_bytes or min(limit.most_bytes() for limit in self._limits(held))

    def bytes_for_snapshots(self, nbytes: int, held: int) -> float:
        if self._max_bytes is not None:
            return self._max_bytes
        return min(limit.bytes_for_snapshots(nbytes) for limit in self._limits(held))

    def _limits(self, held: int) -> Iterator[Limit]:
        for total, free in _machine_limit(), *_cgroup_limits():
            yield Limit(total / self._ranks_on_machine, free / self._ranks_on_machine + held)
        for total, free in _address_space_limits():  # Each process has its own.
            yield Limit(total, free + held)


class Need(NamedTuple):
    """One rank's."""

    nbytes: float  # Of one snapshot.
    room: float  # For snapshots of that size.

    @property
    def how_many_fit(self) -> float:
        return self.room / max(self.nbytes, 1)


class Tightest(NamedTuple):
    """The rank with room for the fewest snapshots. It is None in a run with one process."""

    rank: int | None
    need: Need

    def __str__(self) -> str:
        subject = "A snapshot" if self.rank is None else f"On rank {self.rank}, a snapshot"
        sizes = _describe_bytes(self.need.nbytes), _describe_bytes(self.need.room)
        return f"{subject} takes {sizes[0]}, and there is room for {sizes[1]}"


def gather_needs(ranks: Ranks | None, need: Need) -> list[Need]:
    """It waits for the other ranks."""
    columns = [all_gather(ranks, value) for value in need]
    return [Need(*values) for values in zip(*columns, strict=True)]


def tightest_of(needs: Sequence[Need]) -> Tightest:
    rank = min(range(len(needs)), key=lambda index: needs[index].how_many_fit)
    return Tightest(rank if len(needs) > 1 else None, needs[rank])


def _describe_bytes(nbytes: float) -> str:
    if nbytes >= 1e10:
        return f"{nbytes / 1e9:,.1f} GB"
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes:,.0f} bytes"


def _count_ranks_on_this_machine(ranks: Ranks | None) -> int:
    machine = float(zlib.crc32(socket.gethostname().encode()))
    in_group = all_gather(ranks, machine).count(machine)
    # Only torchrun sets this. It also counts the processes that are outside `ranks`.
    launched = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(in_group, launched)


def _machine_limit() -> Limit:
    import psutil  # Only now, since importing paceline loads nothing but the standard library.

    memory = psutil.virtual_memory()
    return Limit(memory.total, memory.available)


def _address_space_limits() -> Iterator[Limit]:
    import psutil

    if not hasattr(psutil, "RLIMIT_AS"):  # Windows and macOS enforce none.
        return
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    if limit != psutil.RLIM_INFINITY:
        yield Limit(limit, limit - process.memory_info().vms)


def _cgroup_limits() -> Iterator[Limit]:
    """Those of a container or a Slurm job, which psutil does not see. A parent's applies too."""
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):  # Version 2 names no controller.
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for ancestor in group, *group.parents:
            folder = _CGROUPS / controllers / ancestor
            limit = _text_of(folder / limit_file).strip()
            if limit.isdigit():
                yield Limit(int(limit), int(limit) - _bytes_used_by_cgroup(folder))


def _bytes_used_by_cgroup(folder: Path) -> int:
    """The page cache is not counted, since it can be given back."""
    rows = (line.split() for line in _text_of(folder / "memory.stat").splitlines())
    return sum(int(row[1]) for row in rows if row[0] in ("anon", "shmem", "total_rss"))


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
