"""The guard's snapshots of 101M weights and AdamW's moments, which take 1.2 GB."""

import math
import time
import types
from pathlib import Path

import pytest
import torch
from measuring import duration, large_model
from ranks import agreed_by

from paceline._driver.hooks import snapshot_taker
from paceline.torch import Scheduler

GUARD = "Rule(Divergence(), Rollback())"


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_snapshots_memory_and_time(note, ranks, tmp_path):
    figures = agreed_by(Path(__file__).with_name("snapshot_job.py"), tmp_path, size=ranks)
    state_bytes, held, ours, theirs, ratios = zip(*figures, strict=True)
    where = "in one process" if ranks == 1 else f"under DDP, {ranks} ranks"
    cells = f"{sum(held) / 1e6:,.0f} MB", f"{state_bytes[0] / 1e6:,.0f} MB"
    cost = sum(held) / state_bytes[0]
    note(f"Memory for one snapshot, {where}", "the state's size", *cells, cost, at_most=1.15)
    cells = duration(max(ours)), duration(max(theirs))
    peer = "one flat copy of the state"
    note(f"A snapshot's time, {where}", peer, *cells, max(ratios), at_most=1.3 / ranks)
    assert cost > 0.95


class Run:
    """Its snapshots are real, and its updates are not, since each would take a second on a CPU.

    An update only adds to the clock that the guard reads, and to one weight, which counts them.
    """

    def __init__(self, total: int, monkeypatch) -> None:
        self.update_seconds = 0.0
        self.step_seconds = 0.0
        clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + self.update_seconds)
        monkeypatch.setattr(snapshot_taker, "time", clock)
        model = large_model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(torch.randn(1, 1, 768)).square().mean().backward()
        self.count = model[-1].bias.detach()[0].zero_()
        self.scheduler = Scheduler(optimizer, rules=GUARD, model=model, total=total, sync_every=32)
        start = time.perf_counter()
        optimizer.step()  # The first snapshot comes before it.
        self.step_seconds += time.perf_counter() - start
        self.count.zero_()

    def update(self, seconds: float) -> None:
        self.update_seconds += seconds
        loss = self.count.add_(1) * 0 + 1
        start = time.perf_counter()
        self.scheduler.step(loss)
        self.step_seconds += time.perf_counter() - start


@pytest.mark.parametrize(("total", "seconds"), [(100_000, 0.2), (400_000, 0.02)])
def test_their_share_of_a_long_run_whose_first_update_is_slow(note, total, seconds, monkeypatch):
    """It counts all the time in `step`, and leaves the slow update out of the run's."""
    run = Run(total, monkeypatch)
    run.update(60)
    for _ in range(total - 1):
        run.update(seconds)
    work = f"Snapshots in {total:,} updates of {duration(seconds)}, after one of 60 s"
    cells = duration(run.step_seconds), duration(total * seconds)
    note(work, "the updates", *cells, run.step_seconds / (total * seconds), at_most=0.01)
    assert run.count == total


@pytest.mark.parametrize(("total", "seconds"), [(512, 0.02), (20_000, 0.2)])
def test_the_most_that_nan_weights_lose(note, total, seconds, monkeypatch):
    """It is the widest gap between two snapshots. A rollback near the end checks that."""
    run = Run(total, monkeypatch)
    store = run.scheduler._session._guard._store
    most_lost = 0
    for updates in range(1, total - 64):
        most_lost = max(most_lost, updates - store.kept[-1].updates)
        run.update(seconds)
    latest = max(kept.updates for kept in store.kept if kept.updates < updates)
    run.count.fill_(math.nan)
    while run.count.isnan():
        run.update(seconds)
    assert run.count == latest
    work = f"The most that NaN weights lose, at {duration(seconds)} an update"
    cells = f"{most_lost:,} updates", f"{total:,} updates"
    note(work, "the run", *cells, most_lost / total, at_most=0.125)
