"""The guard's rules, on a run with no framework: drops, trials, and rises that come back."""

import json
import math
import warnings

import pytest
from guard_support import Run, TreeHost, late_or_not

import paceline as pace
from paceline import Controller, Divergence, Rollback, Rule

NAN = math.nan
either_detector = pytest.mark.parametrize("detector", ["Divergence", "Spike"])


# Losses and gradients that are not finite.


@late_or_not
@pytest.mark.parametrize("count", [1, 5, 31])
@pytest.mark.parametrize("detector", ["Divergence()", "NonFinite()", "Spike()"])
def test_a_few_dropped_updates_undo_nothing_and_the_plan_goes_on(detector, count, sync_every):
    run = Run(f"Rule({detector}, Rollback())", sync_every=sync_every).train(100)
    run.train(count, NAN, dropped=True).train(100).session.finish()
    assert (run.kinds(), run.trained) == (["nonfinite"], 200)
    assert (run.controller.step, run.session._handle.dropped) == (200 + count, count)


@late_or_not
@pytest.mark.parametrize("count", [1, 5, 100])
@pytest.mark.parametrize("updates_after", [0, 50])
def test_masked_batches_with_nan_losses_undo_nothing(updates_after, count, sync_every):
    run = Run(sync_every=sync_every).train(100).train(count, NAN).train(updates_after)
    assert run.session.safe_to_save()
    run.session.finish()
    assert (run.kinds(), run.trained) == (["nonfinite"], 100 + count + updates_after)


@pytest.mark.parametrize("updates_after", [0, 50])
def test_nor_do_a_few_where_the_gradients_are_not_seen(updates_after):
    run = Run(skip_non_finite=False).train(100).train(5, NAN).train(updates_after)
    run.session.finish()
    assert (run.kinds(), run.trained) == (["nonfinite"], 105 + updates_after)


def test_where_no_update_is_dropped_non_finite_acts_on_any_nan_loss():
    run = Run("Rule(NonFinite(), Rollback())", skip_non_finite=False).train(20).train(1, NAN)
    assert (run.kinds(), run.trained) == (["nonfinite", "rollback"], 16)


@late_or_not
def test_nan_weights_go_back_at_once_with_no_trial(sync_every):
    run = Run(sync_every=sync_every).train(100).harm(NAN).train(70)
    assert (run.kinds(), run.is_harmed) == (["nonfinite", "rollback"], False)
    assert run.trained == 96 + 170 - run.controller.events[1].step


def test_losses_that_grow_until_they_overflow_go_back_although_the_weights_are_finite():
    run = Run().train(100)
    for _ in range(3):
        run.harm(1e6).train(1)
    run.train(5, math.inf, dropped=True)
    assert (run.kinds(), run.is_harmed) == (["nonfinite", "rollback"], False)


@late_or_not
def test_a_run_that_can_make_no_update_goes_back_and_then_stops(sync_every):
    run = Run("Rule(Divergence(), Rollback(limit=2))", sync_every=sync_every).train(100)
    with pytest.warns(UserWarning, match="could make no update either"):
        while not run.controller.stopped:
            run.train(1, dropped=True)
    assert [(event.kind, event.metric) for event in run.controller.events] == [
        ("rollback", "gradient"),
        ("rollback", "gradient"),
        ("stop", "gradient"),
    ]
    assert run.controller.scale == 1  # The rate was not at fault.


def test_under_stop_only_a_long_run_of_drops_ends_the_run():
    run = Run("Rule(Divergence(), Stop())", skip_non_finite=True).train(50)
    assert not run.train(31, NAN, dropped=True).train(1).controller.stopped
    assert run.train(32, NAN, dropped=True).controller.stopped


def test_with_no_rule_a_long_run_of_drops_is_warned_of():
    with pytest.warns(UserWarning, match="25 updates in a row were dropped"):
        Run(None, skip_non_finite=True).train(25, dropped=True)


def test_the_first_drop_and_the_total_are_logged(caplog):
    run = Run(total=30)
    for _ in range(3):
        run.train(9).train(1, dropped=True)
    first, total = caplog.messages
    assert first.startswith("step 10: an update was dropped")
    assert total.endswith("not finite: 3")


@late_or_not
def test_the_count_of_drops_survives_a_resume(sync_every):
    first = Run(sync_every=sync_every).train(9).train(2, dropped=True)
    second = Run(sync_every=sync_every)
    second.driver.load_state_dict(json.loads(json.dumps(first.driver.state_dict()))).begin()
    second.train(1, dropped=True).train(80)
    assert second.session._handle.dropped == 3


