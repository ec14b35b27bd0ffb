"""Keeping track of optimizers' parameter groups, which a load replaces and a program may add to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline._core import ControllerHandle
from paceline._driver.driver import Driver
from paceline._driver.groups import GroupRates
from paceline._driver.plans import Plan, RunInfo
from paceline._driver.resume import HostState
from paceline._driver.session import Session
from paceline._driver.tuned import tuned_of
from paceline._support.text import list_names
from paceline.torch._host import TorchHost
from paceline.torch._optimizers import finds_its_own_rate, has_trained, innermost
from paceline.torch._record import TorchGroup, record_of, set_record


class Groups:
    """The groups of one scheduler's optimizers. It writes nothing to them: a `GroupWriter` does."""

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        run: RunInfo,
        schedules: Mapping[int, Plan] | None,
        extra: Mapping[str, Plan] | None,
        plan: Plan | None,
    ) -> None:
        self.optimizers = _checked_optimizers(optimizer)
        records = [record_of(optimizer) for optimizer in self.innermost_optimizers()]
        # Whether an earlier scheduler has written these rates, so that they are no checkpoint's.
        self.were_driven = all(record.writers_patches is not None for record in records)
        self.groups = [group for record in records for group in record.groups]
        self.match_to_optimizers()
        self.rates = GroupRates(self.groups, run, schedules, extra, plan)

    def innermost_optimizers(self) -> list[Optimizer]:
        return [innermost(optimizer) for optimizer in self.optimizers]

    def start_session(self, driver: Driver, host: TorchHost, known: HostState) -> Session:
        """As `Driver.start`, and with the groups' own part of any state that it resumes from."""
        host.optimizers = self.optimizers
        self.rates.build_schedules()
        session = driver.start(host, self.rates.run, known)
        if session.resumed_from is not None:
            self.rates.load(session.resumed_from)
        tuned = tuned_of(session.controller)
        if tuned is not None and tuned.is_trial:
            tuned.group_rates = self.rates.peaks_under(tuned.peak)
        is_searching = ControllerHandle(session.controller).is_searching
        if is_searching and any(map(finds_its_own_rate, self.optimizers)):
            raise ValueError(
                "this optimizer finds its own rate, and auto would multiply that by another. Give "
                'it a schedule that peaks at its own lr: "cosine(lr, 0, total)"'
            )
        return session

    def check_plan(self, driver: Driver, rate_argument: float | None = None) -> None:
        """Refuse a plan whose peak would go to another group than it is meant for.

        `rate_argument` is the trainer's argument for the rate, if it has one.
        """
        self.rates.check_peak(driver.controller, self.names_used(driver), rate_argument)
        # A loaded optimizer shows the rates that it last had. Its run was checked as it began.
        if not any(map(has_trained, self.innermost_optimizers())):
            self.rates.check_tuned_rates()

    def names_used(self, driver: Driver) -> set[str]:
        """The run's names that the plan or one of the other schedules uses."""
        return {*driver.names_used, *self.rates.names_used}

    def match_to_optimizers(self) -> None:
        """Make `groups` those that the optimizers have now.

        A known group is recognised by its dict or by its first weight, since loading an optimizer
        replaces the dicts, and DeepSpeed replaces the weights.
        """
        by_dict = {id(known.group): known for known in self.groups}
        by_weight = {
            id(known.first_weight): known for known in self.groups if known.first_weight is not None
        }
        matched: list[TorchGroup] = []
        for optimizer in self.optimizers:
            inner = innermost(optimizer)
            own_groups = []
            for group in optimizer.param_groups:
                first_weight = next(iter(group["params"]), None)
                known = by_dict.get(id(group)) or by_weight.get(id(first_weight))
                known = known or TorchGroup(group, inner)
                known.move_to(group)
                own_groups.append(known)
            set_record(inner, dataclasses.replace(record_of(inner), groups=tuple(own_groups)))
            matched += own_groups
            _give_each_its_own_rate_tensor(optimizer, matched)
        self.groups[:] = matched  # `rates` has the same list.


def _checked_optimizers(given: Any) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        kinds = list_names(type(optimizer).__name__ for optimizer in optimizers)
        raise TypeError(f"optimizer must be an Optimizer or a list of them, got {kinds}")
    return optimizers


def _give_each_its_own_rate_tensor(optimizer: Optimizer, groups: list[TorchGroup]) -> None:
    """A default tensor rate is one object, shared by the groups that do not name their own."""
    taken = {id(group.rate_tensor) for group in groups if group.rate_tensor is not None}
    for group in groups:
        rate = group.group["lr"]
        if group.rate_tensor is None and isinstance(rate, Tensor):
            group.rate_tensor = rate.clone() if id(rate) in taken else rate
            taken.add(id(rate))
    defaults = getattr(optimizer, "defaults", None) or {}
    if id(defaults.get("lr")) in taken:
        defaults["lr"] = defaults["lr"].clone()
