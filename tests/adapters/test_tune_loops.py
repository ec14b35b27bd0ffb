"""One `train` with a torch Scheduler, for the trials and for the whole run."""

import io
import math
import pickle

import jax.numpy as jnp
import pytest
import torch

import paceline as pace
import paceline.jax
from paceline.torch import Scheduler

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:tune. the (l|b)"),
]

GUARD = "Rule(Divergence(), Rollback())"
OWN_SCHEDULE = {0: "linear(lr, 0, total, warmup=2)"}
TOTAL = 300
USUAL = {"fast": 0.02, "slow": 3e-4}


class Loop:
    """Least squares, with one optimizer for each of two layers. It keeps what its last run did."""

    def __init__(self, nan_at=None, **options):
        self.rates = []  # Each update's, for both optimizers.
        self.scheduler = None
        self._nan_at = nan_at
        self._most_updates = options.get("total") or 2 * TOTAL
        self._options = options

    def __call__(self, plan, fast=USUAL["fast"], slow=USUAL["slow"]):
        torch.manual_seed(0)
        model = torch.nn.ModuleList([torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)])
        optimizers = [
            torch.optim.SGD(layer.parameters(), lr=rate)
            for layer, rate in zip(model, [fast, slow], strict=True)
        ]
        self.scheduler = Scheduler(optimizers, plan, model=model, **self._options)
        self.rates = []
        losses = []
        while not self.scheduler.stopped and len(self.rates) < self._most_updates:
            x = torch.randn(8, 8)
            noise = math.nan if len(self.rates) == self._nan_at else torch.randn(8)
            outputs = model[0](x[:, :4]) + model[1](2 * x[:, 4:])
            loss = (outputs[:, 0] - x.sum(1) - noise).square().mean()
            model.zero_grad()
            loss.backward()
            self.rates.append([optimizer.param_groups[0]["lr"] for optimizer in optimizers])
            for optimizer in optimizers:
                optimizer.step()
            self.scheduler.step(loss)
            losses.append(loss.item())
        return sum(losses[-5:]) / 5

    def peaks(self):
        return [max(column) for column in zip(*self.rates, strict=True)]


def tune(train, **options):
    return pace.tune(train, TOTAL, progress=False, **options)


@pytest.fixture(scope="module")
def named():
    with pytest.warns(UserWarning, match="the longest trials|at the edge"):
        return tune(Loop(), start=USUAL)


@pytest.fixture(scope="module")
def unnamed():
    with pytest.warns(UserWarning) as caught:
        tuning = tune(Loop(), start=0.02)
    assert any(
        "the ratio between those was not tuned" in str(warning.message) for warning in caught
    )
    return tuning


def test_one_rate_for_groups_that_differ_says_what_each_will_get(unnamed):
    assert f"will peak at {unnamed.rate:g}, {unnamed.rate * 0.015:.3g}." in unnamed.doubts[-1]


@pytest.mark.parametrize("slow", [0.02, 0])
def test_groups_that_are_alike_or_frozen_get_no_doubt_about_their_ratio(slow):
    tuning = tune(lambda plan: Loop()(plan, slow=slow))
    assert not any("ratio" in doubt for doubt in tuning.doubts)


def test_a_guard_rescues_no_trial_and_then_guards_the_whole_run():
    start = {"fast": 8, "slow": 8}
    tuning = tune(Loop(rules=GUARD), start=start)
    assert tuning.trials == tune(Loop(), start=start).trials
    assert tuning.trials[0].score == math.inf

    loop = Loop(nan_at=100, rules=GUARD)
    assert loop(tuning.plan, **tuning.rates) < 2
    assert len(loop.rates) == TOTAL
    assert "nonfinite" in [event.kind for event in loop.scheduler.controller.events]


def test_a_bad_batch_ruins_a_trial_only_if_it_would_ruin_the_whole_run():
    assert tune(Loop(nan_at=3, rules=GUARD), start=USUAL).trials[0].score < math.inf
    with pytest.raises(ValueError, match="turned NaN"):
        tune(Loop(nan_at=3), start=USUAL)


def test_a_deadline_a_control_file_and_other_rules_leave_the_trials_alone(named, tmp_path):
    (tmp_path / "orders").write_text("scale: 0.01\n")
    rules = "Rule(Patience(1), Stop())"
    loop = Loop(rules=rules, control_file=tmp_path / "orders", deadline=pace.Deadline(1e-3))
    assert tune(loop, start=USUAL).trials == named.trials