def test_a_nan_batch_does_not_end_the_search_of_auto():
    def peak(bad_batches):
        session = Run(plan="auto(4000)").session
        loss = 2.0
        while session._handle.is_searching:
            rate = session.controller.rate
            loss *= 1 - min(rate, 0.02 - rate / 10)
            session.note_gradient(session.controller.step in bad_batches)
            session.step(NAN if session.controller.step in bad_batches else loss)
        return next(event.value for event in session.controller.events if event.kind == "peak")

    assert peak({60, 120}) == pytest.approx(peak(()), rel=0.5)


# Trials.


@late_or_not
@either_detector
def test_harmed_weights_lose_their_trial(detector, sync_every):
    run = Run(f"Rule({detector}(), Rollback())", sync_every=sync_every).train(200)
    run.harm(2).train(150)
    assert (run.kinds(), run.is_harmed, run.controller.scale) == (["rollback"], False, 1)


def test_a_rollback_that_stands_keeps_the_updates_of_its_trial():
    run = Run().train(200).harm(2).train_until_trial()
    back_to = run.trained
    assert (run.train(8).kinds(), run.trained) == (["rollback"], back_to + 8)


def test_a_dead_model_loses_to_old_weights_that_begin_better_and_then_die_too():
    run = Run().train(200).train_until_trial(3)  # The untrained loss is 3.
    assert run.train(3).train(5, 4).kinds() == ["rollback"]


@pytest.mark.parametrize("harm", [3, 8])
def test_weights_that_are_no_better_than_untrained_ones_lose_to_their_first_loss(harm):
    """A rate that is far too high ruins the untrained weights again in one update."""
    run = Run(every=1000).train(40).harm(harm).train_until_trial()
    assert (run.train(1).kinds(), run.trained) == (["rollback"], 0)


def test_but_not_if_the_data_has_become_harder_for_the_untrained_ones_too():
    run = Run(every=1000).train(40).train_until_trial(8).train(8, 8)
    assert (run.kinds(), run.trained > 40) == (["shift"], True)


@pytest.mark.parametrize("harm", [3, 8])
def test_an_early_snapshot_wins_on_the_same_terms_as_the_first(harm):
    run = Run(snapshots=None).train(50).harm(harm).train_until_trial()
    assert (run.train(1).kinds(), run.trained) == (["rollback"], 32)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize(("updates", "back_to"), [(6, 0), (10, 8), (20, 16), (50, 32), (70, 64)])
def test_early_trouble_does_not_undo_all_that_was_learned(updates, back_to, count):
    run = Run(snapshots=pace.Snapshots(count)).train(updates).harm(NAN).train(5)
    assert (run.kinds()[-1], run.trained) == ("rollback", back_to)


def test_early_snapshots_make_way_for_the_regular_ones():
    kept = Run(snapshots=None).train(256).session._guard._store.kept
    assert [each.updates for each in kept] == [0, 64, 128, 192, 256]


@pytest.mark.parametrize(("first_loss", "scale"), [(2, 0.5), (3.6, 1)], ids=["rate", "data"])
def test_a_relapse_cuts_the_rate_only_if_the_restored_weights_had_done_well(first_loss, scale):
    """The untrained loss is 3. On random labels, weights that have learned begin above that."""
    run = Run(every=50).train(60).harm(NAN).train(5)
    run.train(1, first_loss).train_until_trial(3).train(8)
    assert (run.kinds()[-2:], run.controller.scale) == (["rollback", "rollback"], scale)


def flat(run, level):
    """A difficulty that grows as fast as the run learns."""
    return lambda step: level * 3 / (1 + 2 * 0.9**run.trained)


def test_a_loss_that_never_fell_goes_back_to_the_first_weights_if_they_begin_as_before():
    run = Run(every=1000)
    run.train(40, flat(run, 1)).harm(3).train_until_trial(flat(run, 1))
    assert (run.train(1).kinds(), run.trained) == (["rollback"], 0)


def test_but_one_easy_batch_does_not_undo_a_fine_tune_whose_loss_never_fell():
    run = Run(every=100)
    run.train(200, flat(run, 1)).train_until_trial(flat(run, 1.5))
    assert run.train(1, flat(run, 1)).train(8, flat(run, 1.6)).kinds() == ["shift"]


def learn_new_source(run, surprise, updates):
    """It does worse at first than old weights would, but gains a tenth in each update."""
    run.harm(surprise)
    for _ in range(updates):
        run.train(1).harm(0.9 if run.is_harmed else 1)
    return run


