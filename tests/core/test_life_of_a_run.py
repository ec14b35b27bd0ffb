"""The ways in which a run could go wrong in silence, as far as the controller alone can tell."""

import math
import signal

import numpy as np
import pytest
from pytest import approx
from support import posix_only, rates_of

import paceline as pace
from paceline import Anneal, Controller, Cut, Patience, Rewarm, Rollback, Rule, Stop, Trend

pytestmark = pytest.mark.filterwarnings("error")


def kinds(controller):
    return [event[:2] for event in controller.events]


def resumed(plan, saved):
    with pytest.warns(UserWarning, match="saved plan differs"):
        plan.load_state_dict(saved.state_dict())
    return plan


def test_by_moves_the_step_while_windows_count_values():
    c = Controller("linear(1, 0, 1000)", Rule(Trend(3), Rewarm(200)))
    assert [c.advance(1, by=by) for by in (100, 0, 300, 100, 100)] == approx(
        [0.9, 0.9, 0, 0.25, 0.4]
    )
    assert (c.step, c.updates, kinds(c)) == (600, 5, [(400, "rewarm")])
    c.seek(7)
    assert (c.step, c.updates) == (7, 5)


def test_reset_gives_the_controller_as_it_was_built():
    def plan():
        return Controller(pace.warmup(1, 2), Rule(Trend(3), Cut(0.5)), Rule(Patience(9), Anneal(4)))

    c = plan()
    rates_of(c, [1] * 14)
    c.pin(0.3)
    c.reset()
    assert c.state_dict() == plan().state_dict()
    assert rates_of(c, [1] * 14) == rates_of(plan(), [1] * 14)


@pytest.mark.parametrize(("shape", "middle"), [("linear", 0.505), ("geometric", 0.1)])
def test_an_anneal_ends_at_its_own_rate(shape, middle):
    c = Controller(1)
    c.apply(Anneal(2, shape, to=0.01))
    assert (rates_of(c, [None] * 4), c.stopped) == (approx([1, middle, 0.01, 0.01]), True)


def test_an_anneal_on_a_finished_plan_stops_at_once():
    c = Controller(pace.linear(1, 0, 5))
    c.seek(5)
    c.apply(Anneal(2000))
    assert kinds(c) == [(5, "stop")]


def test_an_anneal_outlives_a_changed_schedule_only_while_it_is_ordered(tmp_path):
    (path := tmp_path / "orders").write_text("anneal: 100\n")
    ordered, by_hand = Controller(1), Controller(1)
    for c in ordered, by_hand:
        c.advance()
    pace.ControlFile(path).apply(ordered)
    by_hand.apply(Anneal(100))
    for c in ordered, by_hand:
        c.seek(91)
    assert resumed(Controller(2), by_hand).rate == 2
    assert resumed(Controller(1, Rule(Trend(5))), by_hand).rate == approx(0.1)
    c = resumed(Controller(2), ordered)
    pace.ControlFile(path).apply(c)
    assert c.rate == approx(0.1)
    path.unlink()
    pace.ControlFile(path).apply(c)
    assert c.rate == 2


def test_a_finished_anneal_stays_stopped_under_other_rules():
    c = Controller(1)
    c.apply(Anneal(2))
    rates_of(c, [None] * 2)
    assert resumed(Controller(1, Rule(Trend(5))), c).stopped


def test_an_ordered_stop_lifts_with_its_order_and_a_rules_does_not(tmp_path):
    orders, ordered, ruled = pace.ControlFile(tmp_path / "orders"), Controller(1), Controller(1)
    ruled.apply(Stop())
    for text in "", "stop: 1", "":
        (tmp_path / "orders").write_text(text + "\n")
        for c in ordered, ruled:
            orders.apply(c)
        assert (ordered.stopped, ruled.stopped) == (bool(text), True)


def test_a_scale_lasts_while_its_line_does_and_a_rewarm_starts_once(tmp_path):
    orders, c, rates = pace.ControlFile(tmp_path / "orders"), Controller(1), []
    for text in "", "scale: 0.5", "scale: 0.25", "", *["rewarm: 2"] * 4:
        (tmp_path / "orders").write_text(text + "\n")
        orders.apply(c)
        rates += rates_of(c, [None])
    assert rates == [1, 0.5, 0.25, 1, 0, 0.5, 1, 1]
    assert [event.kind for event in c.events] == ["scale"] * 3 + ["rewarm"]


@pytest.mark.parametrize(
    "rise",
    [
        lambda c: (c.pin(0.1), c.pin(None)),
        lambda c: (c.apply(Rewarm(1)), c.advance(1)),
        lambda c: c.seek(0),
    ],
)
@pytest.mark.parametrize("metric", ["loss", "val"])
def test_any_rise_of_the_rate_in_use_starts_a_trend_afresh(rise, metric):
    c = Controller(pace.linear(1, 0.5, 100), Rule(Trend(50), Stop(), metric=metric))
    for _ in range(20):
        c.observe(metric, 1)
        c.advance(1)
    assert len(c.rules[0].detector) >= 20
    rise(c)
    assert len(c.rules[0].detector) == 0