@pytest.mark.parametrize("total", [None, TOTAL])
def test_total_is_a_trials_length_in_every_schedule(total):
    extra = {"momentum": "linear(0.5, 0, total)"}
    loop = Loop(schedules=OWN_SCHEDULE, extra=extra, total=total)

    def train(plan, **rates):
        score = loop(plan, **rates)
        if len(loop.rates) == plan.total:
            groups = [optimizer.param_groups[0] for optimizer in loop.scheduler._groups.optimizers]
            assert [(group["lr"], group["momentum"]) for group in groups] == [(0, 0), (0, 0)]
            assert loop.peaks() == pytest.approx(list(rates.values()))
            checked.append(plan.total)
        return score

    checked = []
    tuning = tune(train, start=USUAL)
    train(tuning.plan, **tuning.rates)
    assert checked[0] == 15 and checked[-1] == TOTAL


@pytest.mark.parametrize("schedules", [None, OWN_SCHEDULE, {1: OWN_SCHEDULE[0]}])
def test_each_group_gets_its_tuned_rate_whichever_has_a_schedule(schedules, named, unnamed):
    loop = Loop(schedules=schedules)
    loop(named.plan, **named.rates)
    assert loop.peaks() == pytest.approx(list(named.rates.values()))
    loop(unnamed.plan)
    assert loop.peaks() == pytest.approx([unnamed.rate, unnamed.rate * 0.015])


def test_one_named_rate_goes_to_the_group_that_is_built_with_it():
    loop = Loop()
    tuning = tune(loop, start={"slow": 3e-4})
    loop(tuning.plan, **tuning.rates)
    assert loop.peaks() == pytest.approx([0.02, tuning.rate])


def test_a_run_that_forgets_the_tuned_rates_is_refused(named):
    with pytest.raises(ValueError, match=r"tuned with fast=.* train\(tuning.plan, \*\*tuning"):
        Loop()(named.plan)


def test_a_run_that_swaps_the_tuned_rates_is_refused(named):
    with pytest.raises(ValueError, match=r"tuned with fast=.* in group 0"):
        Loop()(named.plan, fast=named.rates["slow"], slow=named.rates["fast"])


def test_a_checkpoint_that_brings_another_ratio_is_refused_but_a_longer_run_is_not(named):
    def optimizer_at(rates):
        weights = [torch.zeros(1, requires_grad=True) for _ in rates]
        for weight in weights:
            weight.grad = torch.ones(1)
        pairs = zip(weights, rates.values(), strict=True)
        return torch.optim.AdamW([{"params": [weight], "lr": rate} for weight, rate in pairs])

    def checkpoint(plan, rates):
        scheduler = Scheduler(optimizer_at(rates), plan)
        for _ in range(20):
            scheduler.optimizer.step()
            scheduler.step()
        return scheduler.optimizer.state_dict(), scheduler.state_dict()

    def resume(tuning, optimizer_state, state):
        optimizer = optimizer_at(tuning.rates)
        optimizer.load_state_dict(optimizer_state)
        scheduler = Scheduler(optimizer, tuning.plan)
        scheduler.load_state_dict(state)
        return scheduler

    with pytest.raises(ValueError, match="A checkpoint brings its own rates"):
        resume(named, *checkpoint(pace.Tuning(0.02, [], 1, total=TOTAL).plan, USUAL))
    longer = named.scaled(4 * TOTAL)
    with pytest.warns(UserWarning, match="saved plan"):
        scheduler = resume(longer, *checkpoint(named.plan, named.rates))
    scheduler.last_epoch = 60  # The end of the warm-up.
    assert scheduler.get_last_lr() == pytest.approx(list(longer.rates.values()), rel=0.02)


def test_the_whole_run_refuses_a_trials_checkpoint(named):
    loop = Loop()
    tune(loop, start=USUAL)
    state = loop.scheduler.state_dict()
    loop(named.plan, **named.rates)
    with pytest.raises(ValueError, match="one of tune's trials"):
        loop.scheduler.load_state_dict(state)


def test_a_trial_whose_scheduler_makes_no_update_is_an_error():
    def train(plan):
        Scheduler(torch.optim.SGD([torch.zeros(1)]), plan)
        return 1.0

    with pytest.raises(ValueError, match="returned after 0 steps"):
        tune(train)


def test_a_pasted_plan_gives_the_tuned_rates_or_is_refused(named, unnamed):
    for schedules in None, OWN_SCHEDULE, {1: OWN_SCHEDULE[0]}:
        loop = Loop(schedules=schedules, total=TOTAL)
        loop(str(named.plan), **named.rates)
        assert loop.peaks() == pytest.approx(list(named.rates.values()))
    with pytest.raises(ValueError, match="not clear which group"):
        Loop(schedules=OWN_SCHEDULE, total=TOTAL)(str(unnamed.plan))


