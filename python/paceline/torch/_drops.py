"""Dropping each update whose gradient is not finite, before it lands and with no read of a device.

A fused optimizer is given a flag, and then changes nothing. Any other gets gradients of 0, so only
its momentum and its weight decay move the weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Optimizer

from paceline._driver.session import Session
from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.torch import _internals
from paceline.torch._drop_tally import DropTally
from paceline.torch._gradients import Gradients
from paceline.torch._host import TorchHost
from paceline.torch._optimizers import hookable, weights_in
from paceline.torch._ranks import flag_on_any_shard
from paceline.torch._running_statistics import RunningStatistics

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class DropsNonFinite:
    def __init__(self, host: TorchHost, session: Session, patches: Patches) -> None:
        """Make it before `Skips`, whose hook must see a scaler's own flag again."""
        self.statistics = RunningStatistics(host.models)
        self._host = host
        self._session = session
        self._tally = DropTally(session.controller)
        # These are by each optimizer's id, and last for one of its steps.
        self._flags: dict[int, Tensor | bool] = {}
        self._scalers_flags: dict[int, Tensor | None] = {}  # Which ours stand in for.

        host.on_restore(weakly(self.statistics.copy_again), patches)
        before = torch.compiler.disable(weakly(self._before_step))
        after = torch.compiler.disable(weakly(self._after_step))
        for optimizer in hookable(host.optimizers):
            if not isinstance(optimizer, LBFGS):  # Its line search expects to meet such points.
                patches.on_undo(optimizer.register_step_pre_hook(before).remove)
                patches.on_undo(optimizer.register_step_post_hook(after).remove)

    def report_to(self, session: Session) -> None:
        self._session = session
        self._tally = DropTally(session.controller)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        """`args` begins with the optimizer. A closure, as Lightning's, makes the gradients."""
        if callable(kwargs.get("closure")):
            return args, {
                **kwargs,
                "closure": self._followed_by_check(optimizer, kwargs["closure"]),
            }
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed_by_check(optimizer, args[1]), *args[2:]), kwargs
        self._check(optimizer)
        return None

    def _followed_by_check(
        self, optimizer: Optimizer, closure: Callable[..., object]
    ) -> Callable[..., object]:
        def closure_then_check(*args: object, **kwargs: object) -> object:
            result = closure(*args, **kwargs)
            self._check(optimizer)
            return result

        return closure_then_check

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _check(self, optimizer: Optimizer) -> None:
        key = id(optimizer)
        self._take_flag_back(optimizer)  # An error may have ended its last step.
        self.statistics.put_back_if_ruined()
        weights = list(weights_in([optimizer]))
        if not weights:
            return
        gradients = Gradients(weights)
        flag = gradients.are_non_finite(weights[0].device)
        ranks = self._host.ranks()
        if ranks is not None:
            flag = flag_on_any_shard(flag, weights, ranks)
        if flag.is_cpu and not flag:
            self._flags.setdefault(key, False)
            return
        if _obeys_flag(optimizer, weights):
            flag = self._lend_flag(optimizer, flag)
        else:
            gradients.zero_if(flag)
        earlier = self._flags.get(key, False)  # A step may call its closure twice.
        self._flags[key] = flag if earlier is False else flag | earlier

    def _lend_flag(self, optimizer: Optimizer, flag: Tensor) -> Tensor:
        """Returns whether this drops an update that no gradient scaler skips."""
        scalers_flag: Tensor | None = getattr(optimizer, "found_inf", None)
        self._scalers_flags[id(optimizer)] = scalers_flag
        if scalers_flag is None:
            vars(optimizer)["found_inf"] = flag.float()
            return flag
        is_skipped = scalers_flag.to(flag.device).reshape(()) > 0
        vars(optimizer)["found_inf"] = (flag | is_skipped).float()
        return flag & ~is_skipped

    def _take_flag_back(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._scalers_flags:
            return
        scalers_flag = self._scalers_flags.pop(id(optimizer))
        if scalers_flag is None:
            vars(optimizer).pop("found_inf", None)
        else:
            vars(optimizer)["found_inf"] = scalers_flag

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._take_flag_back(optimizer)
        flag = self._flags.pop(id(optimizer), None)
        if flag is None:  # A subclass's step has called its base class's, which was counted.
            return
        self._tally.add(id(optimizer), flag, self._session.stepper)


def _obeys_flag(optimizer: Optimizer, weights: Sequence[Tensor]) -> bool:
    if not _internals.takes_found_inf(optimizer):
        return False
    if not isinstance(optimizer, SGD) or not any(g["momentum"] for g in optimizer.param_groups):
        return True
    # If fused SGD skips a weight's first update, its momentum is left as uninitialised memory.
    return all(optimizer.state.get(weight) for weight in weights if weight.grad is not None)
