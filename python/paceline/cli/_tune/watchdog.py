"""Ends the trials if `paceline tune` is killed, and so cannot end them itself.

This file is run as a process of its own, with the folder of the trials' output as its argument.
Its input is a pipe with a line for each trial's process group: "start 123", and later "end 123".
The system closes that pipe when `paceline tune` dies, whatever the cause.
"""

import os
import shutil
import signal
import sys
import time

SECONDS_TO_END = 5  # A launcher such as torchrun needs this long to end its workers.
_SECONDS_BETWEEN_POLLS = 0.05


def signal_group(group: int, number: int) -> bool:
    """Return whether any process was left in the group. The signal 0 only asks that."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _groups_left_running() -> set[int]:
    groups = set()
    for line in sys.stdin:
        event, group = line.split()
        if event == "start":
            groups.add(int(group))
        else:
            groups.discard(int(group))
    return groups


def _end_groups(groups: set[int]) -> None:
    deadline = time.monotonic() + SECONDS_TO_END
    groups = {group for group in groups if signal_group(group, signal.SIGTERM)}
    while groups and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_POLLS)
        groups = {group for group in groups if signal_group(group, 0)}
    for group in groups:
        signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    _end_groups(_groups_left_running())
    shutil.rmtree(sys.argv[1], ignore_errors=True)
