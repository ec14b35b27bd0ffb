"""After a rollback, a run goes on exactly as if the trouble had not come."""

import contextlib
import copy
import math
from importlib import import_module

import pytest
import torch
from dadaptation import DAdaptAdam
from prodigyopt import Prodigy
from pytorch_optimizer import SOAP, Lookahead
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paceline as pace
from paceline.torch import Scheduler

PLAN = "Controller(lr, Rule(NonFinite(2), Rollback()))"


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 1))


class Run:
    """Batch number `n` is the same in every run."""

    def __init__(self, make=torch.optim.AdamW, build=network, after=None, plan=PLAN, also=None):
        torch.manual_seed(0)
        self.model, self.after = build(), after
        self.optimizer = make([w for w in self.model.parameters() if w.requires_grad])
        self.extra = also and also(self.model)
        snapshots = pace.Snapshots(9, every=4, also=[self.extra] if also else [])
        self.scheduler = Scheduler(
            self.optimizer, plan, model=self.model, snapshots=snapshots, skip_non_finite=False
        )
        getattr(self.optimizer, "train", int)()

    def train(self, batches):
        """A batch of None is one of NaNs."""
        for batch in batches:
            torch.manual_seed(batch or 0)
            x = torch.randn(16, 64) + (math.nan if batch is None else 0)
            loss = (self.model(x) - x[:, :1]).square().mean()
            self.model.zero_grad()
            loss.backward()
            self.optimizer.step()
            if self.after:
                self.after(self)
            self.scheduler.step(loss)
        return self


def assert_as_if_sound(kept, **options):
    """`kept` updates precede the snapshot that it goes back to."""
    sound, later = list(range(1, kept + 1)), [21, 22, 23, 24, 25, 26]
    troubled = Run(**options).train([*sound, 11, 12, None, None, *later])
    clean = Run(**options).train([*sound, *later])
    assert [event.kind for event in troubled.scheduler.controller.events] == [
        "nonfinite",
        "rollback",
    ]
    # In the first snapshot, batch norm's statistics have already seen one batch.
    states = (
        run.model.state_dict() if kept else dict(run.model.named_parameters())
        for run in (troubled, clean)
    )
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return troubled, clean


class Projector:
    basis = None


