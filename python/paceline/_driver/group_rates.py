"""Which rate each of an optimizer's groups gets, and what a resume keeps of that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline._core import Controller, Schedule
from paceline._driver import migrations, state as stored
from paceline._driver.diagnostics import peak_of
from paceline._driver.extra_keys import ExtraKey, Group, read_extra
from paceline._driver.plans import Plan, RunInfo, to_schedule
from paceline._driver.state import NUMBER, OPTIONAL_NUMBER, State
from paceline._support.arguments import checked_in_range, checked_whole


@dataclass(eq=False)
class GroupRate:
    group: Group
    initial: float  # The rate that the program gave it.
    first_seen: float | None  # Its rate when a scheduler first met it, if that may be a loaded one.
    default: float | None  # Its optimizer's own rate, which a load leaves as it is.
    ratio: float | None = None  # To the plan's rate. None until it is admitted.
    decay: float | None = None  # The weight decay that it was built with.
    schedule: Schedule | None = None  # Its own, in place of a ratio.
    # The tensors that hold its rate or other keys. Compiled steps read these for ever.
    tensors: dict[Any, Any] = field(default_factory=dict)

    def move_to(self, group: Group) -> None:
        """The same group, perhaps as it was loaded from a checkpoint."""
        self.group = group
        if migrations.GROUP_RATIO in group:
            self.ratio = float(group.pop(migrations.GROUP_RATIO))
        self.decay = group.pop(migrations.GROUP_DECAY, self.decay)


class SavedGroup(NamedTuple):
    initial: float
    ratio: float
    rate: float
    decay: float | None
    default: float | None


class GroupRates:
    """The group that started with the largest rate is the reference, and has the ratio 1.

    The host keeps the list `groups` in step with its optimizers.
    """

    derives_new_groups = False  # Whether a callback works their rates out from the current one.

    def __init__(
        self, groups: Sequence[GroupRate], run: RunInfo, options: Mapping[str, Any]
    ) -> None:
        self.groups, self._run = groups, run
        self._plans: dict[int, Plan] = {
            checked_whole("schedules: each group's index", index, 0, len(groups) - 1): plan
            for index, plan in (options.get("schedules") or {}).items()
        }
        self._extra_plans: Mapping[str, Plan] = options.get("extra") or {}
        self._extras: list[ExtraKey] = []
        self.set_initial_rates([])

    @property
    def run(self) -> RunInfo:
        return self._run.with_lr(self.reference)

    def set_initial_rates(self, rates: Sequence[float], reference: float | None = None) -> None:
        """Of the first few groups, where the host knows better than the groups do."""
        for each, rate in zip(self.groups, rates, strict=False):
            each.initial, each.first_seen = rate, None
        largest = self._largest([each.initial for each in self.groups])
        self.reference = largest if reference is None else reference
        for each in self.groups:
            each.ratio = self._first_ratio(each)

    def follow_argument(self, rate: float, saved: State | None) -> None:
        """For a trainer whose checkpoint replaces the groups' rates, even if its `rate` is new."""
        if saved and saved.get("learning_rate"):
            change = rate / saved["learning_rate"]
            self.set_initial_rates([each.initial * change for each in _groups_in(saved)])

    def build_schedules(self) -> None:
        """Those besides the plan. In a group's own, `lr` is that group's rate."""
        for index, each in enumerate(self.groups):
            plan, run = self._plans.get(index), self._run
            each.schedule = None if plan is None else to_schedule(plan, run.with_lr(each.initial))
        groups = [each.group for each in self.groups]
        self._extras = [
            read_extra(name, to_schedule(plan, self.run), groups)
            for name, plan in self._extra_plans.items()
        ]

    def check_peak(self, controller: Controller, given: float | None = None) -> None:
        """Refuse a plan that repeats the optimizer's rate where some groups have a higher one."""
        shared = [each.initial for each in self.groups if each.schedule is None]
        # A trainer that was handed its optimizer may have a default that no group has.
        named = filter(None, [given, next((each.default for each in self.groups), None)])
        meant = next((one for one in named if any(is_close(one, rate) for rate in shared)), None)
        if "lr" in self._run.used or meant is None:
            return
        ratio = self.reference / meant
        if ratio > 1.05 and math.isclose(peak_of(controller, self._run), meant, rel_tol=0.01):
            raise ValueError(
                f"a plan gives the rate of the fastest group, which has {self.reference:g}. This "
                f"one peaks at {meant:g}, so the group that has {meant:g} would train at "
                f'{meant / ratio:g}. Write `lr` in place of that number: "cosine(lr, 0, total)"'
            )

    def extras(self) -> list[tuple[ExtraKey, GroupRate]]:
        """Each other key that is scheduled, with each group that it applies to."""
        pairs = []
        for extra in self._extras:
            groups = [each for each in self.groups if extra.value_in(each.group) is not None]
            if extra.key == "weight_decay":  # Biases and norms that were given none keep none.
                for each in groups:
                    each.decay = float(each.group[extra.key]) if each.decay is None else each.decay
                groups = [each for each in groups if each.decay] or groups
            pairs += [(extra, each) for each in groups]
        return pairs

    def admit_new_groups(self, rate: float) -> None:
        """`rate` is the plan's."""
        for each in self.groups:
            if each.ratio is None:
                each.ratio = self._first_ratio(each)
                self.derive_ratio(each, rate)

    def derive_ratio(self, each: GroupRate, rate: float) -> bool:
        """Take a rate that a fine-tuning callback has written as that group's share from now on."""
        if is_derived := self.derives_new_groups and each is not self.groups[0]:
            each.ratio = float(each.group["lr"]) / rate if rate else each.ratio
        return is_derived

    def state(self, rates: Sequence[float]) -> dict[str, Any]:
        rows = [
            list(SavedGroup(each.initial, each.ratio or 0.0, rate, each.decay, each.default))
            for each, rate in zip(self.groups, rates, strict=True)
        ]
        return {"reference_rate": self.reference, "groups": rows, "loss_scale": None}

    def run_after(self, state: State) -> RunInfo:
        """What `run` will be once `state` is loaded. It raises if that is damaged."""
        return self._run.with_lr(self._resumed(state)[1])

    def load(self, state: State) -> None:
        saved = _groups_in(state)
        self.set_initial_rates(*self._resumed(state))
        for each, old in zip(
            self.groups, saved if len(saved) == len(self.groups) else (), strict=False
        ):
            if is_close(each.initial, old.initial) and self.reference == state["reference_rate"]:
                each.ratio = float(old.ratio)
            each.decay = each.decay if old.decay is None else old.decay
        self.build_schedules()

    def _resumed(self, state: State) -> tuple[list[float], float]:
        """The rates that the program gave the groups, and the reference among them."""
        saved, rates = _groups_in(state), [each.initial for each in self.groups]
        reference = checked_in_range(
            "state: reference_rate", stored.field(state, "reference_rate", *NUMBER), 0
        )
        pairs = list(zip(self.groups, saved, strict=False)) if len(saved) == len(rates) else []
        # An optimizer that was loaded before its scheduler was built shows the rates last used.
        if pairs and all(_shows_rate_of(each, old) for each, old in pairs):
            rates = [_given_rate(each, old) for each, old in pairs]
        for rate, (_, old) in zip(rates, pairs, strict=False):
            if old.initial == reference:
                return rates, reference if is_close(rate, reference) else self._largest(rates)
        known = {f"{rate:.6g}" for rate in (reference, *(old.initial for old in saved))}
        are_known = all(f"{rate:.6g}" in known for rate in rates)
        return rates, reference if are_known else self._largest(rates)

    def _largest(self, rates: Sequence[float]) -> float:
        others = [rate for index, rate in enumerate(rates) if index not in self._plans]
        return max(others or rates, default=0.0)

    def _first_ratio(self, each: GroupRate) -> float:
        return each.initial / self.reference if self.reference else 1.0


def is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-29)  # A rate may be kept in float32.


def _shows_rate_of(each: GroupRate, old: SavedGroup) -> bool:
    return each.first_seen is not None and is_close(each.first_seen, old.rate)


def _given_rate(each: GroupRate, old: SavedGroup) -> float:
    """A group that had its optimizer's own rate has the new one. Another's is lost to the load."""
    had_default = old.default is not None and is_close(old.initial, old.default)
    return each.default if had_default and each.default is not None else old.initial


def _groups_in(state: State) -> list[SavedGroup]:
    rows = stored.rows_in(state, "groups", *[NUMBER] * 3, *[OPTIONAL_NUMBER] * 2)
    saved = [SavedGroup(*row) for row in rows]
    for each in saved:
        for number in each.initial, each.ratio:
            checked_in_range("state: each group's rate and ratio", number, 0)
    return saved