def test_a_longer_cosine_starts_the_trend_afresh_and_a_shorter_one_does_not():
    def plan(steps):
        return Controller(pace.cosine(0.1, 0, steps), Rule(Trend(500), Cut(0.5)))

    rates_of(c := plan(1000), np.linspace(3, 1, 900))
    assert [len(resumed(plan(steps), c).rules[0].detector) for steps in (2000, 950)] == [0, 500]


def test_under_sgdr_the_run_stops_only_when_its_peaks_are_at_the_floor():
    cut = Cut(0.1, floor=1e-3, stop_at_floor=True)
    c = Controller(pace.sgdr(0.1, 0, 100, growth=1), Rule(Trend(98), cut))
    rates_of(c, [1] * 300)
    assert kinds(c) == [(98, "cut"), (198, "cut"), (298, "stop")]


@pytest.mark.parametrize(
    "schedule", ["linear(0.1, 0.1000001, 10**6)", "sgdr(1, 0, 50, growth=1)", "cyclic(0.1, 1, 60)"]
)
@pytest.mark.parametrize("by", [1, 1000])
def test_a_rule_that_cannot_fire_warns_once(schedule, by):
    c = Controller(pace.parse(schedule)(pace.step / by), Rule(Trend(100), Cut(0.5)))
    with pytest.warns(UserWarning, match=r"Trend\(100\).* cannot fire") as caught:
        for _ in range(1000):
            c.advance(1, by=by)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "schedule", ["warmup(1, 10000)", "one_cycle(1, 30000)", "sgdr(1, 0, 5)", "warmup(1, 5000, 0.5)"]
)
def test_a_warmup_or_growing_cycles_give_no_such_warning(schedule):
    rates_of(c := Controller(schedule, Rule(Trend(100))), [1] * 12_000)
    assert c.events


def test_advance_with_no_loss_warns_as_the_adapters_do_and_goes_on():
    c = Controller(1, Rule(Trend(5)))
    rates_of(c, [None] * 9)
    with pytest.warns(UserWarning, match="10 steps gave none") as caught:
        rates_of(c, [None] * 200)
    assert (len(caught), c.step) == (1, 209)


def test_a_finished_plan_warns_once_and_a_pin_at_zero_does_not():
    c, paused = Controller(pace.cosine(1, 0, 5)), Controller(1)
    paused.pin(0)
    rates_of(paused, [None] * 50)
    rates_of(c, [None] * 14)
    with pytest.warns(UserWarning, match="The plan is finished") as caught:
        rates_of(c, [None] * 50)
    assert len(caught) == 1


def test_frequent_nans_push_no_decision_out_of_the_events():
    c = Controller(1)
    for _ in range(3):
        c.apply(Cut(0.5))
        rates_of(c, [math.nan, 1] * 6000)
    assert len(c.events) == 10_000
    assert [step for step, kind in kinds(c) if kind == "cut"] == [0, 12_000, 24_000]
    assert [event.step for event in c.events] == sorted(event.step for event in c.events)


@posix_only
def test_ctrl_c_interrupts_a_long_scan_and_leaves_the_detector_as_it_was():
    trend, values = Trend(100_000), np.random.default_rng(0).standard_normal(10**7)
    trend.scan([1, 2, 3])
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            trend.scan(values)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert len(trend) == 3  # A scan that had run to its end would have filled it.


def test_a_warmup_of_less_than_a_step_points_to_total():
    with pytest.warns(UserWarning, match=r"write 0.1 \* total"):
        assert pace.cosine(1e-3, 0, 1000, warmup=0.1)(0.05) == 5e-4
    with pytest.warns(UserWarning, match=r"wsd: decay .* write 0.2 \* total"):
        pace.parse("wsd(1, total, warmup=10, decay=0.2)", total=100)
    for text in "warmup(3e-4, 0.1)", "multistep(1, [0.05, 0.1])":
        with pytest.warns(UserWarning, match=r"write 0.1 \* total"):
            pace.parse(text)
    assert pace.cosine(1, 0, 99, warmup=0.5)(0.5) == 1
    assert pace.parse("cosine(1, 0, total, warmup=0.001 * total)", total=500)(0.5) == 1


def test_a_rollback_lowers_the_rate_and_the_other_rules_forget_the_stretch():
    c = Controller(1, Rule(Trend(9), Stop()), Rule(pace.NonFinite(2), Rollback(0.25, limit=2)))
    trouble = [3, 2, math.nan, math.nan]
    assert (rates_of(c, trouble), c.rate, c.take_rollback()) == ([1] * 4, 0.25, 2)
    assert len(c.rules[0].detector) == 0
    rates_of(c, trouble)
    assert c.take_rollback() == 6
    with pytest.warns(UserWarning, match="limit of 2 rollbacks is used up.*since update 10"):
        rates_of(c, trouble)
    assert (c.stopped, c.take_rollback(), c.rate) == (True, 10, 0.0625)


def test_a_rollback_halves_an_anneal_and_a_floor_too():
    floored, annealing = Controller(1), Controller(1)
    floored.apply(Cut(0.1, floor=0.5))
    annealing.apply(Anneal(10))
    assert [c.apply(Rollback(0.5)) for c in (floored, annealing)] == [0.25, 0.5]


def test_a_request_that_nothing_takes_warns():
    c = Controller(1)
    c.apply(Rollback())
    with pytest.warns(UserWarning, match=r"Call take_rollback\(\)"):
        rates_of(c, [None] * 10)
