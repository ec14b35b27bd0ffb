"""All that training changes on one rank: finding it, copying it and putting it back."""

import collections
import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._support.weak import weakly
from paceline.torch._copies import Copier, DictCopy, TensorCopy, put_back, tensors_in
from paceline.torch._optimizer_copies import (
    OptimizerCopy,
    copy_groups,
    copy_optimizer,
    restore_optimizer,
)
from paceline.torch._optimizers import hookable, others_that_train, unwrapped, with_nested
from paceline.torch._tensors import local


class Snapshot(NamedTuple):
    weights: dict[int, Any]  # By each one's id.
    buffers: dict[int, DictCopy]  # By the module's id.
    optimizers: dict[int, OptimizerCopy]
    others: list[Any]
    memory: list[Tensor]


class TorchWeights:
    def __init__(
        self, optimizers: list[Any], models: Sequence[Any], also: Sequence[Any], scaler: Any
    ) -> None:
        for each in also:
            is_stateful = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not (is_stateful or isinstance(each, Tensor)):
                raise TypeError(
                    "Snapshots: each of also must be a module or a tensor, or have state_dict and "
                    f"load_state_dict, got {type(each).__name__}"
                )
        self.optimizers, self._scaler = optimizers, scaler
        self._first_scaler_state = scaler and scaler.state_dict()
        self._named_models = [each for each in also if isinstance(each, torch.nn.Module)]
        self._models = [*models, *self._named_models]
        self._named_tensors = [each for each in also if isinstance(each, Tensor)]
        self._others = [each for each in also if not isinstance(each, torch.nn.Module | Tensor)]
        self._not_given: list[Any] = []
        self._not_given = others_that_train(models, [*self._all_optimizers(), *self._others])
        self._tracked: dict[int, Tensor] = {}
        self._frozen: list[Tensor] = []  # In an optimizer, and so may yet be trained.
        self._hooks: list[Any] = []
        # What began to be trained after the first snapshot, as it was then.
        self._later_weights: dict[int, Any] = {}
        self._later_groups: dict[int, DictCopy] = {}
        self._known_groups: set[int] = set()
        self._has_snapshots = False
        self._non_finite_from_start: set[int] | None = None

    def snapshot_bytes(self) -> int:
        self._copy_all(copier := Copier(measures=True))
        return copier.size

    def snapshot(self, reuse: Snapshot | None = None) -> Snapshot:
        snapshot = self._copy_all(Copier(reuse.memory if reuse else ()))
        self._has_snapshots = True
        self._known_groups.update(*(each.groups for each in snapshot.optimizers.values()))
        if self._frozen and not self._hooks:
            check = torch.compiler.disable(weakly(self._admit_if_unfrozen))
            self._hooks = [
                h.register_step_pre_hook(check) for o in self.optimizers for h in hookable(o)
            ]
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        with self._ready():
            optimizers = self._all_optimizers()
            modes = [_is_in_train_mode(each) for each in optimizers]
            for name, weight in self._tracked.items():
                if (held := snapshot.weights.get(name, self._later_weights.get(name))) is not None:
                    put_back(held, weight)
                if weight.grad is not None:
                    weight.grad.zero_()
            for module in self._modules():
                _restore_buffers(module, snapshot.buffers.get(id(module), DictCopy({})))
            for optimizer in optimizers:
                held = snapshot.optimizers.get(id(optimizer), OptimizerCopy({}, {}, DictCopy({})))
                restore_optimizer(optimizer, held, self._later_groups)
            for other, held in zip(self._others, snapshot.others, strict=True):
                other.load_state_dict(put_back(held, other.state_dict()))
            # Schedule-Free keeps other weights in the model for evaluating than for training.
            for optimizer, mode in zip(optimizers, modes, strict=True):
                if mode is not None and mode != _is_in_train_mode(optimizer):
                    optimizer.train() if mode else optimizer.eval()
        if self._first_scaler_state:  # Each NaN has halved the scale, perhaps to nothing.
            self._scaler.load_state_dict(self._first_scaler_state)

    def norm(self) -> float:
        """A tensor that is not finite from the start, such as a mask, is left out."""
        with self._ready():
            parts = {name: _norm_of(each) for name, each in self._tracked.items()}
            for module in self._modules():
                for key, each in module._buffers.items():
                    if each is not None and (own := _values_in(each)).is_floating_point():
                        parts[hash((id(module), key))] = torch.where(
                            own.isnan().any(), math.nan, 0.0
                        )
            norms = _read_together(parts)
        if self._non_finite_from_start is None:
            self._non_finite_from_start = {
                n for n, norm in norms.items() if not math.isfinite(norm)
            }
        norm = math.hypot(*(v for n, v in norms.items() if n not in self._non_finite_from_start))
        return norm if math.isfinite(norm) else math.nan

    def norm_in(self, snapshot: Snapshot) -> float:
        held = (
            each
            for n, each in snapshot.weights.items()
            if n not in (self._non_finite_from_start or ())
        )
        return math.hypot(
            *(float(_norm_of(values)) for each in held for values in tensors_in(each))
        )

    def admit_new(self) -> None:
        """Weights or groups are about to be trained for the first time."""
        with self._ready():
            for optimizer in self._all_optimizers() if self._has_snapshots else ():
                for name, held in copy_groups(optimizer, Copier()).items():
                    if name not in self._known_groups:
                        self._later_groups.setdefault(name, held)

    def __del__(self) -> None:
        for hook in getattr(self, "_hooks", ()):
            hook.remove()

    def _admit_if_unfrozen(self, *_: object) -> None:
        if any(each.requires_grad for each in self._frozen):
            self.admit_new()

    @contextlib.contextmanager
    def _ready(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad():
            _reshard(self._modules())
            self._track()
            yield

    def _copy_all(self, copier: Copier) -> Snapshot:
        with self._ready():
            optimizers = self._all_optimizers()
            copier.leave_out([*self._tracked.values(), *self._frozen])
            copier.leave_out(group for each in optimizers for group in each.param_groups)
            return Snapshot(
                {name: copier.copy_tensor(each) for name, each in self._tracked.items()},
                {id(each): copier.copy(each._buffers) for each in self._modules() if each._buffers},
                {id(each): copy_optimizer(each, copier) for each in optimizers},
                [copier.copy(each.state_dict()) for each in self._others],
                copier.buffers,
            )

    def _all_optimizers(self) -> list[Any]:
        seen: set[int] = set()
        outer = [*self.optimizers, *self._not_given]
        return [each for one in outer for each in with_nested(unwrapped(one), seen)]

    def _modules(self) -> list[Any]:
        return list({id(each): each for model in self._models for each in model.modules()}.values())

    def _track(self) -> None:
        """Find the weights that training changes. Frozen ones are left out.

        A frozen weight may still be an average of a trained one, as a momentum teacher's is. So
        those of a shape that is trained are tracked too, unless they are the many lower layers.
        """
        groups = [group for each in self._all_optimizers() for group in each.param_groups]
        optimized = {id(each): each for group in groups for each in group["params"]}
        in_models = {id(each): each for model in self._models for each in model.parameters()}
        named = [
            *self._named_tensors,
            *(w for each in self._named_models for w in each.parameters()),
        ]
        # An optimizer's weight that is in no model is a master copy, which needs no gradient.
        trained = {n: w for n, w in optimized.items() if w.requires_grad or n not in in_models}
        trained |= {n: w for n, w in in_models.items() if w.requires_grad}
        shapes = collections.Counter(each.shape for each in trained.values())
        frozen = collections.Counter(w.shape for n, w in in_models.items() if n not in trained)
        twins = {n: w for n, w in in_models.items() if frozen[w.shape] <= 2 * shapes[w.shape]}
        for name, weight in (trained | twins | {id(each): each for each in named}).items():
            if name not in self._tracked and self._has_snapshots:
                self._later_weights[name] = Copier().copy_tensor(weight)
            self._tracked[name] = weight
        self._frozen = [each for name, each in optimized.items() if name not in self._tracked]


class FirstBuffers:
    """A loop's first snapshot is taken at its first update, which a forward pass has preceded."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._copies = [
            (module, name, _values_in(each).clone())
            for model in models
            for module in model.modules()
            for name, each in module._buffers.items()
            if each is not None
            and each.is_floating_point()
            and not (each.is_meta or torch.nn.parameter.is_lazy(each))
        ]

    def mend(self) -> None:
        """Undo what a first batch of NaNs has done to statistics such as batch norm's."""
        while self._copies:
            module, name, before = self._copies.pop()
            if (buffer := module._buffers.get(name)) is not None:
                now = _values_in(buffer)
                if now.shape == before.shape and now.isnan().any():
                    now.copy_(before)


def _restore_buffers(module: Any, copy: DictCopy) -> None:
    for name, held in copy.items.items():
        current = module._buffers.get(name)
        # A cache that has grown may have its new length noted elsewhere, so a sound one stays.
        is_cache = name in module._non_persistent_buffers_set and current is not None
        has_grown = not isinstance(held, TensorCopy) or held.values.shape != getattr(
            current, "shape", None
        )
        if not (is_cache and has_grown and _values_in(current).isfinite().all()):
            module._buffers[name] = put_back(held, current)


def _reshard(modules: list[Any]) -> None:
    """After a forward pass with no backward, FSDP's root keeps its gathered weights."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    version_2: Any = getattr(fsdp, "FSDPModule", ())
    for module in modules:
        if isinstance(module, version_2):
            module.reshard()
        elif isinstance(module, fsdp.FullyShardedDataParallel) and module._is_root is not None:
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                fsdp._runtime_utils._reshard(module, handle, True)


def _is_in_train_mode(optimizer: Any) -> bool | None:
    mode: bool | None = next((group.get("train_mode") for group in optimizer.param_groups), None)
    return mode if hasattr(optimizer, "train") else None


def _values_in(tensor: Tensor) -> Tensor:
    own = local(tensor).detach()
    return own if own.layout == torch.strided else own._values() if own.is_sparse else own.values()


def _norm_of(weight: Tensor) -> Tensor:
    own = _values_in(weight)
    if not (own.is_floating_point() or own.is_complex()) or hasattr(own, "__tensor_flatten__"):
        return torch.zeros(())
    norm: Tensor = torch.linalg.vector_norm(own if own.element_size() >= 4 else own.float())
    return norm


def _read_together(scalars: dict[int, Tensor]) -> dict[int, float]:
    """With one wait for each device."""
    values: dict[int, float] = {}
    for device in {each.device for each in scalars.values()}:
        own = {name: each.float() for name, each in scalars.items() if each.device == device}
        values.update(zip(own, torch.stack(list(own.values())).tolist(), strict=True))
    return values
