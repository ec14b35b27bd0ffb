import math
import re

import pytest
from ranks import LOOPBACK, agreed_by, start_ranks
from support import ROOT, run_python


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    return agreed_by("two_ranks.py", tmp_path_factory.mktemp("ranks"))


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
    expected = [[0, "pin", 0.5], [16, "pin", 0.1], [16, "anneal", 0.1], [19, "stop", 0]]
    assert agreed["control_file"] == expected


def test_under_accelerate_each_update_counts_once_with_its_batches_mean_loss(agreed):
    assert agreed["under_accelerate"] == [2, 3, [0.5, 2.5, 4.5]]


def test_tokens_are_the_clock_on_every_rank(agreed):
    assert agreed["tokens"] == [13, [800, "anneal", "loss", 1.5], [1300, "stop", None, None]]


def test_in_a_pipeline_all_ranks_obey_the_last_ones_loss(agreed):
    assert agreed["pipeline"] == [[192, "cut", "loss", 3], [200, "plateau", "val", 7]]


def test_a_dtensor_loss_is_its_whole_value(agreed):
    assert agreed["sharded_losses"] == pytest.approx([math.log(4), 3])


def test_ranks_at_different_steps_get_an_error_that_names_them(agreed):
    assert "rank 1 at step 4, rank 0 at step 12" in agreed["different_steps"]


def test_all_ranks_keep_the_first_ones_deadline_when_its_steps_slow_down(agreed):
    rates = agreed["deadline"]["rates"]
    assert 1960 < len(rates) + 5 * (len(rates) - 1700) <= 2000
    assert rates[:1600] == [0.1] * 1600
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] < 0.003
    assert agreed["deadline"]["collectives"] < 150


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_every_rank_rolls_its_own_shards_back_at_the_same_step(agreed, kind):
    assert agreed[f"{kind} rollback"] == [[[16, "nonfinite"], [16, "rollback"]], True, True]


def test_total_and_epoch_are_what_two_ranks_run(agreed):
    assert agreed["totals"] == [[6, 2], 6] * 2


def test_fsdp_resumes_from_a_sharded_checkpoint_after_a_kill_and_on_fewer_ranks(tmp_path):
    ranks = start_ranks("fsdp.py", tmp_path, "wait")
    for rank in ranks:
        assert rank.stdout.readline() == "waiting\n"
    for rank in ranks:
        rank.kill()
        rank.communicate()
    resumed, alone = (agreed_by("fsdp.py", tmp_path, size=size) for size in (2, 1))
    assert resumed["resumed"] == resumed["unbroken"]
    assert len(resumed["unbroken"]["events"]) >= 3
    assert alone["resumed"]["rates"] == resumed["unbroken"]["rates"]
    assert alone["resumed"]["weights"] == pytest.approx(resumed["unbroken"]["weights"], abs=1e-4)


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
