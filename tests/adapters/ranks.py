"""Running a script in jobs/ as several real processes, which meet over the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from support import python_path_with

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def start_ranks(job, folder, *arguments, size=2, env=None, on_gpus=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "store").unlink(missing_ok=True)
    settings = {"NCCL_SOCKET_IFNAME": "lo"} if on_gpus else LOOPBACK
    shared = {**os.environ, **settings, **(env or {}), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(port), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    shared["PYTHONPATH"] = python_path_with(HERE)
    ranks = []
    for rank in range(size):
        with (folder / f"{rank}.log").open("w") as log:
            command = [sys.executable, HERE / "jobs" / job, folder, *arguments]
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            ranks.append(
                subprocess.Popen(command, env=own, stdout=subprocess.PIPE, stderr=log, text=True)
            )
    return ranks


def agreed_by(job, folder, *arguments, size=2, **options):
    """What the ranks wrote to RANK.json, which must be the same for all."""
    ranks = start_ranks(job, folder, *arguments, size=size, **options)
    try:
        for rank in ranks:
            rank.communicate(timeout=400)
            logs = [(folder / f"{each}.log").read_text()[-3000:] for each in range(size)]
            assert rank.returncode == 0, "\n".join(logs)
    finally:
        for rank in ranks:
            rank.kill()
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    assert results == results[:1] * size
    return results[0]