def test_a_trial_is_never_safe_to_save_and_refuses_a_checkpoint():
    def scheduler_for(plan):
        return Scheduler(torch.optim.SGD([torch.zeros(1)]), plan)

    earlier = scheduler_for(0.1)
    earlier.step()

    def train(plan):
        scheduler = scheduler_for(plan)
        assert not scheduler.safe_to_save()
        scheduler.load_state_dict(earlier.state_dict())

    with pytest.raises(ValueError, match="a trial starts at step 0"):
        tune(train)


def test_the_whole_run_keeps_its_rates_and_its_end_through_a_resume_and_a_pickle(named):
    def build():
        weights = [torch.zeros(1, requires_grad=True) for _ in named.rates]
        pairs = zip(weights, named.rates.values(), strict=True)
        optimizer = torch.optim.AdamW([{"params": [weight], "lr": rate} for weight, rate in pairs])
        return optimizer, Scheduler(optimizer, named.plan, schedules=OWN_SCHEDULE)

    def rates_until(step, scheduler):
        rates = []
        while not scheduler.stopped and scheduler.last_epoch != step:
            scheduler.optimizer.step()
            scheduler.step()
            rates.append(scheduler.get_last_lr())
        return rates

    optimizer, scheduler = build()
    rates_until(100, scheduler)
    file = io.BytesIO()
    torch.save([optimizer.state_dict(), scheduler.state_dict(), named.plan], file)
    unpickled = pickle.loads(pickle.dumps(scheduler))
    expected = rates_until(None, scheduler)

    optimizer_state, state, plan = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    optimizer, resumed = build()
    optimizer.load_state_dict(optimizer_state)
    resumed.load_state_dict(state)
    assert (len(expected), plan.total) == (TOTAL - 100, TOTAL)
    assert rates_until(None, resumed) == rates_until(None, unpickled) == expected


def test_a_branch_inside_a_trial_leaves_its_score_as_it_was():
    def train(plan, branches):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = Scheduler(optimizer, plan, rules=GUARD, model=model)

        def update():
            loss = (model.weight - (-1) ** scheduler.last_epoch).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step(loss)

        while not scheduler.stopped:
            update()
            if branches and scheduler.last_epoch == 10:
                with scheduler.branch(pace.Anneal(20)):
                    while not scheduler.stopped:
                        update()

    assert (
        tune(lambda plan: train(plan, True)).trials == tune(lambda plan: train(plan, False)).trials
    )


def test_a_guarded_jax_loop_serves_both_too():
    def train(plan):
        scheduler = paceline.jax.Scheduler(plan, rules=GUARD)
        weight = scheduler.guard(jnp.ones(()))
        while not scheduler.stopped:
            error = weight - (-1) ** scheduler.controller.step
            scheduler.step(error**2)
            weight = scheduler.guard(weight - scheduler.rate * error)
        steps.append(scheduler.controller.step)
        return weight**2

    steps = []
    tuning = tune(train, start=0.1)
    assert train(tuning.plan) < 0.01
    assert (steps[0], steps[-1]) == (15, TOTAL)


def rates_of_trials_under_fp16(*, fused, counts_its_batches=False):
    """Of each trial's updates that were made. The scaler skips the second and third batch."""
    all_rates = []

    def train(plan):
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        scheduler = Scheduler(optimizer, plan, scaler=scaler, sync_every=32)
        all_rates.append([])
        for batch in range(plan.total if counts_its_batches else 2 * plan.total):
            optimizer.zero_grad()
            loss = weight.square().sum()
            scaler.scale(loss).backward()
            if batch in (1, 2):
                weight.grad.fill_(math.inf)
            else:
                all_rates[-1].append(optimizer.param_groups[0]["lr"])
            scaler.step(optimizer)
            scaler.update()
            scheduler.step(loss)
            if scheduler.stopped:
                break
        return weight.square().item()

    tuning = tune(train, start=0.1)
    return tuning, all_rates


def test_updates_that_a_fused_optimizer_skips_leave_a_trial_its_whole_schedule():
    fused, fused_rates = rates_of_trials_under_fp16(fused=True)
    _, plain_rates = rates_of_trials_under_fp16(fused=False)
    assert [len(rates) for rates in fused_rates] == [trial.steps for trial in fused.trials]
    assert fused_rates[0] == plain_rates[0]


def test_a_loop_that_counts_its_batches_may_end_a_trial_short_by_the_skipped_updates():
    tuning, all_rates = rates_of_trials_under_fp16(fused=False, counts_its_batches=True)
    assert [len(rates) + 2 for rates in all_rates] == [trial.steps for trial in tuning.trials]
    assert tuning.trials[0].score < 1
