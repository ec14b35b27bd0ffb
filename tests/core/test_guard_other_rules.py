"""What a plan's other rules, and a trainer's early stop, may do during and after a rescue."""

import math

import pytest
from guard_support import GUARD, Run, late_or_not

import paceline as pace

NAN = math.nan


def run_with_patience(action="Stop()", **options):
    run = Run([GUARD, f'Rule(Patience(1), {action}, metric="val_loss")'], **options).train(200)
    run.session.log({"val_loss": 1.0})
    return run


def decisions(run):
    return [kind for kind in run.kinds() if kind != "nonfinite"]


@late_or_not
@pytest.mark.parametrize("action", ["Stop()", "Cut(0.5)", "Anneal(10)"])
@pytest.mark.parametrize("harm", [2, NAN])
@pytest.mark.parametrize("updates", [4, 5, 40])
def test_the_score_of_ruined_weights_uses_up_no_patience(updates, harm, action, sync_every):
    run = run_with_patience(action, sync_every=sync_every, every=64).train(40)
    run.harm(harm).train(updates)
    run.session.log({"val_loss": harm if run.is_harmed else 0.5})
    assert (decisions(run.train(200)), run.is_harmed) == (["rollback"], False)


@pytest.mark.parametrize(("updates", "is_stopped"), [(5, False), (100, True)])
def test_nor_does_that_of_weights_that_are_making_up_the_undone_updates(updates, is_stopped):
    run = run_with_patience().harm(2)
    run.train_until_trial().train(8 + updates)
    run.session.log({"val_loss": 2.0})
    assert (run.kinds()[0], run.controller.stopped) == ("rollback", is_stopped)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(("updates", "is_stopped"), [(55, False), (56, True)])
def test_those_count_from_the_snapshot_and_not_from_the_onset(updates, is_stopped, resumes):
    run = run_with_patience(every=150).harm(NAN).train(5)
    assert (run.controller.updates, run.trained) == (205, 150)
    if resumes:
        run.driver.load_state_dict(run.driver.state_dict()).begin()
    assert run.train(updates).session.is_rescuing() != is_stopped
    run.session.log({"val_loss": 2.0})
    assert run.controller.stopped == is_stopped


@pytest.mark.parametrize(("updates", "kinds"), [(5, ["cut"]), (100, ["shift", "cut"])])
def test_but_a_score_from_a_rise_that_was_no_harm_counts_later(updates, kinds):
    run = run_with_patience("Cut(0.5)").train(5, 2)
    run.session.log({"val_loss": 2.0})
    assert run.kinds() == []
    assert run.train(updates - 5, 2).train(20).kinds() == kinds


def test_so_does_one_that_stops_the_run():
    run = run_with_patience().train(5, 2)
    run.session.log({"val_loss": 2.0})
    assert not run.controller.stopped
    assert run.train(20).kinds() == ["stop"]


@late_or_not
def test_with_no_trouble_a_score_counts_at_once(sync_every):
    run = run_with_patience(sync_every=sync_every).train(20)
    run.session.log({"val_loss": 2.0})
    assert run.kinds() == ["stop"]


@late_or_not
@pytest.mark.parametrize(
    "action", ["Stop()", "Anneal(10)", "Cut(0.5, floor=0.1, stop_at_floor=True)"]
)
def test_the_run_does_not_end_while_old_weights_are_to_be_tried_again(action, sync_every):
    run = run_with_patience(action, sync_every=sync_every).train(200).train(110, 4)
    run.session.log({"val_loss": 4.0})
    assert (run.kinds(), run.session.is_rescuing()) == (["shift"], True)
    run.harm(1.5).train(400)
    assert (run.kinds(), run.is_harmed) == (["shift", "rollback"], False)


@late_or_not
@pytest.mark.parametrize(("harm", "scale"), [(1, 0.25), (1.5, 0.5)], ids=["no harm", "harm"])
def test_a_cut_meanwhile_is_lifted_if_they_win_and_an_earlier_one_stands(harm, scale, sync_every):
    run = run_with_patience("Cut(0.5)", sync_every=sync_every).train(200)
    run.session.log({"val_loss": 1.1})
    run.train(110, 4).session.log({"val_loss": 4.0})
    assert (run.kinds(), run.controller.scale) == (["cut", "shift", "cut"], 0.25)
    run.harm(harm).train(400, 4 if harm == 1 else 1)
    assert (run.controller.scale, run.controller.rate) == (scale, 0.1 * scale)


def test_the_programs_own_cut_stands_and_the_event_gives_the_rate_that_follows():
    run = run_with_patience("Cut(0.5)").train(200).train(110, 4)
    run.session.log({"val_loss": 4.0})
    run.controller.apply(pace.Cut(0.25))
    rollback = run.harm(1.5).train(400).controller.events[-1]
    assert (rollback.kind, *rollback[-2:]) == ("rollback", 0.1 / 8, 0.1 / 4)


@pytest.mark.parametrize("difficulty", [2, 3], ids=["a new level", "the untrained level"])
def test_it_ends_once_they_have_lost_three_times_more(difficulty):
    """At the untrained level the retrials go on, but a dead run must not wait for ever."""
    run = run_with_patience().train(40, difficulty)
    run.session.log({"val_loss": 4.0})
    assert run.kinds() == ["shift"]
    assert run.train(600, difficulty).kinds() == ["shift", "stop"]
    assert not run.session.is_rescuing()


def falling(step):
    return 0.97**step


@late_or_not
@pytest.mark.parametrize(("harm", "kinds"), [(1, []), (100, ["rollback"])])
def test_a_rule_on_the_loss_does_not_end_the_run_for_ruined_weights(harm, kinds, sync_every):
    """`LastK` fires within 12 updates of the jump, which is before the guard has made sure."""
    run = Run([GUARD, "Rule(LastK(12), Stop())"], sync_every=sync_every).train(100, falling)
    run.harm(harm).train(120, falling)
    assert run.kinds() == kinds


@late_or_not
def test_its_cut_cannot_wait_and_so_is_lifted(sync_every):
    run = Run([GUARD, "Rule(LastK(12), Cut(0.5))"], sync_every=sync_every).train(100, falling)
    run.harm(100).train(120, falling)
    assert (run.kinds(), run.controller.scale) == (["cut", "rollback"], 1)


def test_a_cut_for_sound_losses_stands_although_they_came_late():
    """The rule fires on the 200th loss, which arrives 40 updates after the harm."""
    rules = [GUARD, "Rule(LastK(200, threshold=9), Cut(0.5), cooldown=1000)"]
    run = Run(rules, sync_every=32).train(216).harm(100).train(150)
    assert (run.controller.events[0].step, run.kinds()) == (256, ["cut", "rollback"])
    assert run.controller.scale == 0.5
