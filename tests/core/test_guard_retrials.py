"""How the guard tells corrupt data from sources that take turns, after a lost trial."""

import math

import pytest
from guard_support import Run, late_or_not

NAN = math.nan


@late_or_not
def test_corrupt_data_loses_its_trial_and_the_harm_that_it_did_is_undone_later(sync_every):
    run = Run(sync_every=sync_every).train(400).train(110, 4)
    assert run.kinds() == ["shift"]
    run.harm(1.5).train(400)
    assert (run.kinds(), run.is_harmed) == (["shift", "rollback"], False)


@late_or_not
@pytest.mark.parametrize("before", [400, 8000])
def test_one_turn_of_a_source_that_the_model_is_learning_is_not_undone(before, sync_every):
    """The model forgets some of the first source, so old weights would win when it returns."""
    turn = before // 4
    run = Run(sync_every=sync_every, every=before // 25).train(before)
    run.harm(0.99)
    for _ in range(turn):
        run.train(1, 2.5).harm(1 - 0.3 / turn if run.is_harmed else 1)  # Old weights don't learn.
    run.harm(1.2 / run.host.state.tree[0]).train(before)
    assert run.kinds() == ["shift"]
    assert run.trained >= 2 * before + turn - 2 * 8  # A short rise may need a second trial.


@late_or_not
@pytest.mark.parametrize("length", [110, 2000])
def test_random_labels_are_undone_after_they_end_however_long_they_last(length, sync_every):
    """The loss falls while the model loses its confidence, but only to its untrained level of 3."""
    run = Run(sync_every=sync_every).train(400).harm(0.99)
    for _ in range(length):
        run.train(1, 4).harm(0.99 if 0.75 < run.host.state.tree[0] < 1 else 1)
    assert run.kinds() == ["shift"]
    run.harm(2).train(2 * length)
    assert (run.kinds(), run.is_harmed) == (["shift", "rollback"], False)


@late_or_not
def test_corrupt_data_that_ends_just_before_the_run_does_is_still_undone(sync_every):
    run = Run(total=1400, sync_every=sync_every).train(1000).train(360, 4).harm(1.5).train(40)
    assert (run.kinds(), run.is_harmed) == (["shift", "rollback"], False)


@pytest.mark.parametrize("length", range(70, 400, 15))
def test_that_holds_however_lately_the_old_weights_have_lost(length):
    run = Run(total=1000 + length + 12).train(1000).harm(3)
    run.train(length, lambda step: 1 if run.is_harmed else 3)  # No weights do better than chance.
    assert (run.train(12).kinds()[-1], run.is_harmed) == ("rollback", False)


def test_a_rollback_after_a_retrial_gives_the_loss_of_its_own_time():
    run = Run().train(400).train(110, 4).harm(1.5).train(400)
    assert [event.value for event in run.controller.events] == pytest.approx([4, 1.5], rel=0.1)


def test_the_rate_is_not_cut_for_data_from_which_the_first_weights_learn_nothing():
    """Random labels come before the second snapshot, and keep any weights at a loss of 3."""
    run = Run(every=64, total=1200).train(30)
    for _ in range(200):
        run.train(1, lambda step: 3 / (1 + 2 * 0.9**run.trained))
    assert run.kinds().count("rollback") == 1
    assert run.train(400).controller.rate == 0.1


def test_a_fine_tune_may_learn_a_source_whose_loss_stays_above_its_first():
    run = Run()
    run.host.state.tree = (1.0, 1000)
    run.train(2000).harm(0.99)
    for _ in range(500):
        run.train(1, 4).harm(0.9995 if run.is_harmed else 1)
    assert run.harm(1.5).train(2000).kinds() == ["shift"]


def test_harmed_weights_that_are_mending_are_not_taken_to_be_learning_new_data():
    """Easy and hard batches alternate, so the old weights do better at first, but not clearly."""
    run = Run().train(2000).harm(2.5)
    while not run.kinds() and run.trained < 3000:
        run.train(1, lambda step: 0.5 + step % 2).harm(0.998 if run.is_harmed else 1)
    assert (run.train(2000).kinds(), run.is_harmed) == (["shift", "rollback"], False)


def test_old_weights_are_not_tried_again_once_the_data_has_changed_twice():
    """Otherwise they would win when their own data comes round, and undo all since."""
    run = Run().train(200).train(60, 2).train(120, 4)
    run.harm(1.5).train(1000, 1)  # The current weights have forgotten a little of that data.
    assert ("rollback" in run.kinds(), run.trained >= 1360) == (False, True)


def test_data_that_passed_for_corrupt_and_soon_comes_again_is_rolled_back_only_once():
    run = Run().train(400)
    for _ in range(4):
        run.train(110, 4).harm(1.3).train(300)  # Each of its turns makes the model forget a little.
    assert run.kinds().count("rollback") == 1


def test_corrupt_data_soon_after_nan_weights_is_still_tried_again():
    run = Run().train(100).harm(NAN).train(300).train(110, 4).harm(1.5).train(400)
    assert (run.kinds()[-2:], run.is_harmed) == (["shift", "rollback"], False)


def take_turns(run, turns):
    """Each new source takes the loss back to its untrained level, until it is learned."""
    for _ in range(turns):
        run.train(12, 4).train(30)
    return run


@pytest.mark.parametrize(("turns", "last"), [(1, "rollback"), (3, "shift")])
def test_nor_are_old_weights_tried_again_on_a_loss_that_keeps_collapsing(turns, last):
    run = take_turns(Run().train(1000), turns).train_until_trial(2).train(8, 2)
    assert run.harm(1.3).train(1000).kinds()[-1] == last


@pytest.mark.parametrize(("harm", "kinds"), [(4, []), (1000, ["rollback"])])
def test_one_more_such_collapse_at_the_end_is_left_alone_unless_it_explodes(harm, kinds):
    run = take_turns(Run(total=1136).train(1000), 3)
    assert run.harm(harm).train(10).kinds() == kinds


def test_such_a_run_is_still_rescued_from_a_collapse_that_lasts():
    run = take_turns(Run().train(1000), 3).harm(3).train(200)
    assert (run.kinds(), run.is_harmed) == (["rollback"], False)


def test_random_labels_that_outlast_a_rollback_are_tried_again_and_cut_no_rate():
    """On such labels, weights that have learned less do better. The untrained loss is 3."""
    run = Run(every=50).train(60).train_until_trial(3.6).train(80, 3)
    assert run.kinds() == ["rollback", "shift"]
    run.harm(1.5).train(200)
    assert (run.kinds()[2:], run.is_harmed, run.controller.scale) == (["rollback"], False, 1)
