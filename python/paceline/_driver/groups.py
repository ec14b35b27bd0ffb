"""Which rate each of an optimizer's parameter groups gets, and what a resume keeps of that."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline._core import Controller, Schedule
from paceline._driver import migrations, stored
from paceline._driver.diagnostics import peak_of
from paceline._driver.extra_keys import ExtraKey, Group, read_extra
from paceline._driver.own_rate import is_same_rate
from paceline._driver.plans import Plan, RunInfo, RunView, to_schedule
from paceline._driver.stored import NUMBER, OPTIONAL_NUMBER, State
from paceline._driver.tuned import pasted_peak, tuned_of
from paceline._support.arguments import checked_in_range, checked_whole
from paceline._support.text import list_names

# `Tuning.scaled` rounds each rate to three digits, which moves their ratio by up to 1%.
_SAME_TUNED_RATE = 0.02
_BUILD_AT_TUNED_RATES = "Build them as in the trials: train(tuning.plan, **tuning.rates)"
_RESUME_AT_TUNED_RATES = "A checkpoint brings its own rates, so resume with the plan that it had"


@dataclass(eq=False)
class GroupRate:
    """What a scheduler knows of one group."""

    group: Group
    initial: float  # The rate that the program gave it.
    first_seen: float | None  # Its rate when a scheduler first met it, if that may be a loaded one.
    default: float | None  # The `lr` of its optimizer's constructor, which a load leaves as it is.
    ratio: float | None = None  # To the plan's rate. It is None for a group that was just added.
    decay: float | None = None  # The weight decay that it was built with.
    schedule: Schedule | None = None  # Its own, in place of a ratio.

    def move_to(self, group: Group) -> None:
        """It is the same group, but perhaps as it was loaded from a checkpoint."""
        self.group = group
        if migrations.GROUP_RATIO in group:
            self.ratio = float(group.pop(migrations.GROUP_RATIO))
        self.decay = group.pop(migrations.GROUP_DECAY, self.decay)


class _SavedGroup(NamedTuple):
    """A row of a state's "groups"."""

    initial: float
    ratio: float
    rate: float  # The last that the plan wrote.
    decay: float | None
    default: float | None