@pytest.mark.parametrize(("every", "surprise"), [(16, 8), (1000, 12)], ids=["trained", "untrained"])
def test_weights_that_are_quickly_learning_new_data_keep_their_place(every, surprise):
    run = Run(plan="linear(0, 1, 100)", every=every).train(60)
    assert learn_new_source(run, surprise, 28).kinds() == ["shift"]


def test_those_that_are_still_far_behind_do_not():
    run = Run(plan="linear(0, 1, 100)").train(60)
    assert learn_new_source(run, 50, 28).kinds() == ["rollback"]


@pytest.mark.parametrize(("difficulty", "last"), [(2, "rollback"), (8, "shift")])
def test_after_a_shift_old_weights_must_mend_most_of_a_rise(difficulty, last):
    run = Run().train(200).train(2000, 2)
    assert run.harm(1.5).train(300, difficulty).kinds() == ["shift", last]


@late_or_not
@either_detector
@pytest.mark.parametrize("difficulty", [2, 3, 100])  # The untrained loss is 3.
def test_harder_data_is_a_shift_that_costs_a_few_updates(difficulty, detector, sync_every):
    run = Run(f"Rule({detector}(), Rollback(0.5, limit=0))", sync_every=sync_every).train(200)
    run.train(2000, difficulty)
    assert (run.kinds(), run.controller.scale) == (["shift"], 1)
    assert run.trained >= 2200 - 4 * 8  # A trial, and three more of the same old weights.


@late_or_not
@pytest.mark.parametrize(
    "difficulty",
    [lambda step: 1 + step / 50, lambda step: 1 + step % 70 / 5, lambda step: 1.001**step],
    ids=["growing batches", "sorted batches", "ever harder"],
)
def test_a_loss_that_keeps_rising_by_design_loses_few_updates(difficulty, sync_every):
    run = Run(total=3000, sync_every=sync_every).train(3000, difficulty)
    assert set(run.kinds()) == {"shift"}
    assert run.trained >= 0.98 * 3000


def test_nor_does_it_where_a_lost_trial_costs_a_whole_stretch_of_updates(monkeypatch):
    """As under Keras's `steps_per_execution`."""
    monkeypatch.setattr(TreeHost, "updates_at_a_time", 100)
    run = Run(every=100)
    for _ in range(200):
        run.host.is_mid_update = True
        run.train(100, lambda step: 1 + step % 700 / 50)
        run.host.is_mid_update = False
        run.session.run_hooks()
    assert set(run.kinds()) == {"shift"}
    assert run.trained >= 0.98 * 20_000


def test_data_that_gets_easier_just_as_a_trial_begins_does_not_win_it_for_the_old_weights():
    run = Run().train(200).train(2000, 2).train_until_trial(4)
    trained = run.session._guard._store._set_aside.tree[1]
    run.train(20, 2)
    assert (run.kinds(), run.trained) == (["shift", "shift"], trained + 12)


def test_an_explosion_does_not_wait_for_its_trial():
    run = Run().train(200).train(3000, lambda step: 1 + step / 50)
    run.harm(1000).train(300, 65)
    assert (run.kinds()[-1], run.is_harmed) == ("rollback", False)


def test_nor_is_it_hidden_by_a_rise_by_design_that_came_just_before():
    updates_until_trial = Run().train(200).train_until_trial(2).controller.step - 200
    run = Run().train(200).train(updates_until_trial - 2, 2).harm(100).train(30, 2)
    assert (run.kinds()[0], run.is_harmed) == ("rollback", False)


def test_with_no_room_to_set_the_weights_aside_it_goes_back_at_once():
    run = Run(snapshots=pace.Snapshots(2, every=100, max_bytes=16)).train(180)
    run.host.state.size = 9  # The state has grown, as when layers are unfrozen.
    assert (run.train(30, 2).kinds(), run.trained < 130) == (["rollback"], True)


def test_the_weights_that_are_set_aside_count_against_the_memory():
    run = Run(snapshots=pace.Snapshots(3, every=16, max_bytes=24)).train(200)
    assert len(run.train_until_trial(2).session._guard._store.kept) == 2


def test_a_rule_on_another_metric_rolls_back_at_once():
    run = Run("Rule(Spike(), Rollback(), metric='gap')")
    for value in [1.0] * 60 + [9.0] * 3:
        run.train(1).session.observe("gap", value)
    assert run.kinds() == ["rollback"]


# A rise that comes back.


