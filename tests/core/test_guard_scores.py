"""What a plan's other rules make of the scores that come during trouble and after a rollback."""

import pytest
from guard_support import GUARD, Run


def run_with_early_stop():
    run = Run([GUARD, 'Rule(Patience(1), Stop(), metric="val_loss")']).train(200)
    run.session.log({"val_loss": 1.0})
    return run


def test_the_score_of_ruined_weights_uses_up_no_patience():
    run = run_with_early_stop().harm(2).train(5)
    run.session.log({"val_loss": 2.0})
    assert (run.train(100).kinds(), run.is_harmed) == (["rollback"], False)


@pytest.mark.parametrize(("updates", "is_stopped"), [(5, False), (100, True)])
def test_nor_does_that_of_weights_that_are_making_up_the_undone_updates(updates, is_stopped):
    run = run_with_early_stop().harm(2)
    run.train_until_trial().train(8 + updates)
    run.session.log({"val_loss": 2.0})
    assert (run.kinds()[0], run.controller.stopped) == ("rollback", is_stopped)


@pytest.mark.parametrize(("updates", "kinds"), [(5, ["stop"]), (100, ["shift", "stop"])])
def test_but_a_score_from_a_rise_that_was_no_harm_counts_later(updates, kinds):
    run = run_with_early_stop().train(5, 2)
    run.session.log({"val_loss": 2.0})
    assert not run.controller.stopped
    assert run.train(updates - 5, 2).train(20).kinds() == kinds
