"""Rollbacks in torch. No update is dropped here, so that a NaN batch ruins the weights."""

import copy
import math

import lightning.pytorch as pl
import lightning_support
import pytest
import torch
import transformers_support
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch_support import bytes_in_snapshots

import paceline as pace
import paceline.lightning
import paceline.transformers
from paceline.torch import Scheduler

PLAN = "Controller(0.01, Rule(NonFinite(2), Rollback(0.5)))"
EVERY_FOUR = pace.Snapshots(every=4)
NO_DROPS = {"skip_non_finite": False}


class Job:
    def __init__(self, plan=PLAN, make=torch.optim.AdamW, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.optimizer = make(self.model.parameters())
        self.scheduler = Scheduler(self.optimizer, plan, model=self.model, **NO_DROPS, **options)
        self.update, self.states = self.optimizer.step, []

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])

    def train(self, steps, bad=()):
        for step in range(steps):
            self.states.append(self.state())
            loss = self.model(torch.randn(8, 3) + (math.nan if step in bad else 0)).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.update()
            self.scheduler.step(loss)
        return self

    def events(self):
        return [
            event[:2] for event in self.scheduler.controller.events if event.kind != "nonfinite"
        ]


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize(("sync_every", "found"), [(1, 11), (8, 24), (32, 64)])
def test_it_restores_everything_in_place_from_before_the_onset_however_late(sync_every, found):
    job = Job(sync_every=sync_every, snapshots=pace.Snapshots(30, every=4)).train(1)
    tensors = [*job.model.state_dict().values(), *job.optimizer.state[job.model[0].weight].values()]
    job.train(found - 1, bad=[8])
    assert job.events() == [(found, "rollback")]
    assert_same(job.state(), job.states[8])
    now = [*job.model.state_dict().values(), *job.optimizer.state[job.model[0].weight].values()]
    assert [each.data_ptr() for each in now] == [each.data_ptr() for each in tensors]
    # The losses that were on their way are NaN too, and must not fire it again.
    assert job.train(80).events() == [(found, "rollback")]
    assert job.scheduler.get_last_lr() == [0.005]


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad])
def test_back_at_the_start_the_optimizer_is_as_new(make):
    job, fresh = Job(make=make).train(5, bad=[3]), Job(0.005, make=make)
    for each in job, fresh:
        torch.manual_seed(1)
        each.train(3)
    assert_same([*job.model.parameters()], [*fresh.model.parameters()])


def test_a_compiled_step_goes_on_without_compiling_again():
    job = Job(
        make=lambda weights: torch.optim.Adam(weights, torch.tensor(0.1)), snapshots=EVERY_FOUR
    )
    counter = CompileCounterWithBackend("aot_eager")
    job.update = torch.compile(job.optimizer.step, backend=counter)
    compiled = job.train(3) and counter.frame_count
    assert job.train(12, bad=[6]).events() == [(11, "rollback")]
    assert counter.frame_count == compiled
    assert job.model[0].weight.isfinite().all()


def test_a_clean_run_is_not_changed_by_a_bit_and_no_rule_means_no_snapshot():
    guarded, plain = Job(snapshots=EVERY_FOUR).train(40), Job(0.01).train(40)
    assert_same(guarded.state(), plain.state())
    assert plain.scheduler._session._guard._state is None


def test_the_first_snapshot_is_of_the_resumed_weights_even_if_they_load_last():
    first, second = Job().train(7), Job()
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.model.load_state_dict(first.model.state_dict())
    assert second.train(4, bad=[2]).events() == [(11, "rollback")]
    assert_same([*second.model.parameters()], [*first.model.parameters()])


def test_trouble_that_is_dated_before_the_resume_goes_back_to_the_resumed_weights():
    first, second = Job().train(7, bad=[6]), Job()
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    assert second.train(1, bad=[0]).events() == [(8, "rollback")]
    assert_same([*second.model.parameters()], [*Job().model.parameters()])


