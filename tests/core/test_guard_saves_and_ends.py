"""A save, a kill or the end of the run, during trouble or in the middle of a trial."""

import math

import pytest
from guard_support import GUARD, Run, late_or_not

import paceline as pace

NAN = math.nan
at_any_point = pytest.mark.parametrize("updates_in", range(8))


@at_any_point
def test_no_save_is_allowed_during_a_trial_and_the_run_ends_sound(updates_in):
    run = Run().train(200).harm(2).train_until_trial().train(updates_in)
    assert not run.session.safe_to_save()
    run.session.finish()
    assert (run.kinds(), run.is_harmed, run.session.safe_to_save()) == (["rollback"], False, True)


def test_a_run_that_ends_while_the_old_weights_are_losing_gets_its_own_back():
    run = Run(every=500).train(200).train_until_trial(2)
    trained = run.session._guard._store._set_aside.tree[1]
    run.train(1, 2).session.finish()
    assert (run.kinds(), run.trained) == (["shift"], trained)


@at_any_point
def test_a_state_saved_during_a_trial_resumes_and_is_still_guarded(updates_in):
    first = Run().train(200).harm(2).train_until_trial().train(updates_in)
    second = Run()
    second.host.state.tree = first.host.state.tree
    second.driver.load_state_dict(first.driver.state_dict()).begin()
    assert second.train(100).session.safe_to_save()
    assert (second.harm(2).train(100).kinds(), second.is_harmed) == (["rollback"], False)


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("factor", [2, 1000, NAN])
@pytest.mark.parametrize("updates_after", [3, 10, 22, 26])
def test_a_save_that_cannot_wait_gets_sound_weights(updates_after, factor, is_alone):
    run = Run(sync_every=4).train(200).harm(factor).train(updates_after)
    with run.session.urgent_save("file", lambda: None, is_alone=is_alone) as may_save:
        assert (may_save, run.is_harmed, run.trained >= 176) == (True, False, True)
    assert not run.train(60).is_harmed


def test_such_a_save_costs_a_healthy_run_nothing():
    def trained(saves):
        run = Run().train(200)
        for _ in range(60):
            run.train(1, 2)
            if saves:
                with run.session.urgent_save("file", lambda: None, is_alone=False):
                    pass
        return run.trained, run.controller.events

    assert trained(True) == trained(False)


def test_under_stop_such_a_save_is_held_until_the_run_is_sound():
    made = []
    run = Run("Rule(Divergence(), Stop())").train(200).train(4, 9)
    with run.session.urgent_save("file", lambda: made.append(1), is_alone=False) as may_save:
        assert not may_save
    run.train(12).session.make_held_saves()
    assert made == [1]


@late_or_not
@pytest.mark.parametrize("is_harm", [False, True])
@pytest.mark.parametrize("left", [7, 12, 20, 40])
def test_a_rise_too_late_for_the_detector_is_tried_before_a_known_end(left, is_harm, sync_every):
    run = Run(total=2000, sync_every=sync_every).train(2000 - left)
    run.harm(1.5 if is_harm else 1).train(left, 1 if is_harm else 1.5)
    assert (run.kinds(), run.is_harmed) == (["rollback" if is_harm else "shift"], False)
    assert is_harm or run.trained >= 1992


@late_or_not
@pytest.mark.parametrize("is_harm", [False, True])
@pytest.mark.parametrize("total", [None, 5000])
@pytest.mark.parametrize("action", ["Anneal(100)", "Anneal(20)", "Stop(after=100)"])
def test_an_end_that_a_rule_has_planned_is_such_an_end(action, total, is_harm, sync_every):
    """The rule fires on the 500th loss, and the rise comes 12 updates before the end."""
    rules = [GUARD, f"Rule(LastK(500, threshold=9), {action}, cooldown=1000)"]

    def run_for(updates):
        return Run(rules, total=total, sync_every=sync_every).train(updates)

    end = run_for(1000).controller.events[-1].step
    run = run_for(end - 12).harm(1.5 if is_harm else 1).train(12, 1 if is_harm else 1.5)
    outcomes = [kind for kind in run.kinds() if kind not in ("anneal", "stop")]
    assert (outcomes, run.is_harmed) == (["rollback" if is_harm else "shift"], False)
    assert run.controller.stopped


