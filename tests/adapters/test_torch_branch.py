"""`Scheduler.branch`. The peer of each run with a branch is the same run without one."""

import contextlib
import functools
import logging
import math
import time

import pytest
import torch
from accelerate import Accelerator
from branch_support import Run
from pytest import approx
from ranks import agreed_by
from schedulefree import AdamWScheduleFree
from torch_support import sgd

import paceline as pace
from paceline.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error")


def kinds(run):
    return [event.kind for event in run.scheduler.controller.events]


@pytest.mark.parametrize("at", [0, 3, 37])
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"sync_every": 8},
        lambda: {"scaler": torch.amp.GradScaler("cpu", growth_interval=7)},
        lambda: {"optimizer": functools.partial(torch.optim.SGD, momentum=0.5)},
        lambda: {"extra": {"weight_decay": "linear(0.1, 0, 90)"}, "schedules": {0: "lr / 2"}},
    ],
    ids=["plain", "late losses", "scaler", "momentum", "other schedules"],
)
def test_the_run_goes_on_bit_for_bit(options, at):
    unbroken = Run(**options()).train(90)
    expected = unbroken.state()
    run = Run(**options()).train(at)
    with run.scheduler.branch(pace.Anneal(20)) as plan:
        run.train()
        run.model.eval()
    assert plan.stopped and plan.step >= at + 20 and not run.scheduler.stopped
    del run.rates[at:]
    assert run.train(90 - at).state() == expected
    assert run.rates == unbroken.rates and "cut" in kinds(run)


def test_the_branch_is_what_the_run_would_be_with_the_action_applied():
    peer = Run("warmup(lr, 5)").train(30)
    peer.scheduler.controller.apply(pace.Cut(0.5))
    peer.scheduler.controller.apply(pace.Anneal(10))
    expected = peer.train().state()[0]
    run = Run("warmup(lr, 5)").train(30)
    run.scheduler.controller.apply(pace.Cut(0.5))
    with run.scheduler.branch(pace.Anneal(10)):
        assert run.train().state()[0] == expected
    assert [rate for _, rate in run.rates[30:]] == approx([0.005 * n for n in range(10, 0, -1)])


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_amid_an_update_with_ruined_weights_leaves_nothing(error):
    expected = Run(sync_every=8).train(60).state()
    run = Run(sync_every=8).train(21)
    with pytest.raises(error), run.scheduler.branch(pace.Anneal(50)):
        run.train(20, factor=math.nan).loss().backward()
        raise error
    assert run.train(39).state() == expected


def test_gradients_that_were_accumulated_before_it_are_kept():
    def final(branches):
        run = Run().train(10)
        run.loss().backward()
        if branches:
            with run.scheduler.branch(pace.Cut(0.5), pace.Stop(after=4)):
                run.train()
        return run.train(5).state()

    assert final(True) == final(False)


def test_a_later_rollback_goes_back_to_the_runs_own_snapshot():
    def final(branches):
        run = Run(snapshots=pace.Snapshots(every=10), skip_non_finite=False).train(45)
        if branches:
            with run.scheduler.branch(pace.Anneal(40)):
                run.train()
        run.train(1, factor=math.nan).train(20)
        assert "rollback" in kinds(run)
        return run.state()

    assert final(True) == final(False)


def test_an_average_among_the_snapshots_and_schedule_frees_mode_are_put_back():
    def final(branches):
        average = torch.zeros(1)
        run = Run(0.1, optimizer=AdamWScheduleFree, snapshots=pace.Snapshots(also=[average]))
        run.optimizer.train()
        run.train(10)
        if branches:
            with run.scheduler.branch(pace.Anneal(5)):
                run.train().optimizer.eval()
                average += 1
        return run.train(5).state(), average.item()

    assert final(True) == final(False)


def test_no_rule_no_listener_and_no_log_hears_of_it(caplog):
    caplog.set_level(logging.INFO, "paceline")
    events, rule = [], "Rule(Patience(1), Cut(0.5), metric='val_loss')"
    run = Run(0.1, rules=[rule, "Rule(NonFinite(), Stop())"], on_event=events.append).train(3)
    run.scheduler.observe("val_loss", 1.0)
    with run.scheduler.branch(pace.Anneal(30)) as plan:
        for _ in range(3):
            run.train(10, factor=math.nan).scheduler.observe("val_loss", 2.0)
    assert (plan.step, plan.scale, events, caplog.messages) == (33, 1, [], [])
    run.train(1).scheduler.observe("val_loss", 2.0)
    assert [event.kind for event in events] == ["cut"] and len(caplog.messages) == 1


