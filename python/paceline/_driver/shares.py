"""Which rate each of an optimizer's groups gets, and what a resume keeps of that."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paceline._core import Schedule
from paceline._driver import stored
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.other_keys import Extra, Group, read_extra
from paceline._driver.plans import Plan, Run, to_schedule
from paceline._support.arguments import whole, within

_NUMBER = float, int
_ROW = _NUMBER, _NUMBER, _NUMBER, (*_NUMBER, type(None))
_OLD_RATIO, _OLD_DECAY = "paceline_ratio", "initial_weight_decay"  # In format version 1's groups.


class Share(list[Any]):
    """[group, ratio, the rate last written] for the core's `write_rates`, and the rest."""

    def __init__(self, group: Group, initial: object) -> None:
        super().__init__([group, None, None])
        self.initial = within("each group's lr", initial, 0)
        self.decay: float | None = None  # The weight decay that it was built with.

    def move_to(self, group: Group) -> None:
        """The same group, perhaps as it was loaded from a checkpoint."""
        if self[0] is not group:
            self[0], self[2] = group, None
        if _OLD_RATIO in group:
            self[1] = float(group.pop(_OLD_RATIO))
        self.decay = group.pop(_OLD_DECAY, self.decay)


class Shares:
    """The group that started with the largest rate is the reference, and has the ratio 1.

    The host keeps the list `of_groups` in step with its optimizers, and writes the rates.
    """

    has_company = False  # Whether the host is known to write the rates too, to no effect.
    derives_new_groups = False  # Whether a callback works their rates out from the current one.

    def __init__(
        self, driver: Driver, of_groups: Sequence[Share], run: Run, options: Mapping[str, Any]
    ) -> None:
        self._driver, self.of_groups, self._run = driver, of_groups, run
        self._plans: dict[int, Plan] = {
            whole("schedules: each group's index", index, 0, len(of_groups) - 1): plan
            for index, plan in (options.get("schedules") or {}).items()
        }
        self._extra_plans: Mapping[str, Plan] = options.get("extra") or {}
        self._own: dict[int, Schedule] = {}  # By the id of the group's share.
        self._extras: list[Extra] = []
        self.set_initial_rates([])

    @property
    def are_plain(self) -> bool:
        """Whether each group gets only the plan's rate times its ratio."""
        return not (self._plans or self._extra_plans)

    @property
    def run(self) -> Run:
        return self._run.with_lr(self.reference)

    def set_initial_rates(self, rates: Sequence[float], reference: float | None = None) -> None:
        """Of the first few groups, where the host knows better than the groups do."""
        for share, rate in zip(self.of_groups, rates, strict=False):
            share.initial = rate
        others = [each.initial for i, each in enumerate(self.of_groups) if i not in self._plans]
        largest = max(others or [each.initial for each in self.of_groups], default=0.0)
        self.reference = largest if reference is None else reference
        for share in self.of_groups:
            share[1:] = self._first_ratio(share), None

    def follow_argument(self, rate: float, saved: Mapping[str, Any] | None) -> None:
        """For a trainer whose checkpoint replaces the groups' rates, even if its `rate` is new."""
        if saved and saved.get("learning_rate"):
            change = rate / saved["learning_rate"]
            self.set_initial_rates([row[0] * change for row in _saved_in(saved)[0]])

    def build_schedules(self) -> None:
        """Those besides the plan. In a group's own, `lr` is that group's rate."""
        pairs = ((self.of_groups[index], plan) for index, plan in self._plans.items())
        self._own = {id(s): to_schedule(plan, self._run.with_lr(s.initial)) for s, plan in pairs}
        groups = [share[0] for share in self.of_groups]
        self._extras = [
            read_extra(name, to_schedule(plan, self.run), groups)
            for name, plan in self._extra_plans.items()
        ]

    def rates(self) -> list[float]:
        rate, rate_for = self._driver.controller.rate, self._driver.rate_for
        return [
            float(rate * share[1] if (own := self._own.get(id(share))) is None else rate_for(own))
            for share in self.of_groups
        ]

    def other_values(self) -> Iterator[tuple[Extra, Any, float]]:
        """Each other key that is scheduled, with each share that it applies to, and its value."""
        for extra in self._extras:
            value = extra.schedule(self._driver.controller.step)
            shares = [each for each in self.of_groups if extra.value_in(each[0]) is not None]
            if extra.key == "weight_decay":  # Biases and norms that were given none keep none.
                for share in shares:
                    share.decay = float(share[0][extra.key]) if share.decay is None else share.decay
                shares = [share for share in shares if share.decay] or shares
            yield from ((extra, share, value) for share in shares)

    def admit_new_groups(self) -> None:
        ratio_of = self._derived_ratio if self.derives_new_groups else self._first_ratio
        for share in self.of_groups:
            if share[1] is None:
                share[1] = ratio_of(share)

    def note_other_writer(self, share: Share) -> None:
        if self.derives_new_groups and share is not self.of_groups[0]:
            share[1] = self._derived_ratio(share)
        elif not self.has_company:
            self._driver.note_other_writer()

    def start(self, host: Host, done: int | None, saved: Mapping[str, Any] | None) -> None:
        """As `Driver.start`."""
        self.build_schedules()
        if (saved := self._driver.start(host, self.run, done, saved)) is not None:
            self._load(*_saved_in(saved))

    def state_dict(self) -> dict[str, Any]:
        pairs = zip(self.of_groups, self.rates(), strict=True)
        rows = [[share.initial, share[1], rate, share.decay] for share, rate in pairs]
        own = {"reference_rate": self.reference, "groups": rows, "loss_scale": None}
        return self._driver.state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All or nothing, from a state of the newest version."""
        rows, reference = _saved_in(state)
        # An optimizer that was loaded first showed the plan a later rate than its own `lr`.
        run = self._run.with_lr(self._reference_after(rows, reference))
        self._driver.load_state_dict(state, run)
        self._load(rows, reference)
        self.build_schedules()

    def _load(self, saved: Sequence[Sequence[Any]], reference: float) -> None:
        rows = saved if self._are_as_saved(saved) else []
        self.set_initial_rates([row[0] for row in rows], self._reference_after(saved, reference))
        for share, row in zip(self.of_groups, rows, strict=False):
            share[1], share.decay = float(row[1]), share.decay if row[3] is None else row[3]

    def _reference_after(self, saved: Sequence[Sequence[Any]], reference: float) -> float:
        """The saved one, unless the optimizers were built with other rates than then."""
        rates = [reference, *(row[0] for row in saved)]
        are_known = all(any(is_close(s.initial, rate) for rate in rates) for s in self.of_groups)
        return reference if are_known or self._are_as_saved(saved) else self.reference

    def _are_as_saved(self, saved: Sequence[Sequence[Any]]) -> bool:
        """An optimizer that was loaded before its scheduler was built shows the rates last used."""
        return len(saved) == len(self.of_groups) and all(
            is_close(share.initial, row[0]) or is_close(share.initial, row[2])
            for share, row in zip(self.of_groups, saved, strict=True)
        )

    def _first_ratio(self, share: Share) -> float:
        return share.initial / self.reference if self.reference else 1.0

    def _derived_ratio(self, share: Share) -> float:
        rate = self._driver.controller.rate
        return float(share[0]["lr"]) / rate if rate else share[1] or self._first_ratio(share)


def is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # A rate may be kept in float32.


def _saved_in(state: Mapping[str, Any]) -> tuple[list[list[Any]], float]:
    rows = stored.rows_in(state, "groups", *_ROW)
    for row in rows:
        within("state: each group's rate and ratio", min(row[:2]), 0)
        within("state: each group's rate and ratio", sum(row[:2]), 0)
    return rows, within("state: reference_rate", stored.field(state, "reference_rate", *_NUMBER), 0)
