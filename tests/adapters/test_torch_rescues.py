"""Resumes and rollbacks on two ranks."""

import pytest
from ranks import agreed_by


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    return agreed_by("rescues.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("way", ["dcp", "safe_to_save"])
def test_a_resume_in_mid_period_is_exact_where_all_ranks_take_part_in_the_save(agreed, way):
    assert agreed[way] == list(range(24))


def test_so_it_is_under_transformers_and_lightning(agreed):
    assert agreed["trainers"] == [list(range(12)), list(range(6)) * 2]


def test_a_process_group_that_starts_late_and_ends_early_is_followed(agreed):
    assert agreed["late group"] == [7] + [1.5] * 40 + [9] * 4


@pytest.mark.parametrize("kind", ["FSDP2", "FSDP1", "FSDP1 with its own weights", "ZeRO"])
def test_a_rollback_straight_after_a_validation_restores_every_shard(agreed, kind):
    assert agreed[kind] is True


@pytest.mark.parametrize(
    "kind", ["DDP", "FSDP2", "FSDP2, unfused", "FSDP1", "FSDP1 with its own weights"]
)
def test_an_update_that_is_not_finite_on_one_rank_is_dropped_on_all(agreed, kind):
    assert agreed[f"drops under {kind}"] == [True, 2]


def test_the_ranks_hold_a_trial_together(agreed):
    saves = [True, False, True]
    assert agreed["trials"] == [[["shift"], -0.25, saves], [["rollback"], 0, saves]]


def test_they_do_so_before_a_deadline_stops_them(agreed):
    outcomes = [[["shift", "stop"], -0.25, True], [["rollback", "stop"], 0, True]]
    assert agreed["trials at a deadline"] == outcomes


def test_no_rank_stops_for_a_score_whose_cause_is_in_one_ranks_late_losses(agreed):
    assert agreed["an early score"] == ["rollback"]


def test_lightning_saves_sound_weights_inside_an_except_block_and_after_an_exception(agreed):
    assert agreed["Lightning's saves"] == [-6, -6]  # After two updates at a rate of 3.


def test_every_rank_gets_the_same_answer_from_safe_to_save(agreed):
    assert agreed["one rank's NaN"] == [True, False, True]


def test_the_ranks_of_a_host_share_its_memory_whatever_launched_them(agreed):
    assert agreed["share of memory"] == 0.5
