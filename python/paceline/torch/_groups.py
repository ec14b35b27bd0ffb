"""Finding optimizers' parameter groups, and writing rates and other scheduled values into them.

Nothing is added to a group: its keys are part of the optimizer's checkpoint, and a loader that goes
by keys would miss them in one that was saved without this scheduler.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from paceline._core import write_rates
from paceline._driver import Driver, Run
from paceline._driver.other_keys import Group
from paceline._driver.shares import Share, Shares, is_close
from paceline._support.text import listing


class Record(Share):
    def __init__(self, group: Group) -> None:
        super().__init__(group, own_rate(group))
        self.first_weight = next(iter(group["params"]), None)
        self.tensors: dict[Any, Tensor] = {}  # Compiled steps and CUDA graphs read these for ever.
        self.version = 0  # Of a tensor rate, when it was last written.


# They outlive a scheduler, so that the next one finds the rates that the optimizer was built with.
_RECORDS: "weakref.WeakKeyDictionary[Any, list[Record]]" = weakref.WeakKeyDictionary()
# The id of the Groups that follows each optimizer: an earlier one may still be alive.
_FOLLOWERS: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class Groups:
    def __init__(
        self, optimizer: Any, driver: Driver, run: Run, options: Mapping[str, Any]
    ) -> None:
        """`options` has the scheduler's `schedules` and `extra`."""
        self.optimizers: list[Any] = (
            list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        )
        if not self.optimizers or not all(hasattr(o, "param_groups") for o in self.optimizers):
            kinds = listing(type(o).__name__ for o in self.optimizers)
            raise TypeError(f"optimizer must be an Optimizer or a list of them, got {kinds}")
        self.were_driven = all(each in _FOLLOWERS for each in self.innermost())
        self.records = self._match([r for o in self.innermost() for r in _RECORDS.get(o, [])])
        self.shares = Shares(driver, self.records, run, options)
        self._driver, self.plain_records = driver, self.records if self.shares.are_plain else None

    def innermost(self) -> list[Any]:
        return [layers_of(each)[-1] for each in self.optimizers]

    def follow(self) -> None:
        """Keep the groups right when they are loaded or added to, for as long as `self` lives."""
        for optimizer in self.innermost():
            _FOLLOWERS[optimizer] = id(self)
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
                optimizer.register_load_state_dict_post_hook(_weakly(self._after_change))
            if hasattr(optimizer, "add_param_group"):
                _after_adding_a_group(optimizer, _weakly(self._after_change))
        self.write()

    def current(self) -> Shares:
        """The shares of the groups as they now are."""
        groups = [id(group) for each in self.optimizers for group in each.param_groups]
        if groups != [id(record[0]) for record in self.records]:
            self.records[:] = self._match(self.records)
            self.shares.admit_new_groups()
        return self.shares

    def write(self) -> None:
        if write_rates(self.optimizers, self.plain_records, self._driver.controller.rate):
            return
        shares = self.current()
        for record in filter(_was_written_by_another, self.records):
            shares.note_other_writer(record)
        for record, rate in zip(self.records, shares.rates(), strict=True):
            if (tensor := record.tensors.get("lr")) is None:
                record[0]["lr"] = record[2] = rate
            else:
                record[0]["lr"] = record[2] = tensor.fill_(rate)
                record.version = tensor._version
        for extra, record, value in shares.other_values():
            if isinstance(held := record.tensors.get(extra[:2], extra.value_in(record[0])), Tensor):
                record.tensors[extra[:2]] = held.fill_(value)
            extra.put(record[0], held if isinstance(held, Tensor) else value)

    def _match(self, known: list[Record]) -> list[Record]:
        """Loading an optimizer replaces its groups, and DeepSpeed replaces their weights."""
        by_id = {id(each): r for r in known for each in (r[0], r.first_weight) if each is not None}
        records: list[Record] = []
        for optimizer in self.optimizers:
            own = _RECORDS[layers_of(optimizer)[-1]] = []
            for group in optimizer.param_groups:
                record = by_id.get(id(group)) or by_id.get(id(next(iter(group["params"]), None)))
                own.append(record or Record(group))
                own[-1].move_to(group)
            records += own
            _unshare_tensor_rates(optimizer, records)
        return records

    def _after_change(self, *_: object) -> None:
        if all(_FOLLOWERS.get(each) == id(self) for each in self.innermost()):
            self.write()


def own_rate(group: Group) -> Any:
    """The one that it was built with, which torch's own schedulers leave under another key."""
    return group.get("initial_lr", group.get("lr"))


def layers_of(optimizer: Any) -> list[Any]:
    """It, and those inside it if it is accelerate's, Lightning's or DeepSpeed's wrapper."""
    inner = getattr(optimizer, "optimizer", None)
    return [optimizer, *(layers_of(inner) if hasattr(inner, "param_groups") else [])]


def _was_written_by_another(record: Record) -> bool:
    rate, written = record[0]["lr"], record[2]
    if isinstance(written, Tensor):
        return rate is not written or written._version != record.version
    return written is not None and rate is not written and not is_close(float(rate), written)


def _unshare_tensor_rates(optimizer: Any, records: list[Record]) -> None:
    """A default tensor rate is one object, shared by the groups that do not name their own."""
    taken = {id(record.tensors["lr"]) for record in records if "lr" in record.tensors}
    for record in records:
        if "lr" not in record.tensors and isinstance(rate := record[0]["lr"], Tensor):
            record.tensors["lr"] = rate.clone() if id(rate) in taken else rate
            taken.add(id(rate))
    defaults = getattr(optimizer, "defaults", None) or {}
    if id(defaults.get("lr")) in taken:
        defaults["lr"] = defaults["lr"].clone()


def _after_adding_a_group(optimizer: Any, callback: Callable[[], None]) -> None:
    """torch has no hook for this, and a hook on `step` would be traced into compiled steps."""
    add = vars(optimizer).get("add_param_group") or _weakly(optimizer.add_param_group)

    def add_param_group(param_group: Group) -> None:
        add(param_group)
        callback()

    vars(optimizer)["add_param_group"] = add_param_group


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return call
