"""Updates whose gradients are not finite, in a torch loop and under its trainers."""

import copy
import math
import pickle

import lightning.pytorch as pl
import lightning_support
import pytest
import torch
import transformers_support
from accelerate import Accelerator
from accelerate.state import GradientState
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import paceline as pace
import paceline.lightning
import paceline.logs
import paceline.transformers
from paceline.torch import Scheduler

GUARD = "Rule(Divergence(), Rollback())"
NAN = math.nan

FUSED = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1, fused=True),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, 0.01, fused=True),
}
UNFUSED = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01, 0.9, foreach=True),
    "RMSprop": torch.optim.RMSprop,
    "Adafactor": lambda *args, **options: torch.optim.Adafactor(*args, **options),
}
EVERY_KIND = [
    *(pytest.param(make, id=f"fused {name}") for name, make in FUSED.items()),
    *(pytest.param(make, id=name) for name, make in UNFUSED.items()),
]


class Job:
    def __init__(self, make=FUSED["AdamW"], *, rules=GUARD, clips=False, scaler=None, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.optimizer = make(self.model.parameters())
        self.scheduler = Scheduler(
            self.optimizer, rules=rules, model=self.model, scaler=scaler, **options
        )
        self.update = self.optimizer.step
        self._clips = clips
        self._scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self._has_scaler = scaler is not None

    def train(self, batches, *, shift=0.0, slope=1.0):
        """Each batch is a seed. `shift` is added to the inputs, and `slope` scales the gradient."""
        for seed in batches:
            x = torch.randn(8, 3, generator=torch.Generator().manual_seed(seed))
            loss = (self.model(x + shift) - x[:, :1]).square().mean()
            self.optimizer.zero_grad()
            self._scaler.scale(loss * slope).backward()
            if self._clips:
                self._scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            if self._has_scaler:
                self._scaler.step(self.optimizer)
                self._scaler.update()
            else:
                self.update()
            self.scheduler.step(loss)
        return self

    def state(self):
        """Without the count of batches, which batch normalisation keeps and does not use."""
        model = {name: t for name, t in self.model.state_dict().items() if "tracked" not in name}
        return copy.deepcopy([model, self.optimizer.state_dict()["state"]])

    def kinds(self):
        return [event.kind for event in self.scheduler.controller.events]


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("make", EVERY_KIND)
def test_a_healthy_run_keeps_its_bits(make):
    assert_same(Job(make).train(range(30)).state(), Job(make, rules=None).train(range(30)).state())


@pytest.mark.parametrize("sync_every", [1, 4])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_with_a_fused_optimizer_it_is_as_if_the_batch_had_not_come(name, clips, sync_every):
    job = Job(FUSED[name], clips=clips, sync_every=sync_every)
    job.train(range(5)).train([0], shift=NAN).train(range(5, 20))
    assert_same(job.state(), Job(FUSED[name], clips=clips, rules=None).train(range(20)).state())
    assert (job.scheduler.skipped, job.scheduler.last_epoch, job.kinds()) == (1, 21, ["nonfinite"])
    assert not hasattr(job.optimizer, "found_inf")


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("name", UNFUSED)
def test_with_any_other_it_is_as_if_the_gradient_had_been_0(name, at):
    job = Job(UNFUSED[name]).train(range(at)).train([9], slope=NAN).train(range(9))
    twin = Job(UNFUSED[name], rules=None).train(range(at)).train([9], slope=0).train(range(9))
    assert_same(job.state(), twin.state())
    assert job.scheduler.skipped == 1


def test_fused_sgd_has_a_sound_momentum_if_its_first_update_is_dropped():
    job = Job(FUSED["SGD"]).train([0], slope=NAN).train(range(9))
    assert_same(
        job.state(), Job(FUSED["SGD"], rules=None).train([0], slope=0).train(range(9)).state()
    )


@pytest.mark.parametrize("make", [FUSED["AdamW"], UNFUSED["AdamW"]])
@pytest.mark.parametrize("uses_scaler", [False, True])
def test_a_gradient_that_would_overflow_adams_moment_is_dropped(make, uses_scaler):
    scaler = torch.amp.GradScaler("cpu", init_scale=4) if uses_scaler else None
    job = Job(make, scaler=scaler).train(range(5)).train([0], slope=1e25).train(range(5))
    moments = [state["exp_avg_sq"] for state in job.optimizer.state.values()]
    assert all(moment.isfinite().all() for moment in moments)
    assert (job.scheduler.skipped, job.scheduler.last_epoch, job.kinds()) == (1, 11, [])


def test_a_large_gradient_is_not():
    assert Job().train(range(5)).train([0], slope=1e12).scheduler.skipped == 0


@pytest.mark.parametrize("make", [FUSED["AdamW"], UNFUSED["AdamW"]])
@pytest.mark.parametrize("sync_every", [1, 4])
def test_what_a_scaler_skips_stays_its_own_and_the_statistics_stay_finite(make, sync_every):
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    job = Job(make, scaler=scaler, sync_every=sync_every).train(range(5)).train([0], shift=NAN)
    assert job.model[1].running_var.isfinite().all()
    job.train(range(10))
    assert (job.scheduler.skipped, job.scheduler.last_epoch, scaler.get_scale()) == (0, 15, 32)


@pytest.mark.parametrize("make", [FUSED["AdamW"], UNFUSED["AdamW"]])
def test_under_a_scaler_nan_gradients_for_good_bring_rollbacks_and_then_a_stop(make):
    job = Job(make, scaler=torch.amp.GradScaler("cpu"))
    with pytest.warns(UserWarning, match="could make no update either"):
        job.train(range(6 * 32), slope=NAN)
    assert job.kinds() == ["rollback"] * 5 + ["stop"]


def test_an_input_that_makes_only_the_variance_infinite_leaves_the_statistics_as_they_were():
    job = Job().train(range(5))
    before = job.state()[0]
    after = job.train([0], shift=torch.arange(8.0)[:, None] * 1e25).state()[0]
    for name in "1.running_mean", "1.running_var":
        assert_same(after[name], before[name])


def test_the_statistics_that_are_put_back_follow_a_cast_and_a_branch():
    job = Job().train(range(5))
    job.model[1].double().float()
    before = job.train(range(2)).state()[0]
    with job.scheduler.branch(pace.Anneal(5)):
        job.train([0], shift=NAN).train(range(4), shift=3)
        assert job.model[0].weight.isfinite().all()
    assert_same(job.train([0], shift=NAN).state()[0], before)
    assert job.scheduler.skipped == 1


def test_a_compiled_step_drops_updates_and_is_not_compiled_again():
    job = Job(lambda weights: torch.optim.Adam(weights, torch.tensor(0.1)))
    counter = CompileCounterWithBackend("aot_eager")
    job.update = torch.compile(job.optimizer.step, backend=counter)
    job.train(range(3))
    frames = counter.frame_count
    job.train([0], shift=NAN).train(range(5))
    assert (counter.frame_count, job.scheduler.skipped) == (frames, 1)
    assert job.model[0].weight.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_every_dtype_is_checked_and_half_precisions_norm_does_not_overflow(dtype):
    weights = [nn.Parameter(torch.zeros(100, dtype=dtype)), nn.Parameter(torch.zeros(()))]
    optimizer = torch.optim.SGD(weights, lr=2**-14)
    scheduler = Scheduler(optimizer, skip_non_finite=True)
    for gradient in 2**14, math.inf:
        weights[0].grad = torch.full_like(weights[0], gradient)
        weights[1].grad = torch.tensor(2.0**14)
        optimizer.step()
        scheduler.step()
    assert weights[0][0].item() == -1
    assert (weights[1].item(), scheduler.skipped) == (-1, 1)


def test_a_sparse_gradient_is_dropped():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    scheduler = Scheduler(optimizer, skip_non_finite=True)
    before = table.weight.detach().clone()
    (table(torch.tensor([1, 1, 3])).sum() * NAN).backward()
    optimizer.step()
    scheduler.step()
    assert (torch.equal(table.weight, before), scheduler.skipped) == (True, 1)


@pytest.mark.parametrize("steps_between", [1, 3])
def test_muon_and_adamw_drop_one_update_and_each_of_several_steps_is_counted(steps_between):
    model = nn.Linear(2, 2)
    optimizers = [torch.optim.Muon([model.weight]), torch.optim.AdamW([model.bias])]
    scheduler = Scheduler(optimizers, rules="Rule(NonFinite(), Rollback())", model=model)
    for update in range(40 * steps_between):
        model.zero_grad()
        is_bad = update % 3 == 0 and (steps_between == 3 or update < 9)
        model(torch.full((2,), NAN if is_bad else 1.0)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        if (update + 1) % steps_between == 0:
            scheduler.step(1.0)
    assert (scheduler.skipped, scheduler.controller.events) == (3 if steps_between == 1 else 40, [])


def test_it_is_off_without_a_rollback_and_survives_a_pickle():
    plain = Job(rules="Rule(Divergence(), Stop())").train([0], slope=NAN)
    assert (plain.model[0].weight.isnan().all(), plain.scheduler.skipped) == (True, 0)
    job = Job(rules=None, skip_non_finite=True).train([0], slope=NAN)
    job.model, job.optimizer, job.scheduler = pickle.loads(
        pickle.dumps([job.model, job.optimizer, job.scheduler])
    )
    job.update = job.optimizer.step
    assert job.train([0], slope=NAN).scheduler.skipped == 2


def test_a_wrong_argument_is_refused():
    with pytest.raises(TypeError, match="skip_non_finite must be a bool, got str"):
        Job(skip_non_finite="no")


def test_a_run_that_resumes_from_nan_weights_is_refused_at_its_first_update():
    job = Job()
    job.model[2].weight.data.fill_(NAN)
    with pytest.raises(ValueError, match="weights hold NaN before the first update"):
        job.train([0])


def test_accelerate_drops_a_whole_accumulated_update():
    GradientState._reset_state()  # A trainer that an earlier test killed leaves its loader active.
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = Scheduler(optimizer, rules=GUARD, model=model)
    model, optimizer, prepared = accelerator.prepare(model, optimizer, scheduler)
    for x in 1, 1, NAN, 1, 1, 1:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(torch.tensor([float(x)])).sum())
            optimizer.step()
            prepared.step(loss)
            optimizer.zero_grad()
    assert (model.weight.item(), scheduler.skipped, scheduler.last_epoch) == (-2, 1, 3)


BATCHES = [1, 1, NAN, 1, NAN, 1]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"gradient_clip_val": 5}, {"precision": "bf16-mixed"}])
def test_lightning_drops_them_and_logs_the_count(options, fused, tmp_path):
    class Model(lightning_support.Probe):
        on_train_batch_end = pl.LightningModule.on_train_batch_end

        def training_step(self, batch, index):
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1, fused=fused)

    callback = paceline.lightning.Scheduler(rules=GUARD)
    model = Model()
    logger = pl.loggers.CSVLogger(tmp_path, version=0)
    lightning_support.fit(callback, BATCHES, tmp_path, model=model, logger=logger, **options)
    log = pace.logs.read(tmp_path / "lightning_logs" / "version_0" / "metrics.csv")
    assert (model.weight.item(), callback.skipped) == (-4, 2)
    assert log.series("paceline/skipped")[1].tolist() == [1, 2]


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"])
def test_transformers_drops_them_and_logs_the_count(optim, tmp_path):
    class Model(transformers_support.Probe):
        def forward(self, labels):
            return {"loss": (self.weight * labels).sum()}

    callback = paceline.transformers.Scheduler(1.0, rules=GUARD)
    model = Model()
    _, trainer = transformers_support.build(
        callback, BATCHES, tmp_path, model=model, optim=optim, learning_rate=1.0
    )
    trainer.remove_callback(transformers_support.Moves)
    trainer.train()
    assert model.weight.item() == pytest.approx(-4)
    counts = [row.get("paceline/skipped") for row in trainer.state.log_history]
    assert counts == [None, None, 1, 1, 2, 2, 2]
