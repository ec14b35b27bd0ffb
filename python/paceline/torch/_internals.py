"""Every patch of torch, accelerate or DeepSpeed, and every use of their private parts.

docs/architecture.md lists them. A function here does only what has no public way.
"""

import abc
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline._core import Stepper
from paceline._driver.extra_keys import Group
from paceline._support.internals import Framework, calling_instance, locals_of_caller
from paceline._support.patches import Patches
from paceline._support.weak import weakly

_TORCH = Framework("torch")
_ACCELERATE = Framework("accelerate")

# An evaluation changes the first two. The second says whether DDP next broadcasts the buffers.
_RESTORABLE_IN_A_WRAPPER = ("training", "require_forward_param_sync", "_modules")


# The compiled step.


def connect_stepper(stepper: Stepper) -> None:
    """Let the compiled step turn gradients off, and see a process group start or end.

    The public ways to do either take longer than the rest of the step.
    """
    stepper.take_tensors(Tensor, torch.is_grad_enabled, _TORCH.get(torch, "_C._set_grad_enabled"))
    if torch.distributed.is_available():
        world = _TORCH.get(torch.distributed, "distributed_c10d._world")
        _TORCH.get(world, "_default_pg")
        stepper.watch(world, "_default_pg")


# Optimizers.


def after_add_param_group(
    optimizer: Optimizer, callback: Callable[[], None], patches: Patches
) -> None:
    """torch has no hook for this, and a hook on `step` would be traced into compiled steps."""
    add = vars(optimizer).get("add_param_group") or weakly(optimizer.add_param_group)

    def add_param_group(param_group: Group) -> None:
        add(param_group)
        callback()

    patches.set(optimizer, "add_param_group", add_param_group)


def takes_hooks(optimizer: object) -> bool:
    """False for a subclass that has not called `Optimizer.__init__`, as wrappers often do not."""
    _check_where_hooks_are_kept()
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


@functools.cache
def _check_where_hooks_are_kept() -> None:
    plain_optimizer = torch.optim.SGD([torch.empty(0, device="cpu")])
    _TORCH.get(plain_optimizer, "_optimizer_step_pre_hooks")


def is_temporary_attribute(name: str) -> bool:
    """Of an optimizer. ZeRO gathers the first to save it, and a scaler lends the other two."""
    return name in ("_all_state_dicts", "grad_scale", "found_inf")


def has_torch_scheduler(optimizer: Optimizer) -> bool:
    """Each of torch's own schedulers marks the `step` of the optimizer that it is built on."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def initial_parameter_state(optimizer: Optimizer, group: Group, weight: Tensor) -> dict[str, Any]:
    """What one of torch's own optimizers starts a weight from. It is empty for any other."""
    init_group = getattr(optimizer, "_init_group", None)
    if init_group is None or not init_group.__module__.startswith("torch.optim."):
        return {}
    state = optimizer.state.pop(weight, None)
    gradient = weight.grad
    try:
        weight.grad = torch.zeros_like(weight)
        # After the group, each argument is a list that it fills.
        list_count = len(inspect.signature(init_group).parameters) - 1
        init_group({**group, "params": [weight]}, *([] for _ in range(list_count)))
        return dict(optimizer.state.get(weight, {}))
    finally:
        optimizer.state.pop(weight, None)
        if state is not None:
            optimizer.state[weight] = state
        weight.grad = gradient


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether its step changes nothing if its `found_inf` is 1, as torch's fused ones do."""
    supports_scaler = getattr(optimizer, "_step_supports_amp_scaling", False)
    return supports_scaler and all(group.get("fused") for group in optimizer.param_groups)


# Tensors.


