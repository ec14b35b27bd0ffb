"""An optimizer and its scheduler may be loaded in any order, or the scheduler not at all."""

import copy
import math
import sys
import warnings

import pytest
import torch
from pytest import approx
from torch_support import sgd, through_disk, train, weight

import paceline as pace
from paceline.torch import Scheduler

PLAN = "cosine(lr, 0, total, warmup=100)"
SHARE_AT_900 = (1 + math.cos(math.pi * 8 / 9)) / 2


def adamw(rate=0.01):
    return torch.optim.AdamW([weight()], lr=rate)


def with_momentum(rate=0.01):
    return torch.optim.SGD([weight()], lr=rate, momentum=0.9)


def stateless(rate=0.01):
    return torch.optim.SGD([weight()], lr=rate)


def saved_at_900(optimizer):
    train(optimizer, scheduler := Scheduler(optimizer, PLAN, total=1000), [None] * 900)
    return through_disk(optimizer.state_dict()), scheduler.state_dict()


@pytest.fixture(scope="module", params=[adamw, with_momentum, stateless])
def saved(request):
    return request.param, *saved_at_900(request.param())


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_loaded_optimizer_without_its_schedulers_state_is_refused_before_an_update(
    saved, loads_first
):
    make, state, _ = saved
    optimizer = make()
    if loads_first:
        optimizer.load_state_dict(copy.deepcopy(state))
    scheduler = Scheduler(optimizer, PLAN, total=1000)
    if not loads_first:
        optimizer.load_state_dict(copy.deepcopy(state))
    count = "900" if make is adamw else "the number of updates done"
    if not (loads_first and make is stateless):  # Nothing in that one shows that it was loaded.
        with pytest.raises(ValueError, match=f"set scheduler.last_epoch to {count}"):
            train(optimizer, scheduler, [None])
        assert optimizer.param_groups[0]["params"][0].item() == 0
    scheduler.last_epoch = 900
    assert scheduler.get_last_lr() == approx([0.01 * SHARE_AT_900])
    train(optimizer, scheduler, [None])
    assert scheduler.last_epoch == 901


@pytest.mark.parametrize("make", [adamw, with_momentum])
def test_an_optimizer_that_was_trained_here_starts_a_new_plan(make):
    optimizer = make()
    for _ in range(5):
        optimizer.param_groups[0]["params"][0].grad = torch.ones(1).double()
        optimizer.step()
    scheduler = Scheduler(optimizer, PLAN, total=1000)
    train(optimizer, scheduler, [None])
    assert scheduler.get_last_lr() == approx([1e-4])


@pytest.mark.filterwarnings("ignore:The saved plan differs")
@pytest.mark.parametrize("rate", [0.01, 0.001, 0.05])
def test_lr_is_what_the_program_gave_though_the_optimizer_was_loaded_first(saved, rate):
    make, state, own = saved
    (optimizer := make(rate)).load_state_dict(copy.deepcopy(state))
    (scheduler := Scheduler(optimizer, PLAN, total=1000)).load_state_dict(own)
    assert scheduler.get_last_lr() == approx([rate * SHARE_AT_900])


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_a_group_with_a_rate_of_its_own_keeps_it_when_the_optimizers_changes():
    def make(rate):
        return torch.optim.AdamW([{"params": [weight()]}, {"params": [weight()], "lr": 1e-4}], rate)

    state, own = saved_at_900(make(0.01))
    (optimizer := make(0.002)).load_state_dict(state)
    (scheduler := Scheduler(optimizer, PLAN, total=1000)).load_state_dict(own)
    assert scheduler.get_last_lr() == approx([0.002 * SHARE_AT_900, 1e-4 * SHARE_AT_900])


def test_a_join_is_refused_where_the_load_has_lost_the_groups_own_rates():
    def make():
        return torch.optim.AdamW([{"params": [weight()], "lr": 0.02}])

    (optimizer := make()).load_state_dict(saved_at_900(make())[0])
    scheduler = Scheduler(optimizer, PLAN, total=1000)
    with pytest.raises(ValueError, match="Build the scheduler first"):
        scheduler.last_epoch = 900


