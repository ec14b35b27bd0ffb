"""Having a session's compiled step write the groups' rates, through loads and added groups."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from paceline._core import RateWriter
from paceline._driver.diagnostics import warn_of_external_write
from paceline._driver.extra_keys import Group
from paceline._driver.own_rate import is_same_rate
from paceline._driver.session import Session
from paceline._support.patches import Patches
from paceline._support.weak import weakly
from paceline.torch import _internals
from paceline.torch._drops import DropsNonFinite
from paceline.torch._groups import Groups
from paceline.torch._host import TorchHost
from paceline.torch._record import TorchGroup, record_of, set_record


class _Overwritten(NamedTuple):
    """A group whose "lr" is not the object that was last written to it."""

    known: TorchGroup
    group: Group
    last_rate: float


class GroupWriter:
    """It takes the optimizers over from any earlier writer, until `close` or until it is freed.

    For as long as it has them, it also has their updates dropped if the session asks for that.
    """

    def __init__(
        self,
        groups: Groups,
        host: TorchHost,
        session: Session,
        *,
        expects_other_writes: bool = False,
        on_load: Callable[[bool], None] | None = None,
    ) -> None:
        """
        Args:
            expects_other_writes: For a trainer that is known to write the rates too, to no effect.
            on_load: Called when an optimizer has been loaded, with whether that changed a rate.
        """
        self.groups = groups
        self._host = host
        self._session = session
        self._on_load = on_load
        self._warns_of_other_writes = not expects_other_writes
        self._patches = Patches()
        self._rate_writer = self._new_rate_writer()
        host.optimizers = groups.optimizers
        self._hook_optimizers()
        self.drops = DropsNonFinite(host, session, self._patches) if session.drops_updates else None
        self.write_for(session)

    def write_for(self, session: Session) -> None:
        """The rates are this session's from now on."""
        self._session = session
        if self.drops is not None:
            self.drops.report_to(session)
        self._install_rate_writer()
        session.stepper.write()

    def after_scaled_update(self) -> None:
        """A gradient scaler may have skipped the optimizer's step, and with it the hooks."""
        if self.drops is not None:
            self.drops.statistics.put_back_if_ruined()

    def expect_other_writes(self) -> None:
        """From now on, a rate that something else has written draws no warning."""
        self._warns_of_other_writes = False

    def close(self) -> None:
        """Training is over, and the trainer may load and write the groups as it likes."""
        self.expect_other_writes()
        self._patches.undo()

    @property
    def written_rates(self) -> list[float]:
        """Each group's, as it was last written."""
        return self._rate_writer.rates

    def current_rates(self) -> list[float]:
        """Each group's, after any change that the program has made to the plan or the groups."""
        self._write()
        return self._rate_writer.rates

    def state_dict(self) -> dict[str, Any]:
        groups_state = self.groups.rates.state(self.current_rates())
        return self._session.state_dict() | groups_state

    def _write(self) -> None:
        self._session.stepper.write()

    def _hook_optimizers(self) -> None:
        for optimizer in self.groups.innermost_optimizers():
            record = record_of(optimizer)
            earlier = None if record.writers_patches is None else record.writers_patches()
            if earlier is not None and earlier is not self._patches:
                earlier.undo()
            own = weakref.ref(self._patches)
            set_record(optimizer, dataclasses.replace(record, writers_patches=own))
            if _internals.takes_hooks(optimizer):
                hook = optimizer.register_load_state_dict_post_hook(weakly(self._after_load))
                self._patches.on_undo(hook.remove)
            if hasattr(optimizer, "add_param_group"):
                _internals.after_add_param_group(optimizer, weakly(self._write), self._patches)

    def _after_load(self, _optimizer: object) -> None:
        if self._on_load is not None:
            optimizers = self.groups.optimizers
            loaded = [float(g["lr"]) for optimizer in optimizers for g in optimizer.param_groups]
            self._on_load(not all(map(is_same_rate, loaded, self.written_rates)))
        self._write()

    def _install_rate_writer(self) -> None:
        self._rate_writer = self._new_rate_writer()
        self._session.stepper.write_with(self._rate_writer, weakly(self._catch_up))

    def _new_rate_writer(self) -> RateWriter:
        groups = self.groups.groups
        extras = []
        for extra, index in self.groups.rates.extras():
            known = groups[index]
            value = extra.value_in(known.group)
            if isinstance(value, Tensor):
                known.key_tensors.setdefault((extra.key, extra.position), value)
            tensor = known.key_tensors.get((extra.key, extra.position))
            extras.append((known.group, extra.key, extra.position, extra.schedule, tensor))
        rows = [
            (known.group, known.ratio or 0.0, known.schedule, known.rate_tensor) for known in groups
        ]
        return RateWriter(self.groups.optimizers, rows, extras)

    def _catch_up(self) -> None:
        """The compiled step calls this when the groups are not as it left them."""
        groups = self.groups
        earlier_groups = list(groups.groups)
        last_rates = self.written_rates
        overwritten = [
            _Overwritten(earlier_groups[index], earlier_groups[index].group, last_rates[index])
            for index in self._rate_writer.overwritten()
        ]
        groups.match_to_optimizers()
        groups.rates.admit_new_groups(self._session.controller.rate)
        self._install_rate_writer()
        if not set(groups.groups) <= set(earlier_groups):
            self._host.admit_new_weights()
        for write in overwritten:
            self._answer_other_write(write)

    def _answer_other_write(self, write: _Overwritten) -> None:
        known = write.known
        if known.group is not write.group:  # The optimizer was loaded.
            return
        if known.rate_tensor is None and is_same_rate(float(known.group["lr"]), write.last_rate):
            return
        controller = self._session.controller
        if self.groups.rates.adopt_callbacks_rate(known, controller.rate):
            self._install_rate_writer()
        elif self._warns_of_other_writes:
            self._warns_of_other_writes = False
            warn_of_external_write(controller.step)
