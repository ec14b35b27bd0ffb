"""Telling all ranks a few numbers, without waiting for the device.

Under NCCL a message travels on the device, behind all the work that is queued there. So it is sent
at one update and read at a later one, when it has arrived.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, SupportsFloat

from paceline._driver.host import Host
from paceline._driver.losses import LossBuffer
from paceline._support.ranks import Ranks, one_hot


class Messages(NamedTuple):
    by_rank: list[list[float]]
    is_flagged: bool  # Whether any rank's flag was set.


class LateMessages:
    """Every rank must send at the same updates. It also serves a run with one process."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._buffer: LossBuffer | None = None  # Its one slot takes a flag from the device.
        self._ranks: Ranks | None = None  # Those that the buffer was made for.
        self._has_slot_on_device = False
        self._read: Callable[[], Messages] | None = None

    def send(self, values: Sequence[float], flag: SupportsFloat = 0.0) -> None:
        """`flag` is 0 or 1, and may be on the device. The last message must have been received."""
        ranks = self._host.ranks()
        is_on_host = isinstance(flag, float)
        host_flag = float(flag) if is_on_host else 0.0
        if ranks is None and is_on_host:
            self._read = lambda: Messages([list(values)], host_flag > 0)
            return
        buffer = self._buffer_for(ranks, None if is_on_host else flag)
        if not is_on_host:
            buffer.slots[0](flag)
        if ranks is None:
            read_flag = buffer.send()
            self._read = lambda: Messages([list(values)], read_flag()[0] > 0)
            return
        columns = [number for value in values for number in one_hot(ranks, value)]
        read_sums = buffer.send([host_flag, *columns])
        self._read = lambda: _messages_in(read_sums(), ranks.size)

    def receive(self) -> Messages | None:
        """What was last sent, or None if that has been received already."""
        read = self._read
        self._read = None
        return None if read is None else read()

    def _buffer_for(self, ranks: Ranks | None, flag: SupportsFloat | None) -> LossBuffer:
        lacks_slot = flag is not None and not self._has_slot_on_device
        if self._buffer is None or ranks is not self._ranks or lacks_slot:
            self._buffer = self._host.loss_buffer(1, ranks, flag)
            self._ranks = ranks
            self._has_slot_on_device = flag is not None
        return self._buffer


def _messages_in(sums: list[float], rank_count: int) -> Messages:
    flags, *columns = sums
    return Messages([columns[rank::rank_count] for rank in range(rank_count)], flags > 0)