class GroupRates:
    """The group that started with the largest rate is the reference, and has the ratio 1."""

    def __init__(
        self,
        groups: Sequence[GroupRate],
        run: RunInfo,
        schedules: Mapping[int, Plan] | None,
        extra: Mapping[str, Plan] | None,
        plan: Plan | None,
    ) -> None:
        """The caller keeps the list `groups` in step with its optimizers."""
        self.groups = groups
        self._run = run.under(plan)
        self._tuned = tuned_of(plan)
        self._pasted_peak = pasted_peak(plan)
        self._group_plans = {
            checked_whole("schedules: each group's index", index, 0, len(groups) - 1): plan
            for index, plan in (schedules or {}).items()
        }
        self._extra_plans = extra or {}
        self._extras: list[ExtraKey] = []
        self.names_used: set[str] = set()  # Those of the run's that these schedules use.
        # Whether a fine-tuning callback works a group's rate out from the current one.
        self.callback_sets_ratios = False
        self.reference = 0.0  # The rate that `lr` stands for in the plan.
        self.set_initial_rates([])

    @property
    def run(self) -> RunInfo:
        return self._run.with_lr(self.reference)

    def set_initial_rates(self, rates: Sequence[float], reference: float | None = None) -> None:
        """Of the first few groups, where the host knows better than the groups do."""
        for group, rate in zip(self.groups, rates, strict=False):
            group.initial = rate
            group.first_seen = None
        if reference is None:
            reference = self._reference_among([group.initial for group in self.groups])
        self.reference = reference
        for group in self.groups:
            group.ratio = self._initial_ratio(group)

    def scale_saved_rates(self, saved: State, factor: float) -> None:
        """For a trainer whose checkpoint replaces the groups' rates, though it was given others."""
        self.set_initial_rates([group.initial * factor for group in _groups_in(saved)])

    def build_schedules(self) -> None:
        """Those besides the plan. In a group's own schedule, `lr` is that group's rate."""
        # `tune` moves all the groups' rates by one factor, whatever their schedules.
        factor = 1.0
        if self._tuned is not None and self.reference:
            factor = self._tuned.peak / self.reference
        for index, group in enumerate(self.groups):
            plan = self._group_plans.get(index)
            group.schedule = None if plan is None else self._build(plan, factor * group.initial)
        dicts = [group.group for group in self.groups]
        self._extras = [
            read_extra(name, self._build(plan, factor * self.reference), dicts)
            for name, plan in self._extra_plans.items()
        ]

    def peaks_under(self, plan_peak: float) -> list[float]:
        """The highest rate of each group, if the plan sets it or its own schedule uses `lr`."""
        return [plan_peak * (group.ratio or 0.0) for group in self.groups]

    def check_peak(
        self, controller: Controller, names_used: Collection[str], argument: float | None
    ) -> None:
        """Refuse a plan that repeats the optimizer's rate where some groups have a higher one.

        `argument` is the trainer's argument for the rate, if it has one.
        """
        meant = self._rate_that_a_plan_would_repeat(argument)
        if "lr" in names_used or meant is None or self._tuned is not None:
            return
        ratio = self.reference / meant
        if ratio <= 1.05:
            return
        if math.isclose(peak_of(controller, self._run.known_total), meant, rel_tol=0.01):
            raise ValueError(
                f"a plan gives the rate of the fastest group, which has {self.reference:g}. This "
                f"one peaks at {meant:g}, so the group that has {meant:g} would train at "
                f'{meant / ratio:g}. Write `lr` in place of that number: "cosine(lr, 0, total)"'
            )

    def check_tuned_rates(self) -> None:
        """Refuse a plan from `tune` if a group might get another rate than the one that was tuned.

        The groups must have the rates that they were built with, and not those of a checkpoint.
        """
        rates = [group.initial for group in self.groups]
        self._check_peaks_are_tuned(rates, self.reference, _BUILD_AT_TUNED_RATES)
        peak = self._pasted_peak
        if peak is None or is_same_rate(peak, self.reference):
            return
        is_for_slower_group = self.reference < max(rates, default=0.0)
        leaves_own_schedule_untuned = bool(self._group_plans) and "lr" in self.names_used
        if is_for_slower_group or leaves_own_schedule_untuned or _is_among(peak, rates):
            raise ValueError(
                f"it is not clear which group the plan's peak of {peak:g} is for. Pass tuning.plan "
                "itself, which knows. Or build each group at its tuned rate, and write `lr` in "
                "place of that number"
            )

    def extras(self) -> list[tuple[ExtraKey, int]]:
        """Each other key that is scheduled, with the index of each group that it applies to."""
        pairs = []
        for extra in self._extras:
            indices = [
                index
                for index, group in enumerate(self.groups)
                if extra.value_in(group.group) is not None
            ]
            if extra.key == "weight_decay":  # Biases and norms that were given none keep none.
                indices = [index for index in indices if self._initial_decay(index)] or indices
            pairs += [(extra, index) for index in indices]
        return pairs

    def admit_new_groups(self, plan_rate: float) -> None:
        for group in self.groups:
            if group.ratio is None:
                group.ratio = self._initial_ratio(group)
                self.adopt_callbacks_rate(group, plan_rate)

    def adopt_callbacks_rate(self, group: GroupRate, plan_rate: float) -> bool:
        """Keep a rate that a fine-tuning callback wrote, as a ratio. False if none may have."""
        if not self.callback_sets_ratios or group is self.groups[0]:
            return False
        if plan_rate:
            group.ratio = float(group.group["lr"]) / plan_rate
        return True

    def state(self, last_rates: Sequence[float]) -> dict[str, Any]:
        rows = [
            list(_SavedGroup(group.initial, group.ratio or 0.0, rate, group.decay, group.default))
            for group, rate in zip(self.groups, last_rates, strict=True)
        ]
        return {"reference_rate": self.reference, "groups": rows, "loss_scale": None}

    def run_after_loading(self, state: State) -> RunInfo:
        """What `run` will be once `state` is loaded. It raises ValueError if that is damaged."""
        rates, reference = self._rates_after_loading(state)
        self._check_peaks_are_tuned(rates, reference, _RESUME_AT_TUNED_RATES)
        return self._run.with_lr(reference)

    def load(self, state: State) -> None:
        rates, reference = self._rates_after_loading(state)
        self._check_peaks_are_tuned(rates, reference, _RESUME_AT_TUNED_RATES)
        self.set_initial_rates(rates, reference)
        has_same_reference = self.reference == state["reference_rate"]
        for group, saved in self._paired_with(_groups_in(state)):
            if has_same_reference and is_same_rate(group.initial, saved.initial):
                group.ratio = float(saved.ratio)
            if saved.decay is not None:
                group.decay = saved.decay
        self.build_schedules()

    def _rates_after_loading(self, state: State) -> tuple[list[float], float]:
        """The rates that the program gave the groups, and the reference among them."""
        saved_groups = _groups_in(state)
        saved_reference = stored.field(state, "reference_rate", *NUMBER)
        saved_reference = checked_in_range("state: reference_rate", saved_reference, 0)
        pairs = self._paired_with(saved_groups)
        rates = [group.initial for group in self.groups]
        # An optimizer that was loaded before its scheduler was built shows the rates last used.
        if pairs and all(_shows_saved_rate(group, saved) for group, saved in pairs):
            rates = [_own_rate_of_loaded(group, saved) for group, saved in pairs]

        # The saved reference stays, unless the program now gives other rates.
        for rate, (_, saved) in zip(rates, pairs, strict=False):
            if saved.initial == saved_reference:
                keeps_reference = is_same_rate(rate, saved_reference)
                break
        else:
            saved_rates = [saved_reference, *(saved.initial for saved in saved_groups)]
            keeps_reference = _rounded(rates) <= _rounded(saved_rates)
        return rates, saved_reference if keeps_reference else self._reference_among(rates)

    def _check_peaks_are_tuned(self, rates: Sequence[float], reference: float, advice: str) -> None:
        """Each named rate must go to the group that had it in the trials, or else to some group."""
        if self._tuned is None or not reference:
            return
        peaks = [self._tuned.peak * rate / reference for rate in rates]
        has_trials_groups = len(peaks) == len(self._tuned.expected_rates)
        for index, expected in enumerate(self._tuned.expected_rates):
            if expected is None:
                continue
            name, rate = expected
            candidates = [peaks[index]] if has_trials_groups else peaks
            if not any(math.isclose(rate, peak, rel_tol=_SAME_TUNED_RATE) for peak in candidates):
                raise ValueError(
                    f"this plan was tuned with {name}={rate:g} in group {index}, and the groups "
                    f"would peak at {list_names(f'{peak:.3g}' for peak in peaks)}. {advice}"
                )

    def _paired_with(self, saved: list[_SavedGroup]) -> list[tuple[GroupRate, _SavedGroup]]:
        """Nothing can be paired if groups have been added or removed since the save."""
        if len(saved) != len(self.groups):
            return []
        return list(zip(self.groups, saved, strict=True))

    def _build(self, plan: Plan, lr: float) -> Schedule:
        view = RunView(self._run.with_lr(lr))
        schedule = to_schedule(plan, view)
        self.names_used |= view.names_used
        return schedule

    def _rate_that_a_plan_would_repeat(self, argument: float | None) -> float | None:
        """A trainer that was handed its optimizer may have an argument that no group has."""
        shared_rates = [group.initial for group in self.groups if group.schedule is None]
        default = self.groups[0].default if self.groups else None
        for candidate in argument, default:
            if candidate and _is_among(candidate, shared_rates):
                return candidate
        return None

    def _initial_decay(self, index: int) -> float:
        group = self.groups[index]
        if group.decay is None:
            group.decay = float(group.group["weight_decay"])
        return group.decay

    def _reference_among(self, rates: Sequence[float]) -> float:
        """The initial rate of a group that gets just the plan's rate.

        It is the largest among the groups that have no schedule of their own. But the peak that
        `tune` gives is the largest of all, whichever groups have schedules.
        """
        largest = max(rates, default=0.0)
        if self._tuned is not None:
            return self._tuned.peak if self._tuned.has_named_rates else largest
        if self._pasted_peak is not None and is_same_rate(self._pasted_peak, largest):
            return largest
        shared = [rate for index, rate in enumerate(rates) if index not in self._group_plans]
        return max(shared, default=largest)

    def _initial_ratio(self, group: GroupRate) -> float:
        return group.initial / self.reference if self.reference else 1.0


def _is_among(rate: float, rates: Sequence[float]) -> bool:
    return any(is_same_rate(rate, other) for other in rates)


def _shows_saved_rate(group: GroupRate, saved: _SavedGroup) -> bool:
    return group.first_seen is not None and is_same_rate(group.first_seen, saved.rate)


def _own_rate_of_loaded(group: GroupRate, saved: _SavedGroup) -> float:
    """A group that had its optimizer's default has the new one. Another keeps its saved rate."""
    had_default = saved.default is not None and is_same_rate(saved.initial, saved.default)
    return group.default if had_default and group.default is not None else saved.initial


def _rounded(rates: Sequence[float]) -> set[str]:
    return {f"{rate:.6g}" for rate in rates}


def _groups_in(state: State) -> list[_SavedGroup]:
    columns = NUMBER, NUMBER, NUMBER, OPTIONAL_NUMBER, OPTIONAL_NUMBER
    groups = [_SavedGroup(*row) for row in stored.rows_in(state, "groups", *columns)]
    for group in groups:
        checked_in_range("state: each group's rate and ratio", group.initial, 0)
        checked_in_range("state: each group's rate and ratio", group.ratio, 0)
    return groups
