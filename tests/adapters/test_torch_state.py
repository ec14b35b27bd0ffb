"""`TorchState` with state that only a module knows of, and where two features meet."""

import copy
import gc
import math
import pickle
import types

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.optim import optimizer as optimizers
from torch_support import bytes_in_snapshots

import paceline as pace
from paceline._state.training_state import Scope
from paceline.torch import Scheduler
from paceline.torch._state.training_state import TorchState

GUARD = "Rule(Divergence(), Rollback())"


@pytest.fixture(autouse=True)
def no_active_loader():
    """All accelerators share one list, on which an earlier test's trainer may have left its own."""
    GradientState().dataloader_references = [None]


class Centred(nn.Module):
    """It has extra state, a counter and a generator, and its output depends on all three."""

    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(4)
        self.calls = 0
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean + torch.randn(4, generator=self.generator) / self.calls

    def get_extra_state(self):
        return self.mean

    def set_extra_state(self, state):
        self.mean = state


class Run:
    def __init__(self, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), Centred(), nn.Linear(4, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = Scheduler(self.optimizer, model=self.model, **options)

    def train(self, updates, shift=0.0):
        for _ in range(updates):
            x = torch.randn(16, 4) + shift
            loss = (self.model(x) - x[:, :1]).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step(loss)
        return self

    def values(self):
        return [value.tolist() for value in self.model.state_dict().values()]

    def rollbacks(self):
        return [event.kind for event in self.scheduler.controller.events].count("rollback")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: torch.compile(m, backend="eager")])
def test_nan_in_a_modules_extra_state_needs_one_rollback(wrap):
    run = Run()
    run.scheduler = Scheduler(run.optimizer, rules=GUARD, model=wrap(run.model))
    run.train(100).model[0].weight.data.fill_(math.nan)
    run.train(100)
    assert (run.rollbacks(), run.scheduler.stopped) == (1, False)
    assert run.model[1].mean.isfinite().all()


def test_a_weight_with_no_gradient_that_changes_in_place_is_restored():
    def update_codebook(module, inputs, output):
        module.codebook.data.lerp_(output.detach()[:3], 0.1)
        return output + module.codebook.mean(0)

    run = Run()
    layer = run.model[0]
    layer.codebook = nn.Parameter(torch.zeros(3, 4), requires_grad=False)
    layer.register_forward_hook(update_codebook)
    run.scheduler = Scheduler(run.optimizer, rules=GUARD, model=run.model)
    before = run.train(20).values()
    with run.scheduler.branch(pace.Anneal(3)):
        run.train(3)
    assert run.values() == before
    run.train(1, shift=math.nan).train(30)
    assert (run.rollbacks(), layer.codebook.isfinite().all()) == (1, True)


@pytest.mark.parametrize("sync_every", [1, 4])
def test_attaching_another_optimizer_during_trouble_keeps_sound_weights(sync_every):
    run = Run(rules=GUARD, sync_every=sync_every).train(20).train(2, shift=math.nan)
    run.optimizer = torch.optim.SGD(run.model.parameters(), lr=0.01)
    run.scheduler.attach(run.optimizer)
    assert (run.train(50).rollbacks(), run.scheduler.stopped) == (1, False)
    assert run.model[0].weight.isfinite().all()


def test_a_stop_after_total_ends_on_sound_weights_too():
    run = Run(rules=GUARD, total=20, sync_every=4).train(30)
    run.scheduler.controller.apply(pace.Stop(after=2))
    assert run.train(2, shift=math.nan).scheduler.stopped
    assert run.model[0].weight.isfinite().all()


@pytest.mark.parametrize("drops", [False, True])
def test_a_first_batch_of_nans_needs_one_rollback_unless_it_is_dropped(drops):
    run = Run(rules=GUARD, skip_non_finite=drops).train(1, shift=math.nan).train(50)
    assert (run.rollbacks(), run.scheduler.stopped) == (0 if drops else 1, False)


@pytest.mark.parametrize("at", [0, 20])
def test_after_a_branch_extra_state_a_counter_and_a_generator_go_on_bit_for_bit(at):
    expected = Run().train(50).values()
    run = Run().train(at)
    with run.scheduler.branch(pace.Anneal(10)):
        run.train(10)
    assert run.train(50 - at).values() == expected


def test_a_branch_undoes_a_group_that_was_added_and_a_setting_that_was_changed():
    expected = Run(rules=GUARD).train(30).values()
    run = Run(rules=GUARD).train(10)
    with run.scheduler.branch(pace.Anneal(10)):
        run.model.append(nn.Linear(1, 1))
        run.optimizer.add_param_group({"params": run.model[3].parameters()})
        run.optimizer.param_groups[0]["weight_decay"] = 0.9
        run.model[0].requires_grad_(False)
        run.train(10)
    assert len(run.optimizer.state_dict()["state"]) == 4
    assert (run.train(20).values(), run.scheduler.get_last_lr()) == (expected, [0.01])


