"""What a loop's scheduler checks and begins just before the optimizer's first update."""

from typing import Any

import torch

from paceline._core import ControllerHandle
from paceline._driver import Driver
from paceline._driver.diagnostics import refuse_other_schedule
from paceline._support.weak import weakly
from paceline.torch._groups import Groups
from paceline.torch._host import LoopHost
from paceline.torch._optimizers import hookable, looks_loaded, updates_made
from paceline.torch._weights import FirstBuffers


class FirstUpdate:
    """Until it comes, the model, the optimizers and the scheduler may be loaded, in any order."""

    def __init__(self, host: LoopHost, *, has_plan: bool) -> None:
        self._host, self._has_plan = host, has_plan
        self._hooks: list[Any] = []
        self.is_placed = False  # Whether the program has said where the run is.
        self.rates_were_loaded = False

    def expect(self, driver: Driver, groups: Groups) -> None:
        self._driver, self._groups, self._has_begun = driver, groups, False
        self.remove_hooks()
        self._looks_loaded = not self.is_placed and any(map(looks_loaded, groups.innermost()))
        handle = ControllerHandle(driver.controller)
        self._buffers = FirstBuffers(self._host.models if handle.rolls_back else [])
        is_guarded = handle.rolls_back or handle.is_searching or handle.watches_for_trouble
        if is_guarded or self._has_lost_its_place():
            begin = torch.compiler.disable(weakly(self.begin))
            optimizers = [each for one in groups.optimizers for each in hookable(one)]
            self._hooks = [each.register_step_pre_hook(begin) for each in optimizers]

    def begin(self, *_: object) -> None:
        """The optimizer's hook calls it, or else the scheduler's first `step` does."""
        if self._has_begun:
            return
        optimizers = self._groups.innermost()
        if self._has_lost_its_place():
            done = updates_made(optimizers[0]) or "the number of updates done"
            raise ValueError(
                "the optimizer was loaded from a checkpoint and this scheduler was not, so the "
                "plan would start again. Load the scheduler's state too, or set "
                f"scheduler.last_epoch to {done} to join the run, or to 0 to start afresh"
            )
        if not self._has_plan and any(hasattr(o.step, "_wrapped_by_lr_sched") for o in optimizers):
            refuse_other_schedule("the optimizer's other scheduler")
        self._buffers.mend()
        self._driver.begin()
        self._has_begun = True

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _has_lost_its_place(self) -> bool:
        controller = self._driver.controller
        if self.is_placed or controller.step or repr(controller).startswith("Controller(constant("):
            return False
        return self.rates_were_loaded or self._looks_loaded
