"""One rank of test_9_snapshots.py. It trains 101M weights under the guard, and writes its figures.

Usage: snapshot_job.py FOLDER, with RANK and WORLD_SIZE set. With more ranks than one, it uses DDP.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from measuring import large_model
from torch.nn.parallel import DistributedDataParallel

import paceline as pace
from paceline.torch import Scheduler

ROUNDS = 9


def main() -> None:
    folder = Path(sys.argv[1])
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    model = large_model()
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(rank)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(1, 1, 768)).square().mean().backward()
        optimizer.step()
    state_bytes = 3 * sum(weight.nbytes for weight in model.parameters())

    # With `every=1`, each step takes a snapshot. No update comes between, since it would only
    # add time to the benchmark.
    scheduler = Scheduler(
        optimizer,
        rules="Rule(NonFinite(), Rollback())",
        model=model,
        snapshots=pace.Snapshots(3, every=1, max_bytes=4 * state_bytes),
    )
    scheduler.last_epoch = 2
    process = psutil.Process()
    before = process.memory_info().rss
    for _ in range(3):
        scheduler.step(1.0)
    bytes_per_snapshot = (process.memory_info().rss - before) / 3

    # The peer's arrays are a quarter of the size and are copied four times, so that four ranks fit.
    source = torch.ones(state_bytes // 4, dtype=torch.uint8)
    target = source.clone()

    def flat_copy() -> None:
        for _ in range(4):
            target.copy_(source)

    times = [(timed(lambda: scheduler.step(1.0)), timed(flat_copy)) for _ in range(ROUNDS)]
    ours = statistics.median(pair[0] for pair in times)
    theirs = statistics.median(pair[1] for pair in times)
    ratio = statistics.median(pair[0] / pair[1] for pair in times)
    own = [state_bytes, bytes_per_snapshot, ours, theirs, ratio]
    figures = [own]
    if size > 1:
        figures = [own] * size
        dist.all_gather_object(figures, own)
        dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(figures))


def timed(work: Callable[[], object]) -> float:
    """All ranks work at the same time, and it ends when the last has finished."""
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    work()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
