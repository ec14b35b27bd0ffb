"""Snapshots on two and four real ranks, which keep what they hold alike only once."""

import pytest
from ranks import agreed_by

LAYOUTS = ["DDP", "DDP with ZeRO", "FSDP2", "FSDP2 with replicas", "DDP beside FSDP2"]


@pytest.fixture(scope="module")
def by_size(tmp_path_factory):
    return {
        size: agreed_by("split_snapshots.py", tmp_path_factory.mktemp("ranks"), size=size)
        for size in (2, 4)
    }


@pytest.fixture
def agreed(by_size):
    return by_size[2]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_ranks_together_hold_the_state_once_and_each_gets_its_own_bits_back(
    by_size, layout, size
):
    assert 1 <= by_size[size][layout]["memory"] < 1.05
    assert by_size[size][layout]["back to"] == 12


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_begin_alike_and_train_apart_each_keep_their_own(by_size, size):
    assert by_size[size]["separate models"]["memory"] == pytest.approx(size, rel=0.01)
    assert by_size[size]["separate models"]["back to"] == 12


@pytest.mark.parametrize(
    ("case", "back_to"),
    [
        ("late drift", 20),
        ("one value differs", 8),
        ("one value differs late", 20),
        ("moments on one rank", 8),
    ],
)
def test_what_differs_between_the_ranks_is_found_and_restored_exactly(agreed, case, back_to):
    assert agreed[case] == back_to


def test_the_room_that_is_needed_is_for_two_split_snapshots(agreed):
    accepted, refused = None, True
    assert agreed["refusals"] == [accepted, refused, refused]
    assert agreed["ZeRO's room"] == [accepted, refused]


def test_a_refusal_names_the_rank_that_lacks_the_room(agreed):
    assert "On rank 1, a snapshot takes" in agreed["one rank's refusal"]
    assert "there is room for 1.0 MB" in agreed["one rank's refusal"]


def test_weights_that_are_set_aside_for_a_trial_come_back_exactly(agreed):
    assert agreed["lost trial"] == [["shift"], True]


def test_an_urgent_save_by_all_ranks_gets_sound_weights_at_once(agreed):
    assert agreed["saved together"] == [[True, [True]]] * 2


def test_one_that_each_rank_begins_alone_is_made_after_the_rollback(agreed):
    assert agreed["saved by each alone"] == [[False, [True]]] * 2


def test_one_that_only_one_rank_begins_is_not_made_and_no_rank_hangs(agreed):
    assert agreed["saved by one alone"] == [[False, []], [None, []]]


def test_on_sigterm_transformers_rolls_back_and_then_saves(agreed):
    assert agreed["SIGTERM"] == [["checkpoint-43", True]]


def test_an_error_in_one_ranks_branch_is_undone_with_no_help_from_the_others(agreed):
    assert agreed["branch"] is True