def test_a_control_files_stop_ends_both_and_its_new_orders_wait_for_the_run(tmp_path):
    (file := tmp_path / "orders").write_text("scale: 0.5\n")
    run = Run(0.1, control_file=file).train(2)
    with run.scheduler.branch(pace.Anneal(10**9)):
        file.write_text("learning_rate: 0.3\n")
        time.sleep(1.1)
        assert run.train(3).rates[-1][1] == approx(0.05)
    assert run.train(2).rates[-1][1] == 0.3
    with run.scheduler.branch(pace.Anneal(10**9)):
        file.write_text("stop: 1\n")
        time.sleep(1.1)
        assert run.train(3).scheduler.stopped
    assert run.train(3).scheduler.stopped and run.scheduler.last_epoch == 5


def timed(seconds):
    """Each update takes one second."""
    rates = []
    run = Run(0.1, deadline=pace.Deadline(seconds, clock=lambda: float(len(rates))))
    run.rates = rates
    return run


def test_a_deadline_counts_a_branchs_time_but_takes_it_for_no_pause():
    run = timed(300).train(10)
    for _ in range(2):
        with run.scheduler.branch(pace.Anneal(80)):
            run.train()
        run.train(10)
    assert 290 < len(run.train().rates) <= 300


def test_a_deadline_ends_a_branch_and_its_cooldown_holds_there():
    run = timed(200).train(180)
    with run.scheduler.branch(pace.Stop(after=1000)):
        run.train()
    rates = [rate for _, rate in run.rates]
    assert rates == sorted(rates, reverse=True) and rates[179] < 0.06
    assert 190 < len(run.train().rates) <= 200


def test_a_branch_of_auto_goes_on_from_the_peak_that_it_found():
    run = Run("auto(400)")
    with pytest.raises(ValueError, match="still searching"), run.scheduler.branch(pace.Anneal(5)):
        pass
    while "peak" not in kinds(run):
        assert not run.train(1).scheduler.stopped
    rate = run.scheduler.controller.rate
    with run.scheduler.branch(pace.Anneal(4)):
        assert [each for _, each in run.train().rates[-4:]] == approx(
            [rate * n / 4 for n in (4, 3, 2, 1)]
        )
    assert run.train(400 - run.scheduler.last_epoch).state() == Run("auto(400)").train(400).state()


def test_it_works_behind_accelerates_wrappers():
    def final(branches):
        run = Run()
        scheduler = run.scheduler
        run.optimizer, wrapper = Accelerator(cpu=True).prepare(run.optimizer, scheduler)
        for updates in 10, 30, 10:
            in_branch = branches and updates == 30
            if updates == 30 and not branches:
                continue
            with scheduler.branch(pace.Anneal(30)) if in_branch else contextlib.nullcontext():
                for _ in range(updates):
                    run.optimizer.zero_grad()
                    (loss := run.loss()).backward()
                    run.optimizer.step()
                    wrapper.step(loss)
                assert scheduler.stopped == in_branch
        return run.state()

    assert final(True) == final(False)


@pytest.mark.parametrize(
    ("before", "actions", "error", "message"),
    [
        ([], [], ValueError, "nothing would end it"),
        ([], [pace.Cut(0.5)], ValueError, "nothing would end it"),
        ([], [pace.Rollback(), pace.Stop()], TypeError, "got Rollback"),
        ([], [200], TypeError, "got int"),
        ([pace.Stop()], [pace.Anneal(5)], ValueError, "has stopped"),
        ([pace.Anneal(50)], [pace.Anneal(5)], ValueError, "already in an Anneal"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(before, actions, error, message):
    run = Run().train(8)
    for action in before:
        run.scheduler.controller.apply(action)
    state = run.state()
    with pytest.raises(error, match=message), run.scheduler.branch(*actions):
        pass
    assert run.state() == state


def test_it_needs_the_model_and_allows_nothing_that_it_cannot_undo():
    with pytest.raises(ValueError, match="needs model="), Scheduler(sgd()).branch(pace.Anneal(5)):
        pass
    scheduler = Run().train(8).scheduler
    with scheduler.branch(pace.Anneal(5)):
        with pytest.raises(RuntimeError, match="attach cannot be undone"):
            scheduler.attach(sgd())
        with pytest.raises(RuntimeError, match="load_state_dict cannot be undone"):
            scheduler.load_state_dict(scheduler.state_dict())


def test_two_ranks_go_on_bit_for_bit_under_ddp_and_fsdp2_and_stop_together(tmp_path):
    ddp, fsdp, (branch_end, run_end) = agreed_by("branch_ranks.py", tmp_path)
    assert ddp == fsdp == [True, 33, True]
    assert branch_end < 10_000 and run_end <= 3 + 64