@pytest.mark.parametrize("export", [lambda m: m.merge_and_unload(), lambda m: m.bfloat16()])
def test_lora_can_be_merged_or_cast_in_a_branch(export):
    def values(branches):
        run = Run()
        run.model = peft.get_peft_model(run.model, peft.LoraConfig(r=1, target_modules=["0"]))
        run.optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.01)
        run.scheduler = Scheduler(run.optimizer, model=run.model)
        run.train(5)
        if branches:
            with run.scheduler.branch(pace.Anneal(5)):
                export(run.train(5).model)
        return run.train(5).values()

    assert values(branches=True) == values(branches=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: parametrize.remove_parametrizations(model[0], "weight"),
        lambda model: parametrize.register_parametrization(model[0], "bias", nn.Tanh()),
        lambda model: parametrizations.spectral_norm(model[2]),
    ],
)
def test_a_branch_undoes_a_parametrization_that_was_removed_or_added(change):
    def values(branches):
        run = Run()
        parametrizations.weight_norm(run.model[0])
        run.optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.01)
        run.scheduler = Scheduler(run.optimizer, model=run.model)
        run.train(5)
        if branches:
            with run.scheduler.branch(pace.Anneal(5)):
                change(run.train(5).model)
        return run.train(5).values()

    assert values(branches=True) == values(branches=False)


def test_a_scripted_module_is_restored_by_a_branch_and_by_a_rollback():
    run = Run()
    run.model.insert(1, torch.jit.script(nn.BatchNorm1d(4)))
    run.scheduler = Scheduler(run.optimizer, rules=GUARD, model=run.model, skip_non_finite=False)
    before = run.train(10).values()
    with run.scheduler.branch(pace.Anneal(3)):
        run.train(3).model.eval()
    assert (run.values(), run.model[1].training) == (before, True)
    run.train(1, shift=math.nan).train(30)
    assert (run.rollbacks(), run.model[1].running_mean.isfinite().all()) == (1, True)


def test_a_branch_puts_back_a_namespace_that_a_module_holds():
    run = Run()
    run.model.counts = types.SimpleNamespace(tokens=1)
    with run.scheduler.branch(pace.Anneal(1)):
        run.model.counts.tokens += 5
    assert run.model.counts.tokens == 1


def test_a_checkpoint_from_inside_a_branch_is_the_branchs_and_leaves_the_run_alone():
    run = Run(rules=GUARD).train(10)
    before = run.scheduler.state_dict()
    with run.scheduler.branch(pace.Anneal(4)):
        run.train(4)
        assert not run.scheduler.safe_to_save()
        assert run.scheduler.state_dict()["controller"]["step"] == 14
    assert run.scheduler.state_dict() == before


def test_a_branch_takes_a_configuration_whose_missing_attributes_raise_key_errors():
    class Configuration(dict):
        __getattr__ = dict.__getitem__

    run = Run()
    run.model.configuration = Configuration(dropout=0.1)
    with run.scheduler.branch(pace.Anneal(2)):
        run.train(2).model.configuration["dropout"] = 0.0
    assert run.model.configuration.dropout == 0.1


def test_extra_state_that_is_a_view_of_the_data_is_not_written_through():
    data = torch.arange(8.0).reshape(2, 4)
    run = Run()
    state = TorchState([run.optimizer], [run.model])
    snapshot = state.capture(Scope.LEARNED)
    run.model[1].mean = data[1]
    state.restore(snapshot)
    assert (run.model[1].mean.tolist(), data[1].tolist()) == ([0] * 4, [4, 5, 6, 7])


@pytest.mark.parametrize("scope", Scope)
def test_snapshots_can_be_restored_in_any_order(scope):
    run = Run()
    state = TorchState([run.optimizer], [run.model])
    kept = []
    for _ in range(3):
        kept.append((state.capture(scope), run.values(), copy.deepcopy(run.optimizer.state_dict())))
        run.train(5)
    for index in 0, 2, 1, 2:
        snapshot, values, optimizer_state = kept[index]
        state.restore(snapshot)
        assert run.values() == values
        if index:
            torch.testing.assert_close(
                run.optimizer.state_dict()["state"], optimizer_state["state"]
            )