@late_or_not
@pytest.mark.parametrize("is_harm", [False, True])
def test_so_is_the_end_of_the_cooldown_that_auto_plans_by_itself(is_harm, sync_every):
    def run_for(updates):
        return Run(plan="auto()", sync_every=sync_every).train(updates)

    end = run_for(20_000).controller.events[-1].step
    run = run_for(end - 12).harm(1.5 if is_harm else 1).train(12, 1 if is_harm else 1.5)
    outcomes = [kind for kind in run.kinds() if kind not in ("peak", "stop")]
    assert (outcomes, run.is_harmed) == (["rollback" if is_harm else "shift"], False)
    assert run.controller.stopped


class TimedRun(Run):
    """Each update takes a second."""

    def __init__(self, seconds, rules=GUARD, **options):
        self.now = 0
        super().__init__(rules, deadline=pace.Deadline(seconds, clock=lambda: self.now), **options)

    def train_until(self, time, difficulty=1.0):
        while self.now < time and not self.controller.stopped:
            self.now += 1
            self.train(1, difficulty)
        return self

    def outcomes(self):
        return [kind for kind in self.kinds() if kind not in ("deadline", "stop")]


@late_or_not
@pytest.mark.parametrize("is_harm", [False, True])
@pytest.mark.parametrize("left", [7, 12, 20, 40])
@pytest.mark.parametrize(("seconds", "stop"), [(200, 197), (2000, 1979)])
def test_so_is_a_deadline(seconds, stop, left, is_harm, sync_every):
    run = TimedRun(seconds, sync_every=sync_every).train_until(stop - left)
    run.harm(1.5 if is_harm else 1).train_until(math.inf, 1 if is_harm else 1.5)
    assert (run.outcomes(), run.is_harmed) == (["rollback" if is_harm else "shift"], False)
    assert run.now < seconds
    assert is_harm or run.trained >= stop - 8


@late_or_not
@pytest.mark.parametrize("is_harm", [False, True])
def test_its_stop_waits_for_the_trial_if_a_pause_has_left_no_time_before(is_harm, sync_every):
    run = TimedRun(3000, sync_every=sync_every).train_until(2800)
    run.harm(1.5 if is_harm else 1).train_until(2812, 1 if is_harm else 1.5)
    run.now = 2970
    run.train_until(math.inf, 1 if is_harm else 1.5)
    assert (run.outcomes(), run.is_harmed) == (["rollback" if is_harm else "shift"], False)
    assert 2971 < run.now <= 2981


def test_but_not_when_the_deadline_itself_is_near():
    run = TimedRun(3000).train_until(2800).harm(1.5).train_until(2812)
    run.now = 2995
    run.train_until(math.inf)
    assert (run.now, run.outcomes(), run.is_harmed) == (2996, ["rollback"], False)


@late_or_not
@pytest.mark.parametrize("seconds", [200, 2000])
def test_with_no_rise_the_guard_leaves_a_deadlines_stop_where_it_is(seconds, sync_every):
    guarded = TimedRun(seconds, sync_every=sync_every).train_until(math.inf)
    plain = TimedRun(seconds, rules=None).train_until(math.inf)
    assert (guarded.trained, guarded.controller.events) == (plain.trained, plain.controller.events)


@pytest.mark.parametrize("left", range(9, 25))
def test_sound_losses_from_before_an_erratic_jump_do_not_win_a_last_trial(left):
    """The harmed weights' losses are further apart than the lowest is from the sound ones."""

    def erratic(step):
        return (3, 2.5, 1.5, 1, 2)[step % 5] if run.is_harmed else 1

    run = Run(total=300).train(300 - left).harm(4)
    assert (run.train(left, erratic).kinds(), run.is_harmed) == (["rollback"], False)


@pytest.mark.parametrize("harm", [1.5, 10])
@pytest.mark.parametrize("total", [300, 301, 302, 303])
def test_harm_at_any_update_but_the_last_three_is_undone(total, harm):
    def ends_harmed(left):
        return Run(total=total).train(total - left).harm(harm).train(left).is_harmed

    assert [left for left in range(4, 40) if ends_harmed(left)] == []


@pytest.mark.parametrize(
    ("first", "last", "kinds"),
    [(5, 2, []), (5, 4, ["rollback"]), (20, 4, ["rollback"])],
    ids=["half way down", "not half way", "half way, but worse than untrained"],
)
def test_an_untried_rise_at_the_end_goes_back_unless_it_is_well_on_its_way_down(first, last, kinds):
    run = Run().train(2000).train(16, first).train(16, last)
    run.session.finish()
    assert (run.kinds(), run.session.safe_to_save()) == (kinds, True)
