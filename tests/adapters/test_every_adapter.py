"""Every adapter treats a start, a resume, a missing loss and an order alike."""

import itertools
import logging
import math
import time
import warnings
from contextlib import contextmanager

import hosts
import numpy as np
import pytest
from support import rates_of

import paceline as pace
import paceline.jax
from paceline import Anneal, Controller, Cut, NonFinite, Patience, Rule, Stop, Trend

SCHEDULE = pace.warmup(pace.sgdr(0.1, 0.01, 8, peak_decay=0.9), 3, start=0.01)
LOSSES = [float(loss) for loss in np.random.default_rng(3).integers(1, 9, 15)]
FLAT = [1.0] * 8


@pytest.fixture(params=hosts.EVERY)
def train(request, tmp_path):
    def run(plan, losses, epoch=1, **options):
        rates, run.adapter = request.param(plan, losses, tmp_path, epoch, **options)
        return pytest.approx(list(rates), abs=2e-7)

    run.host, run.folder = request.param, tmp_path
    return run


@contextmanager
def warned(*parts):
    """Exactly these warnings come from paceline, in order."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if is_ours(each)]
    assert len(ours) == len(parts), ours
    assert all(part in message for part, message in zip(parts, ours, strict=True)), ours


def is_ours(warning):
    return warning.category is UserWarning and "site-packages" not in warning.filename


def cutting(factor=0.7, *more):
    return Controller(SCHEDULE, Rule(Trend(4), Cut(factor)), *more)


def test_a_run_and_its_resume_give_the_controllers_own_rates(train):
    alone = cutting()
    expected = rates_of(alone, LOSSES * 2)
    with warned():
        assert train(cutting(), LOSSES) == expected[:15]
        assert train(resumed := cutting(), LOSSES, epoch=2) == expected[15:]
    assert resumed.events == alone.events != []


def test_a_plan_that_an_earlier_run_drove_starts_afresh_and_one_moved_since_is_kept(train):
    plan = Controller(pace.linear(0.1, 0, 8))
    expected = plan.schedule(range(8)).tolist()
    assert train(plan, FLAT) == expected
    assert train(plan, FLAT) == expected
    plan.seek(5)
    assert train(plan, FLAT[:3]) == expected[5:]
    plan.load_state_dict({**plan.state_dict(), "step": 2})
    assert train(plan, FLAT[:3]) == expected[2:5]


@pytest.mark.parametrize("host", hosts.TRAINERS)
def test_a_run_that_began_without_paceline_is_joined_at_its_step(host, tmp_path):
    host(None, FLAT, tmp_path)
    with warned("holds no paceline state"):
        rates, _ = host(Controller(SCHEDULE, Rule(Trend(50))), FLAT, tmp_path, 2)
    assert rates == pytest.approx(SCHEDULE(range(8, 16)), abs=2e-7)


@pytest.mark.parametrize("host", [h for h in hosts.EVERY if h is not hosts.in_transformers])
def test_a_missing_loss_warns_at_the_tenth_update_and_raises_by_the_hundredth(host, tmp_path):
    plan = Controller(0.1, Rule(Trend(5)))
    is_an_argument = host in (hosts.in_tensorpack, hosts.in_tf1)  # And so is missed at once.
    with (
        warned(*["10 steps gave none"] * (not is_an_argument)),
        pytest.raises(ValueError, match="rules watch the loss"),
    ):
        host(plan, [None] * 120, tmp_path)
    assert plan.step == (0 if is_an_argument else 100)


def test_an_ordered_stop_lifts_with_its_line(train, tmp_path):
    file = tmp_path / "control.txt"
    ticks = itertools.count()

    def clock():  # It is read after each update, just before the file is.
        if next(ticks) == 9:
            file.write_text("stop: 1\n")
            time.sleep(1)
        return 0.0

    train(0.1, FLAT, control_file=file, deadline=pace.Deadline(9, clock=clock))
    assert train.adapter.controller.stopped
    file.write_text("")
    assert train(0.1, FLAT, epoch=2, control_file=file) == [0.1] * 8


def test_an_order_is_obeyed_at_the_start_by_one_run_until_it_is_written_again(train, tmp_path):
    (file := tmp_path / "control.txt").write_text("anneal: 2\n")
    plan, cooled = pace.warmup(0.4, 4), [0, 0.1, 0.2, 0.3, 0.4, 0.2]
    with warned():
        assert train(plan, FLAT, control_file=file) == cooled
    with warned("ignoring anneal, which an earlier run obeyed"):
        assert train(plan, FLAT, control_file=file) == [0, 0.1, 0.2, 0.3] + [0.4] * 4
    file.write_text("anneal: 2\n")
    assert train(plan, FLAT, control_file=file) == cooled


def test_an_anneal_goes_on_under_one_more_rule(train):
    def plan(*more):
        return Controller(0.1, Rule(Trend(4), Anneal(10)), *more)

    train(plan(), FLAT)
    with warned("saved plan differs"):
        rates = train(plan(Rule(NonFinite(), Stop())), FLAT, epoch=2)
    assert rates == [0.06, 0.05, 0.04, 0.03, 0.02, 0.01]


def test_a_changed_factor_keeps_the_detectors_history(train):
    train(Controller(0.1, Rule(Trend(10), Cut(0.5))), FLAT)
    with warned("saved plan differs"):
        rates = train(Controller(0.1, Rule(Trend(10), Cut(0.2))), FLAT, epoch=2)
    assert rates == [0.1] * 2 + [0.02] * 6


def test_a_finished_run_follows_a_longer_plan_and_its_trend_starts_afresh(train):
    plan = "Controller(linear(lr, 0, total), Rule(Trend(10), Cut(0.5)))"
    assert train(plan, FLAT) == [0.5 * (1 - step / 8) for step in range(8)]
    with warned("saved plan differs"):
        assert train(plan, FLAT, epoch=2) == [0.5 * (1 - step / 16) for step in range(8, 16)]


def test_rewarm_softens_the_jump_into_a_longer_plan(train):
    def plan(run):
        return pace.piecewise([(0, run.lr), (run.total - 1, run.lr), (run.total, 0)])

    assert train(plan, FLAT, rewarm=4) == [0.5] * 8
    with warned("saved plan differs"):
        assert train(plan, FLAT, epoch=2, rewarm=4) == [0, 0.125, 0.25, 0.375] + [0.5] * 4


def test_the_host_supplies_the_length_of_an_epoch(train):
    assert train("lr / epoch", FLAT) == [0.5 / 8] * 8


def test_a_finished_plan_warns_once(train):
    with warned("10 updates in a row had a learning rate of 0, up to step 12"):
        train(pace.linear(0.1, 0, 2), FLAT * 3)


def test_a_negative_rate_is_refused_with_its_step(train, monkeypatch):
    monkeypatch.setattr(logging, "raiseExceptions", False)  # tensorpack logs the failure wrongly.
    with pytest.raises(ValueError, match="rate at step 5 must not be negative"):
        train("0.1 - step * 0.025", FLAT)


def test_a_rule_that_cannot_fire_warns_once(train):
    with warned("Rule(Trend(4)) cannot fire"):
        train(Controller(pace.linear(0.1, 0.1000001, 10**6), Rule(Trend(4))), FLAT * 2)


def test_a_short_patience_on_each_updates_loss_is_refused_where_that_is_known(train):
    is_own_loop = train.host in (hosts.in_torch, hosts.in_jax)  # It may step once an epoch.
    advice = 'gets the loss of every update.*unit="epoch"'
    with pytest.warns(match=advice) if is_own_loop else pytest.raises(ValueError, match=advice):
        train(Controller(0.1, Rule(Patience(3), Cut(0.5))), FLAT)


@pytest.mark.filterwarnings("ignore:.* counts steps")
@pytest.mark.parametrize(
    ("plan", "share"),
    [
        ("cosine(lr, 0, 100 * total, warmup=0.1)", "0.1"),
        (lambda run: pace.wsd(run.lr, 1000, warmup=10, decay=0.2), "0.2"),
        ("Controller(2 * multistep(lr, [0.5, 0.75]), Rule(Trend(9)))", "0.75"),
    ],
    ids=["warmup", "decay", "milestones"],
)
def test_a_share_of_the_run_in_place_of_steps_is_refused(train, plan, share, monkeypatch):
    monkeypatch.setattr(logging, "raiseExceptions", False)  # tensorpack logs the failure wrongly.
    with pytest.raises(ValueError, match=rf"write {share} \* total"):
        train(plan, FLAT)


@pytest.mark.filterwarnings("ignore:.* counts steps")
def test_that_refusal_does_not_depend_on_which_other_schedules_were_built():
    mistaken = pace.cosine(1, 0, 100, warmup=0.1)
    for steps in range(101, 200):
        pace.cosine(1, 0, steps, warmup=0.1)
    with pytest.raises(ValueError, match=r"write 0.1 \* total"):
        paceline.jax.Scheduler(mistaken)
    meant = pace.parse("cosine(1, 0, total, warmup=0.001 * total)", total=100)
    assert meant == mistaken
    assert paceline.jax.Scheduler(meant).rate == 0


def test_rules_are_added_to_any_plan_and_each_event_reaches_on_event(train):
    seen, rules = [], ["Rule(Trend(0.5 * total), Cut(0.5))", Rule(NonFinite(), Stop())]
    assert train("lr", FLAT, rules=rules, on_event=seen.append) == [0.5] * 4 + [0.25] * 4
    assert seen == train.adapter.controller.events
    assert [event[:2] for event in seen] == [(4, "cut"), (8, "cut")]


def test_a_stopped_run_that_is_resumed_makes_no_update(train):
    plan = "Controller(0.1, Rule(Trend(8), Stop()))"
    assert train(plan, FLAT) == [0.1] * 8
    assert not np.any(train.host(plan, FLAT, train.folder, 2)[0])


def test_an_anneal_that_is_applied_before_a_resume_starts_at_the_resumed_step(train):
    def annealed():
        plan = Controller(0.4)
        plan.apply(Anneal(4))
        return plan

    train(0.4, FLAT)
    assert train(annealed(), FLAT, epoch=2) == [0.4, 0.3, 0.2, 0.1]


def test_a_cut_that_the_program_applies_at_each_start_counts_once(train):
    for epoch in 1, 2, 3:
        plan = Controller(0.4)
        plan.apply(Cut(0.5))
        assert train(plan, FLAT, epoch=epoch) == [0.2] * 8


def test_a_trough_is_not_the_floor(train):
    cut = Cut(0.5, floor=0.03, stop_at_floor=True)
    train(plan := Controller(pace.sgdr(0.1, 0, 7, growth=1), Rule(Trend(5), cut)), FLAT)
    assert [event[:2] for event in plan.events] == [(5, "cut")]


def test_a_deadline_cools_down_and_stops_in_time_and_the_next_job_is_back_on_the_plan(train):
    def plan():
        return Controller(0.1)

    first = plan()
    deadline = pace.Deadline(20, cooldown=0.5, clock=lambda: first.updates)
    # It stops when 1.5 steps and 1% of the time are left, at 18.3 s, and the line ends there.
    line = [0.1 * (18.3 - second) / 8.3 for second in range(11, 19)]
    assert train(first, [1.0] * 19, deadline=deadline) == [0.1] * 11 + line
    assert [event[:2] for event in first.events] == [(11, "deadline"), (19, "stop")]
    assert train(plan(), [1.0] * 19, epoch=2) == [0.1] * 19


@pytest.mark.parametrize("host", [hosts.in_tensorpack, hosts.in_tf1])
def test_an_adapter_that_cannot_roll_back_refuses_the_plan(host, tmp_path):
    with pytest.raises(ValueError, match="cannot run a plan with Rollback"):
        host("Controller(0.1, Rule(NonFinite(), Rollback()))", [math.nan], tmp_path)


@pytest.mark.filterwarnings("ignore:The saved plan differs")
@pytest.mark.parametrize("host", [hosts.in_torch, *hosts.TRAINERS[:2], hosts.in_tensorpack])
def test_a_resumed_run_follows_the_rate_that_its_program_now_gives(host, tmp_path, monkeypatch):
    host("lr * 0.9 ** step", FLAT, tmp_path)
    monkeypatch.setattr(hosts, "OWN_RATE", 0.05)
    rates, _ = host("lr * 0.9 ** step", FLAT, tmp_path, 2)
    assert rates == pytest.approx([0.05 * 0.9**step for step in range(8, 16)], abs=2e-7)
