"""`TorchState`: all that training changes on one rank, for each of the adapters built on torch."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline._state.copies import Copy, GraphCopy, StateCopy, is_stateful, restored
from paceline._state.objects import Walker
from paceline._state.random_state import RandomState
from paceline._state.training_state import Scope
from paceline._state.weights import by_id
from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.torch import _internals
from paceline.torch._optimizers import (
    is_optimizer,
    weights_in,
    with_nested,
    without_trainers_wrappers,
)
from paceline.torch._ranks import TorchRanks
from paceline.torch._state import modules
from paceline.torch._state.host_memory import HostMemory
from paceline.torch._state.norms import WeightsNorm
from paceline.torch._state.optimizer_copies import (
    GroupCopies,
    OptimizerCopy,
    copy_groups,
    copy_optimizer,
    expect_state,
    restore_optimizer,
)
from paceline.torch._state.policies import ObjectPolicy, StatePolicy, TrainerParts
from paceline.torch._state.replicas import Part, Replicas
from paceline.torch._state.tensor_copies import Copier, Storage, copy_at_once
from paceline.torch._state.weights import WeightsById, changing_weights, weights_of

OptimizerCopies = weakref.WeakKeyDictionary[Optimizer, OptimizerCopy]


class _WeightSettings(NamedTuple):
    weight: Tensor
    device: torch.device
    dtype: torch.dtype
    requires_grad: bool
    gradient: Copy


class _Surroundings(NamedTuple):
    """What `Scope.ALL` has besides `Scope.LEARNED`."""

    attributes: GraphCopy
    module_kinds: list[modules.ModuleKind]
    weight_settings: list[_WeightSettings]
    random_state: RandomState


class _Copies(NamedTuple):
    weights: dict[int, Copy]  # By each one's id.
    buffers: list[tuple[Module, dict[str, GraphCopy]]]
    declared: modules.DeclaredCopies
    optimizers: OptimizerCopies
    others: list[StateCopy]
    surroundings: _Surroundings | None


class Snapshot(NamedTuple):
    """An `AnySnapshot`."""

    copies: _Copies
    storage: Storage
    nbytes: int
    norm: Tensor
    flaw: Tensor | float
    is_split: bool


class TorchState:
    """A `TrainingState`. It restores each tensor in place."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        models: Sequence[Module],
        also: Sequence[object] = (),
        scaler: "torch.amp.GradScaler | None" = None,
        trainer: TrainerParts | None = None,
        on_restore: Sequence[Callable[[], None]] = (),
        ranks: Callable[[], TorchRanks | None] = lambda: None,
    ) -> None:
        """`also` is as `Snapshots.also`. All of its modules' weights are copied, frozen or not."""
        _check_also(also)
        self._given_optimizers = optimizers
        self._named_models = [item for item in also if isinstance(item, Module)]
        self._named_tensors = [item for item in also if isinstance(item, Tensor)]
        self._others = [item for item in also if is_stateful(item) and not isinstance(item, Module)]
        self._models = modules.outermost([*models, *self._named_models])
        self._own_models = models
        self._scaler = scaler
        self._first_scaler_state = None if scaler is None else scaler.state_dict()
        self._trainer = trainer
        self._on_restore = on_restore
        self._memory = HostMemory()

        self._ranks = ranks
        self._replicas: Replicas | None = None  # None until the ranks have been compared.

        self._weights: WeightsById = {}  # Those that snapshots hold. None is ever removed.
        self._frozen: list[Tensor] = []  # Those of an optimizer's that may yet be trained.
        self._norm = WeightsNorm(self._models)

        # What training began to change after a snapshot was taken, as it was until then.
        self._has_snapshots = False
        self._later_weights: dict[int, Copy] = {}
        self._later_groups: GroupCopies = {}
        self._later_optimizers = OptimizerCopies()
        self._copied_groups: set[int] = set()

        # A hook on all optimizers copies an unfrozen weight, or a new optimizer, before its update.
        self._patches = Patches()
        self._is_watching = False
        self._checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def capture(
        self,
        scope: Scope,
        reuse: Snapshot | None = None,
        most_bytes: float = math.inf,
        *,
        split: bool = False,
    ) -> Snapshot:
        copier = self._new_copier(split)
        with self._at_rest() as optimizers:
            copies = self._copy(scope, copier, optimizers)
            # These make collectives, so they come before one rank can run out of memory.
            norm = torch.zeros((), device="cpu")  # Only the guard asks for it.
            if scope is Scope.LEARNED:
                norm = self._norm.on_device(self._weights, copier.replicas)
            flaw = norm.isnan()
            if copier.replicas is not None:
                for differs in copier.replicas.differ(copier.split_tensors):
                    flaw |= differs.to(flaw.device)
            storage = copier.finish(None if reuse is None else reuse.storage, most_bytes)
        for copy in copies.optimizers.values():
            self._copied_groups.update(copy.groups)
        if self._frozen or (not self._has_snapshots and self._ids_of_weights_without_optimizer()):
            self._watch_updates()
        self._has_snapshots = True
        return Snapshot(
            copies,
            storage,
            copier.nbytes,
            norm,
            flaw=float(flaw) if flaw.is_cpu else flaw,
            is_split=bool(copier.split_tensors),
        )

    def nbytes(self, scope: Scope, *, split: bool = False) -> int:
        return self._plan_copy(scope, split).nbytes

    def expected_nbytes(self) -> int:
        copier = self._plan_copy(Scope.LEARNED, split=True)
        with self._at_rest() as optimizers:
            for optimizer in optimizers:
                expect_state(optimizer, copier)
        return copier.nbytes

    def compare_ranks(self) -> None:
        ranks = self._ranks()
        if ranks is None:
            return
        with self._at_rest() as optimizers:
            if self._replicas is None:
                self._replicas = Replicas(self._weights.values(), optimizers, ranks)
            self._replicas.forget_differing(self._plan_copy(Scope.LEARNED, True).split_tensors)

    def restore(self, snapshot: Snapshot) -> None:
        copies = snapshot.copies
        with self._at_rest():
            if copies.surroundings is None:
                self._restore_learned(copies)
                self._prepare_next_update()
            else:
                self._restore_objects(copies.surroundings)
                self._restore_learned(copies)
                copies.surroundings.random_state.restore()
        for listener in self._on_restore:
            listener()

    def norm(self) -> float:
        with self._at_rest():
            return self._norm.read(self._weights)

    def release_memory(self) -> None:
        _internals.empty_pinned_cache()

    def close(self) -> None:
        self._has_snapshots = False
        self._patches.undo()

    # Copying.

    def _new_copier(self, split: bool) -> Copier:
        return Copier(self._memory, self._replicas if split else None)

    def _plan_copy(self, scope: Scope, split: bool) -> Copier:
        copier = self._new_copier(split)
        with self._at_rest() as optimizers:
            self._copy(scope, copier, optimizers)
        return copier

    def _copy(self, scope: Scope, copier: Copier, optimizers: Sequence[Optimizer]) -> _Copies:
        # A branch runs the program's own code, which may merge LoRA into the frozen weights.
        may_change_frozen = self._trainer is None or self._trainer.changes_frozen_weights
        if scope is Scope.ALL and may_change_frozen:
            self._add_frozen_weights()
        walker = Walker(leave_out=[*self._weights.values(), *self._frozen])
        # This comes first, so that a value which is an attribute too gets its very object back.
        surroundings = None
        if scope is Scope.ALL:
            surroundings = self._copy_surroundings(optimizers, walker, copier)
        walker.leave_out(group for optimizer in optimizers for group in optimizer.param_groups)

        weights = {}
        for key, weight in self._weights.items():
            copier.part = Part(key, is_optimizer_state=False)
            weights[key] = copier.copy(weight)
        copier.part = None
        buffers = [
            (module, modules.copy_buffers(module, walker, copier))
            for module in modules.all_modules(self._models)
        ]
        declared = modules.copy_declared_state(self._models, walker, copier)
        optimizer_copies = OptimizerCopies()
        for optimizer in optimizers:
            optimizer_copies[optimizer] = copy_optimizer(optimizer, walker, copier)
        policy = StatePolicy(copier)
        others = [
            StateCopy(other, walker.copy(other.state_dict(), policy)) for other in self._others
        ]
        return _Copies(weights, buffers, declared, optimizer_copies, others, surroundings)

    def _copy_surroundings(
        self, optimizers: Sequence[Optimizer], walker: Walker, copier: Copier
    ) -> _Surroundings:
        roots: list[object] = [*self._models, *optimizers, self._scaler]
        if self._trainer is not None:
            roots += self._trainer.roots
        attributes = walker.copy(tuple(roots), ObjectPolicy(copier, roots, self._trainer))
        weight_settings = []
        for weight in (by_id(weights_in(optimizers)) | weights_of(self._models)).values():
            gradient = walker.copy(weight.grad, StatePolicy(copier))
            weight_settings.append(
                _WeightSettings(weight, weight.device, weight.dtype, weight.requires_grad, gradient)
            )
        kinds = [modules.ModuleKind(module) for module in modules.all_modules(self._models)]
        return _Surroundings(attributes, kinds, weight_settings, RandomState())

    # Restoring.

    def _restore_objects(self, surroundings: _Surroundings) -> None:
        groups_weights = [(opt, by_id(weights_in([opt]))) for opt in self._optimizers()]
        for kind in surroundings.module_kinds:
            kind.restore()
        surroundings.attributes.restore(None)
        _restore_weight_settings(surroundings.weight_settings)
        # That has removed any group that was added, and `state_dict` would fail on its state.
        for optimizer, weights in groups_weights:
            for key in weights.keys() - by_id(weights_in([optimizer])).keys():
                getattr(optimizer, "state", {}).pop(weights[key], None)

    def _restore_learned(self, copies: _Copies) -> None:
        optimizers = self._optimizers()
        modes = [_is_in_train_mode(optimizer) for optimizer in optimizers]
        # This goes through a module's own loading code, so the exact copies come after it.
        modules.restore_declared_state(copies.declared)
        for key, copy in (self._later_weights | copies.weights).items():
            copy.restore(self._weights[key])
        for module, buffers in copies.buffers:
            modules.restore_buffers(module, buffers)
        for optimizer in optimizers:
            saved = copies.optimizers.get(optimizer) or self._later_optimizers.get(optimizer)
            restore_optimizer(optimizer, saved or OptimizerCopy({}, {}, {}), self._later_groups)
        for other in copies.others:
            other.restore(None)
        for optimizer, mode in zip(optimizers, modes, strict=True):
            _set_train_mode(optimizer, mode)

    def _prepare_next_update(self) -> None:
        """After a rollback, the gradients may be NaN, and each NaN has halved the loss scale."""
        for weight in self._weights.values():
            if weight.grad is not None:
                weight.grad.zero_()
        if self._scaler is not None and self._first_scaler_state:
            self._scaler.load_state_dict(self._first_scaler_state)

    # Finding what training changes.

    def admit_new_weights(self) -> None:
        """Copy the weights and the groups that are about to be trained for the first time."""
        if not self._has_snapshots:
            return
        with self._at_rest() as optimizers:
            copier = Copier()
            for optimizer in optimizers:
                for key, copy in copy_groups(optimizer, Walker(), copier).items():
                    if key not in self._copied_groups:
                        self._later_groups.setdefault(key, copy)
            copier.finish()

    @contextlib.contextmanager
    def _at_rest(self) -> Iterator[list[Optimizer]]:
        """In this block the weights are sharded, can be written to, and are all in `_weights`.

        It gives all the optimizers.
        """
        # Leaving inference mode turns gradients on, so it comes first.
        is_inference = torch.is_inference_mode_enabled()
        leave_inference = torch.inference_mode(False) if is_inference else contextlib.nullcontext()
        with leave_inference, torch.no_grad():
            _internals.reshard(modules.all_modules(self._models))
            optimizers = self._optimizers()
            self._find_weights(optimizers)
            yield optimizers

    def _find_weights(self, optimizers: Sequence[Optimizer]) -> None:
        weights = changing_weights(optimizers, self._models)
        weights |= by_id(self._named_tensors) | weights_of(self._named_models)
        for key, weight in weights.items():
            if self._has_snapshots and key not in self._weights:
                self._later_weights[key] = copy_at_once(weight)
            self._weights[key] = weight
        self._frozen = [w for w in weights_in(optimizers) if id(w) not in self._weights]

    def _add_frozen_weights(self) -> None:
        weights = weights_of(self._models).values()
        self._weights |= by_id(weight for weight in weights if not weight.is_meta)
        self._frozen = [weight for weight in self._frozen if id(weight) not in self._weights]

    def _optimizers(self) -> list[Optimizer]:
        outer = [*self._given_optimizers, *self._later_optimizers]
        return with_nested(map(without_trainers_wrappers, outer))

    def _ids_of_weights_without_optimizer(self) -> set[int]:
        """Some other optimizer trains them, as a GAN's second does. No weight names its own."""
        known = [*self._optimizers(), *filter(is_optimizer, self._others)]
        trained = {key for key, w in weights_of(self._own_models).items() if w.requires_grad}
        return trained - by_id(weights_in(known)).keys()

    def _watch_updates(self) -> None:
        if self._is_watching:
            return
        self._is_watching = True
        hook = torch.compiler.disable(weakly(self._before_any_update))
        self._patches.on_undo(register_optimizer_step_pre_hook(hook).remove)

    def _before_any_update(self, optimizer: Optimizer, *_: object) -> None:
        """torch calls this before the step of every optimizer in the process."""
        if any(weight.requires_grad for weight in self._frozen):
            self.admit_new_weights()
        if optimizer in self._checked_optimizers:
            return
        self._checked_optimizers.add(optimizer)
        if self._ids_of_weights_without_optimizer() & by_id(weights_in([optimizer])).keys():
            with self._at_rest():
                walker = Walker(leave_out=[*weights_in([optimizer]), *optimizer.param_groups])
                copier = Copier()
                for part in with_nested([optimizer]):
                    self._later_optimizers[part] = copy_optimizer(part, walker, copier)
                copier.finish()
                self._find_weights(self._optimizers())


def _check_also(also: Sequence[object]) -> None:
    for item in also:
        if not (isinstance(item, Tensor) or is_stateful(item)):
            raise TypeError(
                "Snapshots: each of also must be a module or a tensor, or have state_dict and "
                f"load_state_dict, got {type(item).__name__}"
            )


def _restore_weight_settings(all_settings: Sequence[_WeightSettings]) -> None:
    for settings in all_settings:
        weight = settings.weight
        # A trainer may cast or move a model in place.
        if (weight.device, weight.dtype) != (settings.device, settings.dtype):
            weight.grad = None
            weight.data = weight.data.to(settings.device, settings.dtype)
        weight.requires_grad_(settings.requires_grad)
        weight.grad = restored(settings.gradient, weight.grad)


def _is_in_train_mode(optimizer: Optimizer) -> bool | None:
    """Schedule-Free keeps other weights in the model for evaluating than for training."""
    if not (hasattr(optimizer, "train") and optimizer.param_groups):
        return None
    mode: bool | None = optimizer.param_groups[0].get("train_mode")
    return mode


def _set_train_mode(optimizer: Optimizer, mode: bool | None) -> None:
    if mode is not None and mode != _is_in_train_mode(optimizer):
        getattr(optimizer, "train" if mode else "eval")()
