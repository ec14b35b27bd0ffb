"""The guard's snapshots of 101M weights and AdamW's moments, which take 1.2 GB."""

import math
import statistics
import time
from pathlib import Path

import pytest
import torch
from measuring import duration, large_model
from ranks import agreed_by

from paceline.torch import Scheduler

GUARD = "Rule(Divergence(), Rollback())"
# The runs below make no real update, which would take 50 times as long here as on a GPU. They wait
# for this long in its place.
UPDATE_SECONDS = 0.005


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
    """One number of its weights counts the updates that they have had."""

    def __init__(self, total: int) -> None:
        model = large_model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.scheduler = Scheduler(optimizer, rules=GUARD, model=model, total=total, sync_every=32)
        model(torch.randn(1, 1, 768)).square().mean().backward()
        self.count = model[-1].bias.detach()[0]
        self.count.zero_()
        optimizer.step()
        self.count.zero_()
        self.training_seconds = 0.0
        self.guarding_seconds = 0.0

    def update(self, seconds: float = UPDATE_SECONDS) -> None:
        start = time.perf_counter()
        time.sleep(seconds)
        loss = self.count.add_(1) * 0 + 1
        middle = time.perf_counter()
        self.scheduler.step(loss)
        self.training_seconds += middle - start
        self.guarding_seconds += time.perf_counter() - middle


def test_their_share_of_a_long_run_whose_first_update_is_slow(note):
    run = Run(total=10**7)
    run.update(10)
    run.training_seconds = 0
    for _ in range(2**15):
        run.update()
    cells = duration(run.guarding_seconds), duration(run.training_seconds)
    share = run.guarding_seconds / run.training_seconds
    note("Snapshots in a long run, after a slow first update", "its updates", *cells, share, 0.01)
    assert run.count == 2**15 + 1


def test_the_most_that_nan_weights_lose(note):
    """In a run so short that the spacing of 1% would leave only the first snapshots."""
    total = 512
    losses = []
    for onset in 63, 64, 200, 447:
        run = Run(total)
        for _ in range(onset):
            run.update()
        run.count.fill_(math.nan)
        while run.count.isnan():
            run.update()
        losses.append(onset - int(run.count))
        del run
    cells = f"{max(losses)} updates", f"{total} updates", max(losses) / total
    note("The most that a rollback from NaN weights loses", "the run", *cells, at_most=0.125)
    assert statistics.mean(losses) > 0