class Soapy(torch.optim.Optimizer):
    """It keeps state in its groups, in lists and, as GaLore does, in objects."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["step"] = group.get("step", 0) + 1
        for weight in group["params"]:
            state = self.state[weight]
            projector = state.setdefault("projector", Projector())
            state["GG"] = [0.9 * state.get("GG", [0])[0] + weight.grad.square().mean(), []]
            if group["step"] % 3 == 1 or weight.grad.isnan().any():
                projector.basis = weight.grad.sign() + 0 * weight.grad
            weight -= group["lr"] * projector.basis * state["GG"][0] / group["step"]


class MasterWeights:
    """It is no Optimizer, and trains copies of the weights, as offloading ones do."""

    def __init__(self, weights):
        self.pairs = {weight: weight.detach().clone() for weight in weights}
        self.inner = {weight: torch.optim.Adam([own]) for weight, own in self.pairs.items()}

    @property
    def param_groups(self):
        return [group for each in self.inner.values() for group in each.param_groups]

    def step(self):
        for weight, own in self.pairs.items():
            own.grad = weight.grad
            self.inner[weight].step()
            weight.data.copy_(own)


OPTIMIZERS = {
    "Prodigy": Prodigy,
    "D-Adapt": DAdaptAdam,
    "Schedule-Free": AdamWScheduleFree,
    "SOAP": lambda weights: SOAP(weights, precondition_frequency=3),
    "state in groups and objects": Soapy,
    "Lookahead": lambda weights: Lookahead(torch.optim.AdamW(weights), k=3),
    "torchao's 8-bit AdamW": lambda weights: import_module("torchao.optim").AdamW8bit(weights),
    "master weights": MasterWeights,
    "NAdam": torch.optim.NAdam,
    "Adamax": torch.optim.Adamax,
    "ASGD": torch.optim.ASGD,
    "Rprop": torch.optim.Rprop,
    "SGD with dampening": lambda weights: torch.optim.SGD(weights, 0.01, 0.9, dampening=0.5),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01, 0.9),
}


@pytest.mark.parametrize("kept", [0, 8])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_whatever_the_optimizer_holds_is_restored(name, kept):
    is_compiled = "torchao" in name
    with torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext():
        assert_as_if_sound(kept, make=OPTIMIZERS[name])


@pytest.mark.parametrize("name", ["NAdam", "Adamax", "ASGD", "SGD"])
def test_back_at_the_start_the_state_is_reset_in_the_same_tensors(name):
    run = Run(OPTIMIZERS[name]).train([1, 2])
    before = [each for state in run.optimizer.state.values() for each in state.values()]
    after = run.train([None, None]).optimizer.state.values()
    assert [id(each) for state in after for each in state.values()] == list(map(id, before))


def test_schedule_free_stays_in_the_mode_that_the_program_has_put_it_in():
    plan = "Controller(lr, Rule(NonFinite(), Rollback(), metric='val'))"
    troubled, clean = (Run(AdamWScheduleFree, plan=plan) for _ in range(2))
    for batch in range(1, 10):
        troubled.train([batch]).scheduler.observe("val", 1.0)
    clean.train(range(1, 9))
    for run in troubled.train([None]), clean:
        run.optimizer.eval()
    troubled.scheduler.observe("val", math.nan)
    assert not troubled.optimizer.param_groups[0]["train_mode"]
    torch.testing.assert_close(troubled.model.state_dict(), clean.model.state_dict())


def test_a_first_batch_of_nans_is_undone_in_the_buffers_too():
    run = Run().train([None, None, 1])
    assert all(each.isfinite().all() for each in run.model.state_dict().values())


def test_a_setting_that_the_program_has_changed_stays():
    run = Run().train(range(1, 6))
    run.optimizer.param_groups[0]["weight_decay"] = 0.5
    assert run.train([None, None]).optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("make", "key"), [(torch.optim.AdamW, "lr_scale"), (Soapy, "swa_lr")], ids=["own", "SWALR's"]
)
def test_a_key_that_the_program_has_added_to_a_group_stays(make, key):
    run = Run(make).train(range(1, 6))
    run.optimizer.param_groups[0][key] = 0.5
    assert run.train([None, None]).optimizer.param_groups[0][key] == 0.5


def test_a_loop_that_trains_on_past_the_limit_of_rollbacks_ends_on_sound_weights():
    model = nn.Linear(1, 1, bias=False)
    optimizer, first = torch.optim.SGD(model.parameters()), model.weight.item()
    rules = "Rule(Divergence(), Rollback(limit=1))"
    scheduler = Scheduler(optimizer, rules=rules, total=33, model=model, skip_non_finite=False)
    with pytest.warns(UserWarning, match="limit of 1"):
        for _ in range(33):
            loss = model(torch.full((1,), math.nan)).sum()
            loss.backward()
            optimizer.step()
            scheduler.step(loss)
    assert scheduler.stopped
    assert model.weight.item() == first


def ema_of(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)).requires_grad_(False)


class WithAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.average = ema_of(self.net)

    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize("kept", [0, 8])
def test_an_average_inside_the_model_is_restored(kept):
    def update(run):
        run.model.average.update_parameters(run.model.net)

    assert_as_if_sound(kept, build=WithAverage, after=update)


class Sums:
    def __init__(self, model):
        self.sums = {"count": 0, "weight": torch.zeros(64, 64)}

    def update_parameters(self, model):
        self.sums = {
            "count": self.sums["count"] + 1,
            "weight": self.sums["weight"] + model[0].weight.data,
        }

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.sums = copy.deepcopy(state)


@pytest.mark.parametrize("also", [ema_of, Sums])
def test_what_is_named_in_also_is_restored(also):
    runs = assert_as_if_sound(
        8, also=also, after=lambda run: run.extra.update_parameters(run.model)
    )
    torch.testing.assert_close(*(run.extra.state_dict() for run in runs), rtol=0, atol=0)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(64, 1, sparse=True)
        self.register_buffer("mixing", torch.eye(16).to_sparse())

    def forward(self, x):
        return self.mixing @ (self.table(x.argmax(1)) * x[:, :1])


@pytest.mark.parametrize("kept", [0, 8])
def test_sparse_momentum_and_a_sparse_buffer_are_restored(kept):
    assert_as_if_sound(kept, build=Sparse, make=OPTIMIZERS["SGD"])


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(64, 1)
        self.register_buffer("history", torch.zeros(1))
        self.register_buffer("cache", torch.zeros(0), persistent=False)
        self.cached = 0

    def forward(self, x):
        self.history = torch.cat([self.history, x.mean()[None]])
        self.cached += 1
        self.cache = torch.cat([self.cache, torch.ones(1)])
        assert len(self.cache) == self.cached
        return super().forward(x + self.history.mean())


def test_a_buffer_that_has_grown_is_restored_and_a_sound_cache_is_kept():
    assert_as_if_sound(8, build=Growing)


@pytest.mark.parametrize("is_in_optimizer", [False, True])
def test_layers_that_were_unfrozen_since_the_snapshot_are_restored(is_in_optimizer):
    def build():
        model = network()
        model[0].requires_grad_(is_in_optimizer)
        return model

    run = Run(build=build)
    run.model[0].requires_grad_(False)
    frozen = run.train(range(1, 6)).model[0].weight.clone()
    run.model[0].requires_grad_(True)
    if not is_in_optimizer:
        run.optimizer.add_param_group({"params": run.model[0].parameters()})
    assert torch.equal(run.train([None, None]).model[0].weight, frozen)
    assert run.train([6, 7]).model[0].weight.isfinite().all()


def test_frozen_weights_are_left_out_of_a_snapshot():
    def build():
        return nn.Sequential(nn.Linear(64, 999).requires_grad_(False), nn.Linear(999, 1))

    kept = Run(build=build).train(range(1, 5)).scheduler._session._guard._store.kept
    assert [each.nbytes for each in kept] == [4 * 1000, 4 * (3 * 1000 + 2)]


def test_a_rollback_with_no_model_is_refused():
    with pytest.raises(ValueError, match=r"needs model=.*model=model"):
        Scheduler(torch.optim.SGD(network().parameters()), PLAN)


def test_an_optimizer_whose_state_cannot_be_found_is_refused():
    class Opaque:
        def __init__(self, weights):
            inner = torch.optim.Adam(weights)
            self.param_groups, self.step = inner.param_groups, inner.step

    with pytest.raises(ValueError, match=r"Opaque keeps its moments in no `state`.*Use Stop\(\)"):
        Run(Opaque)


@pytest.mark.parametrize("make", [Prodigy, DAdaptAdam])
def test_auto_is_refused_for_an_optimizer_that_finds_its_own_rate(make):
    with pytest.raises(ValueError, match="finds its own rate"):
        Run(make, plan="auto(1000)")


def test_when_auto_finds_no_fall_the_weights_go_back_and_train_at_the_optimizers_rate():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    first, optimizer = model.weight.clone(), torch.optim.AdamW(model.parameters(), 2e-5)
    scheduler = Scheduler(optimizer, "auto(total)", total=1000)
    with pytest.warns(UserWarning, match="fall"):
        for _ in range(1000):
            model.weight.grad = torch.randn(1, 4)
            optimizer.step()
            scheduler.step(5 + 0.1 * torch.randn(()))
    assert [(e.kind, e.new_rate) for e in scheduler.controller.events] == [("rollback", 2e-5)]
    assert (model.weight - first).abs().max() < 1000 * 2e-5


def test_an_optimizer_that_trains_the_rest_of_the_model_is_restored_too():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    given, other = (torch.optim.Adam(layer.parameters()) for layer in model)
    scheduler = Scheduler(given, rules="Rule(NonFinite(), Rollback())", model=model, total=40)
    for update in range(40):
        loss = model(torch.ones(2)).sum() * (float("nan") if update == 22 else 1)
        model.zero_grad()
        loss.backward()
        given.step()
        other.step()
        scheduler.step(loss)
    assert [event.kind for event in scheduler.controller.events].count("rollback") == 1
    assert all(weight.isfinite().all() for weight in model.parameters())
