"""What a snapshot of a torch run takes, and what is refused for the lack of it."""

import math
from pathlib import Path

import pytest
import torch
import transformers
import transformers_support
from support import run_python
from torch import nn
from torch_support import bytes_in_snapshots, lazy_device

import paceline as pace
import paceline.transformers
from paceline._state.training_state import Scope
from paceline.torch import Scheduler
from paceline.torch._state.host_memory import Cutter, HostMemory, Sizes
from paceline.torch._state.training_state import TorchState

GUARD = "Rule(Divergence(), Rollback())"

OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "SGD with momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "AdamW": torch.optim.AdamW,
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, torch.tensor(0.1), fused=True),
    "AMSGrad": lambda weights: torch.optim.Adam(weights, amsgrad=True),
    "centred RMSprop": lambda weights: torch.optim.RMSprop(weights, momentum=0.9, centered=True),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": lambda weights: torch.optim.Adafactor(weights),
    "Muon": lambda weights: torch.optim.Muon(weights),
}


def update(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(1, 30, dtype=model.weight.dtype)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_size_is_foreseen_before_the_optimizer_has_any_state(name, dtype):
    model = nn.Linear(30, 20, bias=False, dtype=dtype)
    optimizer = OPTIMIZERS[name](model.parameters())
    keys_before = list(optimizer.state)
    expected = TorchState([optimizer], [model]).expected_nbytes()
    assert (list(optimizer.state), model.weight.grad) == (keys_before, None)
    update(model, optimizer)
    tensors = [model.weight, *optimizer.state[model.weight].values()]
    assert expected == sum(tensor.nbytes for tensor in tensors)


def test_another_librarys_optimizer_is_taken_to_keep_two_moments():
    from schedulefree import AdamWScheduleFree

    model = nn.Linear(30, 20, bias=False)
    state = TorchState([AdamWScheduleFree(model.parameters())], [model])
    assert state.expected_nbytes() == 3 * model.weight.nbytes


def test_with_room_for_under_two_no_update_is_made():
    model = nn.Linear(30, 20, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    snapshots = pace.Snapshots(max_bytes=int(1.9 * 3 * model.weight.nbytes))
    scheduler = Scheduler(optimizer, rules=GUARD, model=model, snapshots=snapshots)
    before = model.weight.clone()
    with pytest.raises(ValueError, match=r"room for two.*skip_non_finite=True"):
        update(model, scheduler.optimizer)
    assert torch.equal(model.weight, before)


def trained_by_transformers(folder, room):
    """NaN comes at update 380 of 400. Returns the updates that the last checkpoint has had."""

    class Trouble(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 380:
                model.weight.data.fill_(math.nan)

    snapshots = pace.Snapshots(max_bytes=int(room * 4))
    callback = paceline.transformers.Scheduler(1.0, rules=GUARD, snapshots=snapshots)
    options = {"save_strategy": "steps", "save_steps": 100, "save_total_limit": 1}
    options |= {"learning_rate": 1.0, "logging_steps": 100}
    _, trainer = transformers_support.build(callback, [1] * 400, folder, [Trouble()], **options)
    trainer.remove_callback(transformers_support.Moves)
    trainer.train()
    return -trainer.model.weight.item()


def test_transformers_is_refused_before_it_could_overwrite_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="room for two"):
        trained_by_transformers(tmp_path, 1.9)
    assert list(tmp_path.glob("checkpoint-*")) == []


def test_with_room_for_just_two_transformers_loses_under_an_eighth(tmp_path):
    with pytest.warns(UserWarning, match="only 2 of 5"):
        assert 350 <= trained_by_transformers(tmp_path, 2) < 400


def test_under_a_cap_on_memory_an_evaluation_still_has_room():
    assert run_python(Path(__file__).parent / "jobs" / "capped.py") == "36 True\n"


def test_a_branch_that_does_not_fit_is_refused_and_the_run_goes_on():
    model = nn.Linear(1000, 1000)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, model=model, snapshots=pace.Snapshots(max_bytes=10**6))
    with pytest.raises(ValueError, match=r"branch: .* 4.0 MB"), scheduler.branch(pace.Anneal(2)):
        pass
    scheduler.step()
    assert (scheduler.last_epoch, scheduler.stopped) == (1, False)


def test_a_snapshot_that_holds_nan_never_takes_the_place_of_the_last_sound_one():
    model = nn.ParameterList([torch.zeros(10)])
    options = {"snapshots": pace.Snapshots(2), "total": 80, "sync_every": 32}
    scheduler = Scheduler(torch.optim.SGD(model.parameters()), rules=GUARD, model=model, **options)
    for step in range(64):
        model[0].data.add_(math.nan if step == 25 else 1)
        scheduler.step(model[0].sum() * 0 + 1)
        assert bytes_in_snapshots(scheduler) <= 80
    assert model[0].tolist() == [20] * 10


@pytest.mark.parametrize("nbytes", [10**5, 2**27 + 1, 1_493_000_000, 84 * 10**9])
def test_pinned_blocks_waste_little(nbytes):
    assert 1 <= HostMemory().nbytes_for(Sizes(pinned=nbytes, plain=0)) / nbytes < 1.04


def test_a_copy_runs_on_from_one_block_into_the_next():
    blocks = [torch.zeros(16, dtype=torch.uint8) for _ in range(3)]
    cutter = Cutter(blocks)
    wide, narrow = cutter.cut(24, torch.float64), cutter.cut(20, torch.bfloat16)
    assert [[len(piece) for piece in pieces] for pieces in (wide, narrow)] == [[2, 1], [4, 6]]
    assert narrow[0].data_ptr() == blocks[1].data_ptr() + 8


def test_tensors_of_every_dtype_and_layout_share_a_block_and_come_back():
    model = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    dtypes = torch.bool, torch.complex128, torch.int8, torch.bfloat16, torch.int64
    for index, dtype in enumerate(dtypes):
        model.register_buffer(f"buffer{index}", torch.arange(7).to(dtype))
    model.register_buffer("empty", torch.zeros(0, 3))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = TorchState([torch.optim.SGD(model.parameters())], [model])
    snapshot = state.capture(Scope.LEARNED)
    for tensor in model.state_dict().values():
        tensor.zero_()
    state.restore(snapshot)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_on_a_lazy_device_what_needs_a_snapshot_is_refused_and_the_rest_works():
    model = nn.Linear(4, 1).to(lazy_device())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match=r"a lazy device.*Use Stop\(\)"):
        Scheduler(optimizer, rules=GUARD, model=model)
    options = {"rules": "Rule(Divergence(), Stop())", "skip_non_finite": True}
    scheduler = Scheduler(optimizer, "auto(1000)", model=model, **options)
    for value in 1, math.nan, 1:
        optimizer.zero_grad()
        loss = model(torch.full((1, 4), value * 1.0).to(lazy_device())).sum()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
        torch._lazy.mark_step()
    assert (scheduler.safe_to_save(), scheduler.skipped) == (True, 1)
    scheduler = Scheduler(optimizer, 0.1, model=model)
    with pytest.raises(ValueError, match="branch: a lazy"), scheduler.branch(pace.Anneal(2)):
        pass
