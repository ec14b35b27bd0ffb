"""Writing rates, and other scheduled values, into optimizers' parameter groups.

Loading an optimizer replaces its groups and their tensors, so nothing of a group is cached. What
must be known about one is kept inside it, where it also travels with the optimizer's checkpoint.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from paceline._arguments import within
from paceline._core import Controller, Schedule
from paceline._driver import ScheduleLike, to_schedule
from paceline._text import listing

Group = dict[str, Any]

RATIO = "paceline_ratio"
_INITIAL_RATE = "initial_lr"  # The key that torch's own schedulers use.
_INITIAL_DECAY = "initial_weight_decay"
_OWN_KEYS = (RATIO, _INITIAL_RATE, _INITIAL_DECAY)


class _Extra(NamedTuple):
    key: str
    position: int | None
    schedule: Schedule

    def value_in(self, group: Group) -> float | Tensor | None:
        value = group.get(self.key)
        if self.position is not None:
            has_position = isinstance(value, tuple | list) and self.position < len(value)
            value = group[self.key][self.position] if has_position else None
        is_number = isinstance(value, int | float | Tensor) and not isinstance(value, bool)
        return value if is_number else None

    def put(self, group: Group, value: float | Tensor) -> None:
        if self.position is None:
            group[self.key] = value
        else:
            values = list(group[self.key])
            values[self.position] = value
            group[self.key] = tuple(values)


class Groups:
    """The groups of some optimizers. The one that started with the largest rate has ratio 1."""

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        controller: Controller,
        extra: Mapping[str, ScheduleLike],
    ) -> None:
        given: Any = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self.optimizers: list[Optimizer] = list(given)
        if not self.optimizers or not all(isinstance(o, Optimizer) for o in self.optimizers):
            kinds = listing(type(o).__name__ for o in self.optimizers)
            raise TypeError(f"optimizer must be an Optimizer or a list of them, got {kinds}")
        self._controller = controller
        self._extras = [self._read_extra(name, schedule) for name, schedule in extra.items()]
        self._before_load: list[Group] = []
        self.set_reference(max(self.initial_rates(), default=0.0))
        for each in self.optimizers:
            self._follow(each)

    def __iter__(self) -> Iterator[Group]:
        return (group for optimizer in self.optimizers for group in optimizer.param_groups)

    def initial_rates(self) -> list[float]:
        return [_initial_rate(group) for group in self]

    def rates(self) -> list[float]:
        return [self.rate * group.get(RATIO, self._ratio_for(group)) for group in self]

    def set_reference(self, reference: float) -> None:
        self.reference = reference
        for group in self:
            group.pop(RATIO, None)
        self.refresh()

    def refresh(self) -> None:
        self.write(self._controller.rate)

    def write(self, rate: float) -> None:
        self.rate = rate
        try:
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    if type(group["lr"]) is float or not isinstance(group["lr"], Tensor):
                        group["lr"] = rate * group[RATIO]
                    else:
                        group["lr"].fill_(rate * group[RATIO])
        except KeyError:
            self._adopt_new_groups()
            self.write(rate)
        if self._extras:
            self._write_extras()

    def _write_extras(self) -> None:
        for extra in self._extras:
            value = extra.schedule(self._controller.step)
            groups = [group for group in self if extra.value_in(group) is not None]
            if extra.key == "weight_decay":
                groups = _decayed(groups)
            for group in groups:
                if isinstance(old := extra.value_in(group), Tensor):
                    old.fill_(value)
                else:
                    extra.put(group, value)

    def _ratio_for(self, group: Group) -> float:
        return _initial_rate(group) / self.reference if self.reference else 1.0

    def _adopt_new_groups(self) -> None:
        taken: set[int] = set()
        for group in self:
            if RATIO not in group:
                group[_INITIAL_RATE] = _initial_rate(group)
                group[RATIO] = self._ratio_for(group)
            # A default tensor rate is one object, shared by the groups that do not name their own.
            if isinstance(rate := group["lr"], Tensor):
                group["lr"] = rate.clone() if id(rate) in taken else rate
                taken.add(id(rate))
        for optimizer in self.optimizers:
            if id(optimizer.defaults.get("lr")) in taken:
                optimizer.defaults["lr"] = optimizer.defaults["lr"].clone()

    def _read_extra(self, name: str, schedule: ScheduleLike) -> _Extra:
        indexed = re.fullmatch(r"(\w+)\[(\d{1,3})\]", str(name))
        key, position = (indexed[1], int(indexed[2])) if indexed else (name, None)
        extra = _Extra(key, position, to_schedule(schedule))
        if name not in (known := self._schedulable_names()):
            raise ValueError(f"extra: no group has a number at {name!r}. Use: {listing(known)}")
        extra.schedule(self._controller.step)  # Fails now, before any group has changed.
        return extra

    def _schedulable_names(self) -> list[str]:
        names = set()
        for group in self:
            for key in group.keys() - {"params", "param_names", "lr", *_OWN_KEYS}:
                size = len(group[key]) if isinstance(group[key], tuple | list) else 0
                for position in [None, *range(size)]:
                    if _Extra(key, position, self._controller.schedule).value_in(group) is not None:
                        names.add(key if position is None else f"{key}[{position}]")
        return sorted(names)

    def _follow(self, optimizer: Optimizer) -> None:
        """Keep the groups right when they are loaded or added to, for as long as `self` lives."""
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # Inside accelerate's or Lightning's wrapper.
        if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
            optimizer.register_load_state_dict_pre_hook(_weakly(self._remember_groups))
            optimizer.register_load_state_dict_post_hook(_weakly(self._mend_loaded_groups))
        refresh = _weakly(self.refresh)
        add = vars(optimizer).get("add_param_group") or _weakly(optimizer.add_param_group)

        def add_param_group(param_group: Group) -> None:
            add(param_group)
            refresh()

        vars(optimizer)["add_param_group"] = add_param_group

    def _remember_groups(self, optimizer: Optimizer, _: object) -> None:
        self._before_load = list(optimizer.param_groups)

    def _mend_loaded_groups(self, optimizer: Optimizer) -> None:
        for old, new in zip(self._before_load, optimizer.param_groups, strict=False):
            if RATIO not in new:  # The checkpoint was made without this scheduler.
                new.update({key: old[key] for key in _OWN_KEYS if key in old})
            # Compiled steps and CUDA graphs read the old tensors, so those stay.
            if isinstance(old["lr"], Tensor):
                new["lr"] = old["lr"]
            for extra in self._extras:
                if isinstance(value := extra.value_in(old), Tensor):
                    extra.put(new, value)
        self._before_load = []
        self.refresh()


def _initial_rate(group: Group) -> float:
    return within("each group's lr", group.get(_INITIAL_RATE, group.get("lr")), 0)


def _decayed(groups: list[Group]) -> list[Group]:
    """Leave out the groups that were given no weight decay while others were: biases, norms."""
    for group in groups:
        if _INITIAL_DECAY not in group:
            group[_INITIAL_DECAY] = float(group["weight_decay"])
    return [group for group in groups if group[_INITIAL_DECAY]] or groups


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return call