@pytest.mark.parametrize(
    ("rules", "restoring"),
    [
        ("Rule(NonFinite(), Stop()), Rule(NonFinite(), Rollback())", ["rollback"]),
        ("Rule(NonFinite(), Rollback())", ["rollback"]),
        ("Rule(NonFinite(), Rollback(limit=1))", ["rollback", "stop"]),
    ],
    ids=["a rule's stop comes first", "the program's stop comes after", "the limit is used up"],
)
def test_only_the_event_that_restored_the_weights_says_so(rules, restoring, caplog):
    caplog.set_level("INFO", logger="paceline")
    job = Job(f"Controller(0.01, {rules})")
    for _ in restoring:
        job.train(4, bad=[3])
    job.scheduler.controller.apply(pace.Stop())
    job.scheduler.flush()
    assert "stop" in [kind for _, kind in job.events()]
    said = [record for record in caplog.records if "back to the weights" in record.message]
    assert [record.paceline_event.kind for record in said] == restoring


def snapshots_of(job):
    return job.scheduler._session._guard._store.kept


def test_snapshots_are_few_ever_wider_apart_and_reach_back_half_the_run():
    job = Job()
    for step in range(1, 40_000):
        job.scheduler.step(1.0)
        kept = [each.updates for each in snapshots_of(job)]
        assert len(kept) <= 5
        assert kept[0] <= max(min(step / 2, step - 256), 0) + 1
        assert step - kept[-1] <= max(64, min(step / 16, 1000))
    assert kept[0] > 5000


def test_their_memory_is_bounded():
    # 29 weights with two moments each, 6 counts of steps, 8 running statistics and an int64.
    size = 4 * (3 * 29 + 6 + 8) + 8
    with pytest.warns(UserWarning, match="only 3 of 5 are kept"):
        job = Job(snapshots=pace.Snapshots(every=4, max_bytes=4 * size - 1)).train(40)
    assert 2 * size < bytes_in_snapshots(job.scheduler) <= 3 * size


def test_under_a_scaler_the_scale_comes_back_too():
    scaler, job = torch.amp.GradScaler("cpu"), Job(0.1)
    plan = "Controller(0.01, Rule(NonFinite(40), Rollback()))"
    scheduler = Scheduler(job.optimizer, plan, model=job.model, scaler=scaler)
    for step in range(50):
        if step == 5:
            job.model[0].weight.data.fill_(math.nan)
        job.optimizer.zero_grad()
        scaler.scale(loss := job.model(torch.randn(8, 3)).square().mean()).backward()
        scaler.step(job.optimizer)
        scaler.update()
        scheduler.step(loss)
    assert (scheduler.controller.step, scaler.get_scale(), loss.isfinite()) == (10, 65536, True)


def test_lightning_rolls_back(tmp_path):
    class Model(lightning_support.Probe):
        on_train_batch_end = pl.LightningModule.on_train_batch_end

        def training_step(self, batch, index):
            return (self.weight * batch).sum()

    callback = paceline.lightning.Scheduler(PLAN, snapshots=EVERY_FOUR, **NO_DROPS)
    lightning_support.fit(
        callback, [1] * 5 + [math.nan] + [1] * 4, tmp_path, model=(model := Model())
    )
    assert model.weight.item() == pytest.approx(-4 * 0.01 - 3 * 0.005)


def test_transformers_rolls_back(tmp_path):
    class Model(transformers_support.Probe):
        def forward(self, labels):
            return {"loss": (self.weight * labels).sum()}

    callback, model = (
        paceline.transformers.Scheduler(PLAN, snapshots=EVERY_FOUR, **NO_DROPS),
        Model(),
    )
    _, trainer = transformers_support.build(
        callback, [1] * 5 + [math.nan] + [1] * 4, tmp_path, model=model
    )
    trainer.remove_callback(transformers_support.Moves)
    trainer.train()
    assert model.weight.item() == pytest.approx(-4 * 0.01 - 3 * 0.005)


@pytest.mark.parametrize(
    ("total", "bad", "found"), [(200, 165, 185), (200, 197, 200), (None, 165, 200)]
)
def test_a_blow_up_in_the_last_two_periods_is_seen_and_undone(total, bad, found):
    """With a known end, the guard's last looks find it while there is still time to train."""
    job = Job(sync_every=32, total=total, snapshots=pace.Snapshots(every=128))
    job.train(found, bad=[bad])
    if total is None:
        assert job.events() == []
        job.scheduler.flush()
    assert job.events() == [(found, "rollback")]
    assert_same(job.state(), job.states[128])
