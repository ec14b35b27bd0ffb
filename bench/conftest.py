"""Times our code beside a peer, and prints one table of the ratios.

A shared machine's speed drifts by more than the differences of interest. So the two sides take
turns, round by round, and a ratio is the median over the rounds.
"""

import os
import platform
import statistics
import timeit
from importlib.metadata import distributions

import pytest
from measuring import duration, figure

from paceline._core import instruction_set

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

PEERS = ["numpy", "dlib", "torch", "keras", "tensorflow", "jax", "optax", "tensorpack"]
PEERS += ["lightning", "transformers", "pandas", "pyarrow"]
ROWS = [("Work", "Peer", "Ours", "Theirs", "Ratio", "Target"), ("---",) * 6]


def add_row(work, peer, ours, theirs, cost, at_most=None, faster=None):
    """`cost` is ours over theirs. A target is a cost `at_most`, or so many times `faster`."""
    is_cost = at_most is not None or (faster is None and cost >= 0.8)
    ratio = f"{figure(cost)}x the cost" if is_cost else f"{figure(1 / cost)}x faster"
    target = ""
    if at_most or faster:
        reached = cost <= (at_most or 1 / faster)
        target = f"{at_most or faster:,}x: {'met' if reached else 'MISSED'}"
    ROWS.append((work, peer, ours, theirs, ratio, target))


@pytest.fixture
def note():
    """Add a row for something else than a mean time."""
    return add_row


@pytest.fixture
def race(benchmark):
    """Each side is (statement, runs per round, units of work per run); `names` are their locals."""

    def compare(work, peer, ours, theirs, names, *, rounds=31, **target):
        setup = "\n".join(f"{name} = names[{name!r}]" for name in names)
        timers = [timeit.Timer(side[0], setup, globals={"names": names}) for side in (ours, theirs)]
        their_times = []
        benchmark.pedantic(
            lambda: timers[0].timeit(ours[1]),
            setup=lambda: their_times.append(timers[1].timeit(theirs[1]) / theirs[1] / theirs[2]),
            rounds=rounds,
            warmup_rounds=1,
        )
        our_times = [each / ours[1] / ours[2] for each in benchmark.stats.stats.data]
        cost = statistics.median(a / b for a, b in zip(our_times, their_times[1:], strict=True))
        times = [duration(statistics.median(each)) for each in (our_times, their_times[1:])]
        add_row(work, peer, *times, cost, **target)

    return compare


def pytest_terminal_summary(terminalreporter):
    widths = [max(map(len, column)) for column in zip(*ROWS, strict=True)]
    for row in ROWS:
        terminalreporter.write_line(f"| {' | '.join(map(str.ljust, row, widths))} |")
    installed = {each.name: each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PEERS if name in installed)
    python = platform.python_version()
    terminalreporter.write_line(f"Python {python}, {instruction_set()}, {versions}")
