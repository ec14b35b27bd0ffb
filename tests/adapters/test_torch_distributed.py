import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, run_python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    """What two real ranks saw, which must be the same for both."""
    folder = tmp_path_factory.mktemp("ranks")

    def run_rank(rank):
        env = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", **LOOPBACK}
        env |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
        run_python(Path(__file__).parent / "jobs" / "two_ranks.py", folder, env=env, timeout=180)
        return json.loads((folder / f"{rank}.json").read_text())

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_rank, range(2))
    assert first == second
    return first


def test_ranks_whose_losses_diverge_get_one_rate_from_the_mean(agreed):
    assert agreed["diverging_losses"] == [0.1, 0.1]


def test_a_loss_is_averaged_over_the_ranks_that_gave_one(agreed):
    assert agreed["means"] == [2, 2, 8]


def test_there_is_one_collective_per_period_and_none_without_rules_on_the_loss(agreed):
    assert agreed["collectives"] == [3, 0, 0]


def test_a_resume_at_a_periods_end_is_exact(agreed):
    unbroken = agreed["unbroken"]
    assert unbroken["rates"][-1] == 0.01
    assert agreed["resumed"] == {**unbroken, "rates": unbroken["rates"][48:]}


def test_ranks_still_agree_after_a_resume_mid_period(agreed):
    assert agreed["resumed mid-period"]["rates"][-1] == 0.01


def test_every_rank_obeys_the_first_ranks_control_file_at_the_same_step(agreed):
    expected = [[8, "pin", 0.5], [16, "pin", 0.1], [16, "anneal", 0.1], [19, "stop", 0]]
    assert agreed["control_file"] == expected


def test_under_accelerate_each_update_and_its_loss_count_once(agreed):
    assert agreed["under_accelerate"] == [2, 3, [1, 3, 5]]


def test_the_torchrun_example_stops_together_and_resumes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    endings = set()
    for _ in range(2):
        printed = run_python(*torchrun, ROOT / "examples/ddp.py", tmp_path / "saved", env=LOOPBACK)
        found = re.findall(r"stopped at step (\d+) with rate (\S+)", printed)
        assert len(found) == 2
        endings.update(found)
    assert [rate for _, rate in endings] == ["0.0005"]
