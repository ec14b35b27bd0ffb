"""What a loop's scheduler checks and begins just before the optimizer's first update."""

import torch

from paceline._core import ControllerHandle
from paceline._driver.diagnostics import refuse_other_schedule
from paceline._driver.plans import has_constant_schedule
from paceline._driver.session import Session
from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.torch import _internals
from paceline.torch._groups import Groups
from paceline.torch._host import LoopHost
from paceline.torch._optimizers import hookable, looks_loaded, updates_made
from paceline.torch._state.modules import BeforeFirstBatch


class FirstUpdate:
    """Until it comes, the model, the optimizers and the scheduler may be loaded, in any order.

    So the scheduler makes a new one after each load.
    """

    def __init__(
        self,
        session: Session,
        host: LoopHost,
        groups: Groups,
        *,
        has_plan: bool,
        start_step_was_set: bool,
        rates_were_loaded: bool,
    ) -> None:
        self._session = session
        self._optimizers = groups.innermost_optimizers()
        self._has_plan = has_plan
        self._has_begun = False
        self._was_optimizer_loaded_alone = not start_step_was_set and (
            rates_were_loaded or any(map(looks_loaded, self._optimizers))
        )
        handle = ControllerHandle(session.controller)
        self._before_first_batch = BeforeFirstBatch(host.models) if handle.rolls_back else None

        self.hooks = Patches()
        if session.is_guarded or handle.is_searching or self._would_restart_plan():
            begin = torch.compiler.disable(weakly(self.begin))
            for optimizer in hookable(groups.optimizers):
                self.hooks.on_undo(optimizer.register_step_pre_hook(begin).remove)

    def begin(self, *_: object) -> None:
        """The optimizer's hook calls it, or else the scheduler's first `step` does."""
        if self._has_begun:
            return
        if self._would_restart_plan():
            done = updates_made(self._optimizers[0]) or "the number of updates done"
            raise ValueError(
                "the optimizer was loaded from a checkpoint and this scheduler was not, so the "
                "plan would start again. Load the scheduler's state too, or set "
                f"scheduler.last_epoch to {done} to join the run, or to 0 to start afresh"
            )
        if not self._has_plan and any(map(_internals.has_torch_scheduler, self._optimizers)):
            refuse_other_schedule("the optimizer's other scheduler")
        if self._before_first_batch is not None:
            self._before_first_batch.undo_nans()
            self._before_first_batch = None
        self._session.begin()
        self._has_begun = True

    def _would_restart_plan(self) -> bool:
        controller = self._session.controller
        if not self._was_optimizer_loaded_alone or controller.step:
            return False
        return not has_constant_schedule(controller)
