import csv
import math

import pytest
from pytest import approx
from support import rates_of

import paceline as pace
from paceline import Anneal, Controller, Cut, Event, NonFinite, Patience, Rule, Stop, Trend


def kinds(controller):
    return [(event.step, event.kind) for event in controller.events]


def test_a_cut_multiplies_the_schedule_through_a_warmup():
    c = Controller(pace.warmup(0.8, 8), Rule(Patience(2), Cut(0.5)))
    assert rates_of(c, [1, 1, 1, 0.5, 0.4]) == approx([0, 0.1, 0.2, 0.15, 0.2])
    assert c.events == [Event(3, "cut", "loss", 1.0, approx(0.3), approx(0.15))]
    assert (c.step, c.scale) == (5, 0.5)


@pytest.mark.parametrize("loss", [1.0, -1.0])
def test_a_flat_loss_cuts_whatever_its_sign(loss):
    c = Controller(1, Rule(Patience(3, rtol=1e-4), Cut(0.5)))
    assert rates_of(c, [loss] * 8) == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25]


def test_the_keras_plateau_log_is_reproduced(data):
    with (data / "keras-plateau-unet-polyp.csv").open() as file:
        rows = list(csv.DictReader(file))
    c = Controller(1e-4, Rule(Patience(4, atol=1e-4), Cut(0.1), metric="val_loss"))
    for row in rows:
        assert c.rate == approx(float(row["lr"]))
        c.advance()
        c.observe("val_loss", float(row["val_loss"]))
    assert kinds(c) == [(17, "cut")]


def test_a_floor_limits_cuts_and_never_lifts_a_warmup():
    c = Controller(pace.warmup(1, 10))
    c.seek(5)
    assert c.apply(Cut(0.01, floor=0.3)) == 0.3
    assert [c.seek(step) for step in (1, 3, 10)] == [0.1, 0.3, 0.3]


def test_a_cut_at_its_floor_changes_nothing_and_never_raises_the_rate():
    c = Controller(1)
    c.apply(Cut(0.01))
    before = c.state_dict()
    assert c.apply(Cut(0.5, floor=0.1)) == 0.01
    assert c.state_dict() == before


def test_the_floor_of_the_latest_effective_cut_holds():
    c = Controller(1)
    assert [c.apply(Cut(0.1, floor=floor)) for floor in (0.5, 0.7, 0.05)] == [0.5, 0.5, 0.05]


def test_a_cut_at_the_very_start_of_a_warmup_counts():
    c = Controller(pace.warmup(1, 10))
    c.apply(Cut(0.5))
    assert c.seek(10) == 0.5


def test_stop_at_floor_stops_when_the_rate_is_already_there():
    c = Controller(0.1, Rule(Patience(1), Cut(0.1, floor=1e-5, stop_at_floor=True)))
    rates_of(c, [1] * 6)
    assert kinds(c) == [(2, "cut"), (3, "cut"), (4, "cut"), (5, "cut"), (6, "stop")]
    assert c.stopped


def test_a_warmup_that_is_below_the_floor_does_not_stop():
    c = Controller(pace.warmup(1, 100), Rule(Patience(1), Cut(0.1, floor=0.5, stop_at_floor=True)))
    rates_of(c, [1] * 3)
    assert (c.stopped, kinds(c)) == (False, [(2, "plateau"), (3, "plateau")])


def test_an_anneal_starts_from_the_pin_overrides_it_and_is_not_restarted():
    c = Controller(1, Rule(Patience(1), Cut(0.5)))
    c.pin(0.8)
    c.apply(Anneal(4))
    c.advance(1)
    c.apply(Anneal(100))
    c.pin(0.3)
    assert rates_of(c, [1] * 2) == approx([0.6, 0.4])
    assert not c.stopped
    assert (c.advance(1), c.stopped, c.advance(1), c.scale) == (0, True, 0, 1)
    assert [kind for _, kind in kinds(c)] == ["pin", "anneal", "pin", "stop"]


def test_while_pinned_only_rules_that_leave_the_rate_alone_are_fed():
    c = Controller(1, Rule(Patience(2), Cut(0.5)), Rule(Patience(4), Stop()))
    c.pin(0.25)
    assert rates_of(c, [1] * 5) == [0.25] * 5
    assert (c.stopped, c.pinned, c.pin(None)) == (True, 0.25, 1)
    assert rates_of(c, [1] * 4) == [1, 1, 1, 0.5]


def test_a_trend_starts_afresh_whenever_the_schedule_rises():
    c = Controller(pace.warmup(pace.sgdr(1, 0, 25, growth=1), 30), Rule(Trend(10)))
    rates_of(c, [1] * 80)
    assert kinds(c) == [(step, "plateau") for step in (40, 50, 65, 75)]