def rise_after_each_rollback(run, updates):
    """The weights go wrong whenever they have had 60 updates."""
    for _ in range(updates):
        run.train(1).harm(5 if run.trained == 60 else 1)
    return run


@pytest.mark.parametrize("limit", [0, 2, 5])
def test_a_rise_that_always_comes_back_is_left_alone_at_the_plans_own_rate(limit):
    run = Run(f"Rule(Divergence(), Rollback(limit={limit}))", every=5000)
    with pytest.warns(UserWarning, match="how this run behaves") as warned:
        rise_after_each_rollback(run, 2000)
    assert run.kinds() == ["rollback"] * max(limit, 1) + ["shift"]
    assert (len(warned), run.controller.rate, run.is_harmed) == (1, 0.1, True)
    trained = run.trained
    assert run.train(300, 50).session.safe_to_save()
    assert run.trained == trained + 300


def test_such_a_run_is_still_rescued_from_nan_weights():
    run = Run(every=5000)
    with pytest.warns(UserWarning, match="how this run behaves"):
        rise_after_each_rollback(run, 2000)
    run.harm(NAN).train(10)
    assert (run.kinds()[-2:], run.controller.stopped) == (["nonfinite", "rollback"], False)


@pytest.mark.parametrize(("updates_between", "rate"), [(100, 0.1), (2000, 0.05)])
def test_a_cut_is_lifted_if_the_rise_soon_comes_back_as_a_shift(updates_between, rate):
    run = Run("Rule(Divergence(), Rollback(0.5))").train(200).harm(2).train(updates_between)
    assert (run.train(200, 2).kinds(), run.controller.rate) == (["rollback", "shift"], rate)


def test_rises_that_are_far_apart_are_each_rolled_back_past_the_limit():
    run = Run("Rule(Divergence(), Rollback(limit=1))")
    for _ in range(3):
        run.train(1500).harm(2).train(400)
    assert (run.kinds(), run.controller.rate, run.is_harmed) == (["rollback"] * 3, 0.1, False)


def test_a_bare_controller_never_stops_for_a_rise_and_lifts_only_the_rollbacks_cuts():
    plan = Controller(1, Rule(Divergence(), Rollback(0.5, limit=2)))
    plan.apply(pace.Cut(0.25, floor=0.125))
    with pytest.warns(UserWarning, match="how this run behaves"):
        for step in range(1000):
            plan.advance(1.0 if step % 100 < 60 else 5.0)
            plan.take_rollback()
    assert [event.new_rate for event in plan.events] == [0.25, 0.125, 0.0625, 0.25]
    resumed = Controller(1, Rule(Divergence(), Rollback(0.5, limit=2)))
    resumed.load_state_dict(plan.state_dict())
    for loss in [1.0] * 200 + [50.0] * 200:
        resumed.advance(loss)
    assert resumed.events == plan.events


# Harm that the loss's detector would miss.


def test_a_run_that_starts_from_nan_weights_is_refused():
    run = Run().harm(NAN)
    with pytest.raises(ValueError, match="weights hold NaN before the first update"):
        run.driver.load_state_dict(run.driver.state_dict()).begin()


@pytest.mark.parametrize(
    ("metric", "last", "fires"),
    [("val_loss", 15.8, True), ("val_loss", 3, False), ("grad_norm", 15.8, False)],
)
@pytest.mark.parametrize("epochs_at_rest", [0, 40])
def test_one_evaluation_is_enough_if_it_leaps_tenfold(epochs_at_rest, metric, last, fires):
    plan = Controller(1, Rule(Divergence(), Rollback(), metric=metric))
    for value in [2.1, 1.2, 0.9, 0.75, 0.66, 0.6, 0.56, 0.54, *[0.54] * epochs_at_rest, last]:
        for _ in range(100):
            plan.advance()
        plan.observe(metric, value)
    assert plan.take_rollback() == (plan.updates - 100 if fires else None)


@pytest.mark.parametrize(
    ("losses", "count"),
    [([2.0] * 9 + [0.0] * 200, 1), ([0.0] * 200, 0), ([0.5**n for n in range(30)] + [0] * 99, 0)],
    ids=["it drops to 0", "it begins at 0", "it sinks to 0"],
)
def test_a_loss_that_drops_to_exactly_0_for_good_is_warned_of_once(losses, count):
    plan = Controller(1, Rule(Divergence(), Rollback()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loss in losses:
            plan.advance(loss)
    assert ["exactly 0" in str(warning.message) for warning in caught] == [True] * count