def lines_run_by(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("extra_groups", [0, 1])
def test_a_load_is_linear_in_the_groups(extra_groups):
    def work(groups):
        rates = [0.1 + index / groups for index in range(groups + 1)]
        state = Scheduler(sgd(*rates[: groups + extra_groups]), "lr").state_dict()
        scheduler = Scheduler(sgd(*rates[:groups]), "lr")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return lines_run_by(lambda: scheduler.load_state_dict(state))

    assert work(400) < 4.1 * work(100)


@pytest.mark.parametrize("make", [adamw, stateless])
@pytest.mark.parametrize(("updates", "warnings_given"), [(5, 1), (1, 0)])
def test_a_step_once_an_epoch_under_a_rule_on_a_metric_points_to_observe(
    make, updates, warnings_given, recwarn
):
    optimizer = make()
    scheduler = Scheduler(optimizer, rules="Rule(Patience(3), Cut(0.5), metric='val_loss')")
    optimizer.param_groups[0]["params"][0].grad = torch.ones(1).double()
    for _ in range(9):
        for _ in range(updates):
            optimizer.step()
        scheduler.step(1.0)
    messages = [str(each.message) for each in recwarn]
    assert ["observe('val_loss'" in each for each in messages] == [True] * warnings_given


def test_a_change_by_hand_reaches_the_groups_at_once():
    scheduler = Scheduler(optimizer := sgd(0.1, 0.2), 0.2)
    scheduler.controller.pin(0.5)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.5]


def test_a_load_in_the_middle_of_a_run_undoes_what_was_applied_by_hand():
    scheduler = Scheduler(sgd(), 0.1)
    scheduler.step()
    saved = scheduler.state_dict()
    scheduler.controller.apply(pace.Anneal(5))
    scheduler.load_state_dict(saved)
    assert not scheduler.controller.annealing


def test_auto_that_counts_tokens_gets_its_short_period():
    from paceline.jax import Scheduler  # Its losses are always deferred.

    def period(tokens):
        scheduler = Scheduler("auto(total)", total=1000 * tokens)
        scheduler.step(1.0, by=tokens)
        return dict(scheduler.state_dict()["observed"])["period"]

    assert period(4096) == period(1) == 5


SERIOUS = (
    "Controller(cosine(lr, 0, total), Rule(Trend(501), Cut(0.5)), Rule(Divergence(), Rollback()))"
)


@pytest.mark.parametrize(("sync_every", "most"), [(1, 0), (32, 10)])
def test_python_runs_only_when_a_hook_is_due_under_any_plan(sync_every, most, tmp_path):
    optimizer = torch.optim.SGD([{"params": [weight()]}, {"params": [weight()]}], torch.tensor(0.1))
    scheduler = Scheduler(
        optimizer,
        SERIOUS,
        total=10**6,
        sync_every=sync_every,
        model=torch.nn.Module(),
        snapshots=pace.Snapshots(every=1000),
        deadline=pace.Deadline(10**6),
        control_file=tmp_path / "control.txt",
        schedules={1: "linear(lr, 0, total)"},
        extra={"momentum": "linear(0, 0.9, total)"},
    )
    losses = list(torch.linspace(9, 1, 330, requires_grad=True))
    for loss in losses[:10]:
        scheduler.step(loss)
    counts = [lines_run_by(lambda loss=loss: scheduler.step(loss)) for loss in losses[10:]]
    # On a slow machine, the control file and the deadline may be due by the clock.
    assert sum(count > 8 for count in counts) <= most + 3


def test_rules_alone_are_refused_where_they_would_silence_another_scheduler():
    scheduler = Scheduler(optimizer := sgd(), rules="Rule(NonFinite(), Stop())")
    torch.optim.lr_scheduler.StepLR(optimizer, 30)
    with pytest.raises(ValueError, match="Write that schedule as the plan"):
        train(optimizer, scheduler, [1.0])