def test_rounding_in_a_very_slow_cosine_is_not_a_rise():
    c = Controller(pace.cosine(0.1, 0, 2**53), Rule(Trend(5000)))
    for start in 0, 2**50, 2**51, 2**52 - 2500, 2**52 + 2**51:
        c.seek(start)
        rates_of(c, [1] * 5000)
        assert c.events[-1].step == start + 5000


def test_a_cooldown_is_not_counted_but_still_updates_the_best():
    c = Controller(1, Rule(Patience(1), Cut(0.5), cooldown=2))
    assert rates_of(c, [5, 5, 1, 9, 2, 0]) == [1, 1, 0.5, 0.5, 0.5, 0.25]


def test_tiered_sees_the_rate_and_keeps_its_previous_value():
    c = Controller(1, Rule(pace.Tiered([(0.1, 9, 0.3)]), Cut(0.5)))
    assert rates_of(c, [1] * 5) == [1, 1, 0.5, 0.25, 0.25]


def test_only_the_first_of_a_run_of_non_finite_losses_is_an_event():
    c = Controller(1, Rule(NonFinite(3), Stop()))
    rates_of(c, [1, math.nan, math.inf, 1, math.nan, math.nan, math.nan])
    assert kinds(c) == [(2, "nonfinite"), (5, "nonfinite"), (7, "stop")]


def test_only_the_latest_ten_thousand_events_are_kept():
    c = Controller(1, Rule(pace.LastK(1)))
    rates_of(c, [1] * 10_005)
    assert [event.step for event in c.events] == list(range(6, 10_006))


def test_a_controller_works_on_its_own_copy_of_a_detector():
    trend = Trend(5)
    rule = Rule(trend)
    c = Controller(1, rule)
    c.advance(1)
    assert (len(trend), len(rule.detector), len(c.rules[0].detector)) == (0, 0, 1)


def test_a_metric_that_no_rule_watches_warns():
    with pytest.warns(UserWarning, match="No rule watches the metric 'val_los'"):
        assert Controller(1, Rule(Patience(1), metric="val_loss")).observe("val_los", 1) == 1


def test_a_step_that_fails_changes_nothing():
    c = Controller(1 / (3 - pace.step), Rule(Trend(5)))
    rates_of(c, [1, 2])
    before = c.state_dict()
    with pytest.raises(ValueError, match="at step 3 must be finite"):
        c.advance(1)
    with pytest.raises(TypeError, match="loss must be a number, got str"):
        c.advance("1")
    assert c.state_dict() == before


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("Cut(1.5)", ValueError, "factor must be above 0 and below 1, got 1.5"),
        ("Cut(0.5, floor=-1)", ValueError, "floor must be at least 0"),
        ("Anneal(0)", ValueError, "steps must be at least 1"),
        ("Anneal(5, 'geometric')", ValueError, "reach 0"),
        ("Rule(Trend(5), cooldown=-1)", ValueError, "cooldown must be at least 0"),
        ("Rule(Trend(5), Stop)", TypeError, r"must be a Cut\(...\)"),
        ("Rule(Cut(0.5))", TypeError, "detector must be a Trend"),
        ("Controller('0.1 +')", ValueError, "cannot read the schedule"),
        ("Controller(1).advance(by=-1)", ValueError, "by must be at least 0"),
        ("Controller(1).advance(by=0.5)", ValueError, "by must be a whole number"),
        ("Rewarm(0)", ValueError, "steps must be at least 1"),
        ("Anneal(5, to=-1)", ValueError, "to must be at least 0"),
        ("Controller(1, Trend(5))", TypeError, "must be a Rule"),
        ("Controller(1).pin(-1)", ValueError, "rate must be at least 0"),
        ("Controller(1).seek(-1)", ValueError, "step must be at least 0"),
    ],
)
def test_a_bad_argument_is_named(text, error, message):
    with pytest.raises(error, match=message):
        eval(text, dict(vars(pace)))


def test_rules_can_be_added_to_an_unstarted_plan_such_as_auto():
    text = "Controller(auto(total, Rule(Trend(9))), Rule(NonFinite(), Stop()))"
    plan = pace.parse_plan(text, total=900)
    assert repr(plan) == "auto(900, Rule(Trend(9)), Rule(NonFinite(1), Stop()))"
    plan.advance(1.0)
    with pytest.raises(ValueError, match="must be unstarted"):
        pace.Controller(plan, pace.Rule(pace.Trend(5)))