def test_snapshots_stay_within_their_memory_when_the_state_grows():
    model = nn.ParameterList([torch.zeros(100)])
    optimizer = torch.optim.SGD(model.parameters())
    snapshots = pace.Snapshots(every=4, max_bytes=4000)
    scheduler = Scheduler(optimizer, rules=GUARD, model=model, snapshots=snapshots)
    with pytest.warns(UserWarning, match="only 3 of 5 are kept"):
        for update in range(1, 101):
            if update == 50:
                model.append(torch.zeros(200))
                optimizer.add_param_group({"params": [model[1]]})
            scheduler.step(1.0)
            assert bytes_in_snapshots(scheduler) <= 4000
    kept = scheduler._session._guard._store.kept
    assert [(one.updates, one.nbytes) for one in kept][-1] == (100, 1200)


def test_a_weight_that_a_wrapper_saves_under_another_name_is_copied_once():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(nn.Linear(9, 10)))
    state = TorchState([torch.optim.SGD(model.parameters())], [model])
    assert state.nbytes(Scope.LEARNED) == 4 * 100


def test_a_quantized_frozen_layer_trains_on_through_a_rollback():
    torch.manual_seed(0)
    frozen = torch.ao.nn.quantized.dynamic.Linear(4, 4)
    run = Run()
    run.model.insert(0, frozen)
    run.scheduler = Scheduler(run.optimizer, rules=GUARD, model=run.model)
    run.train(20).model[1].weight.data.fill_(math.nan)
    assert run.train(20).rollbacks() == 1


def test_a_scheduler_that_is_freed_leaves_no_hook_on_any_optimizer():
    run = Run()
    only_last = torch.optim.SGD(run.model[2].parameters())
    before = dict(optimizers._global_optimizer_pre_hooks)
    scheduler = Scheduler(only_last, rules=GUARD, model=run.model)
    only_last.step()
    assert len(optimizers._global_optimizer_pre_hooks) == len(before) + 1
    del scheduler
    gc.collect()
    assert optimizers._global_optimizer_pre_hooks == before
    assert "add_param_group" not in vars(only_last)
    assert [name for name, value in vars(only_last).items() if "hooks" in name and value] == []


def test_what_a_scheduler_notes_on_an_optimizer_is_in_no_pickle_of_it():
    run = Run().train(3)
    assert b"paceline" not in pickle.dumps(run.optimizer)
    assert b"paceline" not in pickle.dumps(vars(run.optimizer)["_paceline"])


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_under_accelerate_rules_see_the_mean_of_the_accumulated_batches(kind):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, Scheduler(optimizer, plan))
    for batch in range(12):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            scheduler.step(kind(float(batch)))
    assert [event.value for event in plan.events] == [1.5, 5.5, 9.5]


def test_under_accelerate_by_is_given_once_for_an_update():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    unwrapped = Scheduler(optimizer)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, unwrapped)
    for _ in range(8):
        with accelerator.accumulate(model):
            optimizer.step()
            scheduler.step(1.0, by=400 if accelerator.sync_gradients else 1)
    with accelerator.accumulate(model), pytest.raises(ValueError, match="sync_gradients"):
        scheduler.step(1.0, by=100)
    assert unwrapped.last_epoch == 800


@pytest.mark.parametrize("branch_at", [8, 10])
def test_under_accelerate_updates_fall_on_the_same_batches_after_a_branch(branch_at):
    def train(branches):
        run = Run()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        loaders = [torch.utils.data.DataLoader(torch.randn(120, 4), 4) for _ in range(2)]
        model, optimizer, scheduler, main, other = accelerator.prepare(
            run.model, run.optimizer, run.scheduler, *loaders
        )

        def take(x):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(x).square().mean())
                optimizer.step()
                scheduler.step(loss)
                optimizer.zero_grad()

        for count, x in enumerate(main, 1):
            take(x)
            if branches and count == branch_at:
                with run.scheduler.branch(pace.Anneal(2)):
                    for x in other:
                        take(x)
                        if run.scheduler.stopped:
                            break
        return run.scheduler.last_epoch, run.values()

    assert train(branches=True) == train(branches=False)


def test_under_accelerate_a_subclasss_own_step_is_called_once_for_each_update():
    class Noting(Scheduler):
        def step(self, loss=None, *, by=1):
            losses.append(loss)
            super().step(loss, by=by)

    losses = []
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    _, scheduler = Accelerator(cpu=True).prepare(optimizer, Noting(optimizer))
    for loss in 1.0, 2.0:
        scheduler.step(loss)
    assert losses == [1.0, 2.0]


def test_accelerate_still_steps_one_of_torchs_own_schedulers_itself():
    Run()  # This has patched accelerate's wrapper.
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    theirs = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, theirs)
    for _ in range(4):
        with accelerator.accumulate(model):
            optimizer.step()
            scheduler.step()
    assert theirs.get_last_lr() == [0.25]