def norms_of(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    """Like the next two, it starts a few kernels for all the tensors, and not one for each."""
    return list(_TORCH.get(torch, "_foreach_norm")(tensors, 2, dtype=dtype))


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    _TORCH.get(torch, "_foreach_mul_")(tensors, factor)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _TORCH.get(torch, "_foreach_copy_")(targets, sources)


def values_of_sparse(tensor: Tensor) -> Tensor:
    """Its own memory. `coalesce` would make a copy, and wait for the device."""
    values: Tensor = _TORCH.get(tensor, "_values")() if tensor.is_sparse else tensor.values()
    return values


def is_sharded_by_fsdp1(weight: Tensor) -> bool:
    return hasattr(weight, "_fsdp_flattened") or hasattr(weight, "_is_flat_param")


def changes_in_place(tensor: Tensor) -> int:
    """How often this tensor has been written to. A fused kernel does not count."""
    return int(_TORCH.get(tensor, "_version"))


def empty_pinned_cache() -> None:
    """torch keeps the pinned memory that is freed. Old versions have no way to give it back."""
    if torch.cuda.is_initialized() and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()


# Modules.


def buffers_of(module: Module) -> dict[str, Tensor | None]:
    """The module's own table. `named_buffers` leaves out a buffer that is still None."""
    buffers: dict[str, Tensor | None] = _TORCH.get(module, "_buffers")
    return buffers


def is_persistent_buffer(module: Module, name: str) -> bool:
    return name not in _TORCH.get(module, "_non_persistent_buffers_set")


def is_fsdp1(module: object) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_restorable_attribute(owner: object, name: str) -> bool:
    """False for what DDP and FSDP keep in step with their C++ parts and with the other ranks."""
    if isinstance(owner, DistributedDataParallel) or is_fsdp1(owner):
        return name in _RESTORABLE_IN_A_WRAPPER
    return True


def reshard(modules: Iterable[Module]) -> None:
    """After a forward pass with no backward, FSDP's root keeps its gathered weights."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    fsdp2_module: Any = getattr(fsdp, "FSDPModule", ())  # torch 2.6 added it.
    for module in modules:
        if isinstance(module, fsdp2_module):
            module.reshard()
        elif is_fsdp1(module) and _TORCH.get(module, "_is_root") is not None:
            handle = _TORCH.get(module, "_handle")
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                _TORCH.get(fsdp, "_runtime_utils._reshard")(module, handle, True)


# Who is calling.


def is_in_a_save_by_all(world_size: int) -> bool:
    """Whether the caller is inside a `dcp.save` that this many ranks make together."""
    saver = sys.modules.get("torch.distributed.checkpoint.state_dict_saver")
    if saver is None:
        return False
    saves = [inspect.unwrap(_TORCH.get(saver, name)).__code__ for name in ("save", "async_save")]
    arguments = locals_of_caller(saves, within=16)
    if arguments is None:
        return False
    if "process_group" not in arguments:
        raise _TORCH.changed("dcp.save takes no process_group")
    size = torch.distributed.get_world_size(arguments["process_group"])
    return size == world_size and not arguments.get("no_dist")


def is_called_by_deepspeed_under_fp16() -> bool:
    module = sys.modules.get("deepspeed.runtime.engine")
    if module is None:
        return False
    engine = calling_instance(module.DeepSpeedEngine, within=6)
    return engine is not None and bool(engine.fp16_enabled())


# accelerate.


class SteppedByAccelerate:
    """A base class for a scheduler that accelerate's wrapper must tell of every batch.

    That wrapper drops the losses of accumulated batches, leaves out the updates that fp16 skips,
    and steps once for each process. So its `step` is replaced, for this kind of scheduler only.
    """

    _step_count = 0  # accelerate's own `step` adds to this. Nothing reads it.
    _accelerator: weakref.ref[Any] | None = None  # The one that has prepared it.

    @abc.abstractmethod
    def _adopt_scaler(self, scaler: "torch.amp.GradScaler") -> None:
        """Take the gradient scaler of the `Accelerator` that is preparing this scheduler."""

    @abc.abstractmethod
    def _end_batch(self, is_update: bool, was_skipped: bool, /, *args: Any, **kwargs: Any) -> None:
        """The further arguments are those that the program has given to `step`."""

    def _restore_accumulation_on_undo(self, patches: Patches) -> None:
        """accelerate decides which batch ends an update by a count, and by the active loader."""
        accelerator = None if self._accelerator is None else self._accelerator()
        if accelerator is None:
            return
        gradient_state = _ACCELERATE.get(accelerator, "gradient_state")
        step = _ACCELERATE.get(accelerator, "step")
        sync_gradients = accelerator.sync_gradients
        loaders = list(_ACCELERATE.get(gradient_state, "dataloader_references"))
        active_loader = gradient_state.active_dataloader
        was_at_end = gradient_state.end_of_dataloader

        def restore() -> None:
            accelerator.step = step
            accelerator.sync_gradients = sync_gradients
            # A loop that was left with `break` has not taken its loader off the list.
            gradient_state.dataloader_references = loaders
            if "active_dataloader" in vars(gradient_state):  # Old versions do not work it out.
                gradient_state.active_dataloader = active_loader
            if active_loader is not None:  # The branch may have gone through the same loader.
                active_loader.end_of_dataloader = was_at_end

        patches.on_undo(restore)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this just before it wraps a scheduler."""
        patch_accelerate()
        module = sys.modules.get("accelerate.accelerator")
        accelerator = None if module is None else calling_instance(module.Accelerator, within=2)
        if accelerator is not None:
            self._accelerator = weakref.ref(accelerator)
            scaler = _ACCELERATE.get(accelerator, "scaler")
            if scaler is not None and accelerator.step_scheduler_with_optimizer:
                self._adopt_scaler(scaler)
        return False


def patch_accelerate() -> None:
    """This is the one patch that stays: a scheduler is never told which object wraps it."""
    module = sys.modules.get("accelerate.scheduler")
    if module is None:
        return
    own_step = _ACCELERATE.get(module, "AcceleratedScheduler.step")
    if hasattr(own_step, "is_pacelines"):
        return

    @functools.wraps(own_step)
    def step(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        scheduler = wrapper.scheduler
        if isinstance(scheduler, SteppedByAccelerate) and wrapper.step_with_optimizer:
            is_update = _ACCELERATE.get(wrapper, "gradient_state.sync_gradients")
            was_skipped = any(optimizer.step_was_skipped for optimizer in wrapper.optimizers)
            scheduler._end_batch(is_update, was_skipped, *args, **kwargs)
        else:
            own_step(wrapper, *args, **kwargs)

    vars(step)["is_pacelines"] = True
    module.AcceleratedScheduler.step = step


def check_accelerate_is_patched() -> None:
    """Call it from a scheduler's `step`. It raises if accelerate's own `step` is the caller."""
    module = sys.modules.get("accelerate.scheduler")
    wrapper = None if module is None else calling_instance(module.AcceleratedScheduler, within=4)
    if wrapper is not None and wrapper.step_with_optimizer:
        raise _ACCELERATE.changed("a scheduler is wrapped without being asked if it is prepared")
