"""Times our code beside a peer's, and prints one table of the ratios.

A shared machine's speed drifts by more than the differences of interest. So the two sides take
turns, round by round, and a ratio is the median over the rounds.
"""

import os
import statistics
import timeit
from collections.abc import Mapping
from pathlib import Path

import pytest
from machine import machine_table
from measuring import Side, duration, figure
from tables import markdown, write_csv

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

# A row with no target is worded as "3x faster" only if our cost is below this share of theirs.
CLEARLY_FASTER = 0.8

# The benchmarks add their rows, and pytest prints the table at the end.
ROWS = [("Work", "Peer", "Ours", "Theirs", "Ratio", "Target")]


def add_row(
    work: str,
    peer: str,
    ours: str,
    theirs: str,
    cost: float,
    at_most: float | None = None,
    faster: float | None = None,
) -> None:
    """Add a row to the table. A target that is missed is marked, and does not fail the test.

    Args:
        work: What was measured.
        peer: What it is compared with.
        ours: Our measurement, as text.
        theirs: The peer's measurement, as text.
        cost: Our measurement divided by the peer's.
        at_most: A target, as the highest `cost` that meets it.
        faster: A target, as how many times faster ours must be.
    """
    if at_most is not None or (faster is None and cost >= CLEARLY_FASTER):
        ratio = f"{figure(cost)}x the cost"
    else:
        ratio = f"{figure(1 / cost)}x faster"

    if at_most:
        target = _target_cell(at_most, is_met=cost <= at_most)
    elif faster:
        target = _target_cell(faster, is_met=cost <= 1 / faster)
    else:
        target = ""
    ROWS.append((work, peer, ours, theirs, ratio, target))


def _target_cell(target: float, *, is_met: bool) -> str:
    verdict = "met" if is_met else "MISSED"
    return f"{target:,}x: {verdict}"


@pytest.fixture
def note():
    """`add_row`, for a measurement that is not a mean time, such as memory or a worst case."""
    return add_row


@pytest.fixture
def race(benchmark):
    """A function that times our statement and a peer's in turns, and adds a row to the table."""

    def compare(
        work: str,
        peer: str,
        ours: tuple[str, int, int],
        theirs: tuple[str, int, int],
        names: Mapping[str, object],
        *,
        rounds: int = 31,
        at_most: float | None = None,
        faster: float | None = None,
    ) -> None:
        """Time both sides, after one round of warm-up.

        Args:
            work: What is measured.
            peer: What it is compared with.
            ours: Our `Side`, or a tuple of its fields.
            theirs: The peer's `Side`, or a tuple of its fields.
            names: The local variables of both statements.
            rounds: How many rounds are measured.
            at_most: A target, as for `add_row`.
            faster: A target, as for `add_row`.
        """
        our_times, their_times = _time_in_turns(
            benchmark, Side(*ours), Side(*theirs), names, rounds
        )
        ratios = [
            our_time / their_time
            for our_time, their_time in zip(our_times, their_times, strict=True)
        ]
        our_cell = duration(statistics.median(our_times))
        their_cell = duration(statistics.median(their_times))
        add_row(work, peer, our_cell, their_cell, statistics.median(ratios), at_most, faster)

    return compare


def _time_in_turns(
    benchmark, ours: Side, theirs: Side, names: Mapping[str, object], rounds: int
) -> tuple[list[float], list[float]]:
    """Our seconds and the peer's, for one unit of work in each round."""
    # The names become local variables of the timed code, which are the quickest to look up.
    setup = "\n".join(f"{name} = names[{name!r}]" for name in names)
    our_timer = timeit.Timer(ours.statement, setup, globals={"names": names})
    their_timer = timeit.Timer(theirs.statement, setup, globals={"names": names})

    their_times = []

    def time_theirs() -> None:
        their_times.append(their_timer.timeit(theirs.runs) / theirs.runs / theirs.units)

    # pytest-benchmark times our side. It calls `setup` before each round, which is the peer's turn.
    benchmark.pedantic(
        lambda: our_timer.timeit(ours.runs), setup=time_theirs, rounds=rounds, warmup_rounds=1
    )
    our_times = [seconds / ours.runs / ours.units for seconds in benchmark.stats.stats.data]
    return our_times, their_times[1:]  # The peer's first time is from the warm-up.


def pytest_addoption(parser):
    parser.addoption(
        "--table",
        type=Path,
        help="save the table as this CSV file, and the machine beside it, if all benchmarks pass",
    )


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    machine = list(machine_table())
    for table in ROWS, machine:
        terminalreporter.write_line(f"\n{markdown(table)}")

    path = config.getoption("table")
    if path is not None and exitstatus == pytest.ExitCode.OK:
        write_csv(path, ROWS)
        write_csv(path.with_stem(f"{path.stem}-machine"), machine)
