"""Writing rates, and other scheduled values, into optimizers' parameter groups.

Nothing is added to a group: its keys are part of the optimizer's checkpoint, and a loader that goes
by keys would miss them in one that was saved without this scheduler.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from paceline._core import Schedule
from paceline._driver import Driver, Plan, Run, to_schedule
from paceline._support.arguments import whole, within
from paceline._support.text import listing
from paceline.torch._other_keys import Extra, Group, read_extra

_INITIAL_RATE = "initial_lr"  # torch's own schedulers leave this key.
_OLD_RATIO, _OLD_DECAY = "paceline_ratio", "initial_weight_decay"  # Format version 1 did.


class Record(list[Any]):
    """[group, ratio, the rate last written] for the core's `write_rates`, and the rest."""

    def __init__(self, group: Group) -> None:
        super().__init__([group, None, None])
        self.initial = within("each group's lr", group.get(_INITIAL_RATE, group.get("lr")), 0)
        self.first_weight = next(iter(group["params"]), None)
        self.decay: float | None = None  # The weight decay that it was built with.
        self.tensors: dict[Any, Tensor] = {}  # Compiled steps and CUDA graphs read these for ever.
        self.version = 0  # Of a tensor rate, when it was last written.


# They outlive a scheduler, so that the next one finds the rates that the optimizer was built with.
_RECORDS: "weakref.WeakKeyDictionary[Any, list[Record]]" = weakref.WeakKeyDictionary()
# The id of the Groups that follows each optimizer: an earlier one may still be alive.
_FOLLOWERS: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class Groups:
    """The groups of some optimizers. The one that started with the largest rate has ratio 1."""

    has_company = False  # Whether the host is known to write the rates too, to no effect.
    derives_new_groups = False  # Whether a callback works their rates out from the current one.

    def __init__(self, optimizer: Any, driver: Driver, schedules: Mapping[int, Plan]) -> None:
        self.optimizers: list[Any] = (
            list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        )
        if not self.optimizers or not all(hasattr(o, "param_groups") for o in self.optimizers):
            kinds = listing(type(o).__name__ for o in self.optimizers)
            raise TypeError(f"optimizer must be an Optimizer or a list of them, got {kinds}")
        self._driver = driver
        self.were_driven = all(_innermost(each) in _FOLLOWERS for each in self.optimizers)
        self.records: list[Record] = []
        self._match([r for each in self.optimizers for r in _RECORDS.get(_innermost(each), [])])
        last = len(self.records) - 1
        self._plans = {
            whole("schedules: each group's index", i, 0, last): s for i, s in schedules.items()
        }
        self._own: dict[int, Schedule] = {}  # By the id of the group's record.
        self._extras: list[Extra] = []
        self._has_warned = False
        self.set_initial_rates([])

    def __iter__(self) -> Iterator[Group]:
        return (group for optimizer in self.optimizers for group in optimizer.param_groups)

    @property
    def are_plain(self) -> bool:
        """Whether `write_rates` does all that `write` would."""
        return not (self._own or self._extras)

    def innermost(self) -> list[Any]:
        return list(map(_innermost, self.optimizers))

    def set_initial_rates(self, rates: Sequence[float], reference: float | None = None) -> None:
        """Of the first few groups, where the host knows better than the groups do."""
        for record, rate in zip(self.records, rates, strict=False):
            record.initial = rate
        others = [r.initial for i, r in enumerate(self.records) if i not in self._plans]
        largest = max(others or [r.initial for r in self.records], default=0.0)
        self.reference = largest if reference is None else reference
        for record in self.records:
            record[1:] = self._ratio_for(record), None

    def fit_to(self, run: Run, extra: Mapping[str, Plan]) -> None:
        """Build the other schedules. In a group's own, `lr` is that group's rate."""
        records = {index: self.records[index] for index in self._plans}
        self._own = {
            id(r): to_schedule(self._plans[i], run.with_lr(r.initial)) for i, r in records.items()
        }
        self._extras = [read_extra(name, to_schedule(s, run), self) for name, s in extra.items()]

    def follow(self) -> None:
        """Keep the groups right when they are loaded or added to, for as long as `self` lives."""
        for optimizer in self.innermost():
            _FOLLOWERS[optimizer] = id(self)
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
                optimizer.register_load_state_dict_post_hook(_weakly(self._after_change))
            if hasattr(optimizer, "add_param_group"):
                _after_adding_a_group(optimizer, _weakly(self._after_change))

    def rates(self) -> list[float]:
        self._match(self.records)
        return [self._rate_of(record, self._driver.controller.rate) for record in self.records]

    def write(self) -> None:
        """The slow and sure way, which finds what has changed among the groups."""
        self._match(self.records)
        for record in self.records:
            if _was_written_by_another(record):
                self._note_other_writer(record)
        rate = self._driver.controller.rate
        for record in self.records:
            group, value = record[0], self._rate_of(record, rate)
            if (tensor := record.tensors.get("lr")) is None:
                group["lr"] = record[2] = value
            else:
                group["lr"] = record[2] = tensor.fill_(value)
                record.version = tensor._version
        for extra in self._extras:
            self._write_extra(extra)

    def state(self) -> list[list[float | None]]:
        pairs = zip(self.rates(), self.records, strict=True)
        return [[record.initial, record[1], rate, record.decay] for rate, record in pairs]

    def reference_after(self, saved: Sequence[Sequence[Any]], reference: float) -> float:
        """The saved one, unless the optimizers were built with other rates than then."""
        rates = [reference, *(row[0] for row in saved)]
        are_known = all(any(_close(r.initial, rate) for rate in rates) for r in self.records)
        return reference if are_known or self._are_as_saved(saved) else self.reference

    def load(self, saved: Sequence[Sequence[Any]], reference: float) -> None:
        self._match(self.records)
        rows = saved if self._are_as_saved(saved) else []
        self.set_initial_rates([row[0] for row in rows], self.reference_after(saved, reference))
        for record, row in zip(self.records, rows, strict=False):
            record[1], record.decay = float(row[1]), record.decay if row[3] is None else row[3]

    def _are_as_saved(self, saved: Sequence[Sequence[Any]]) -> bool:
        """An optimizer that was loaded before its scheduler was built shows the rates last used."""
        return len(saved) == len(self.records) and all(
            _close(record.initial, row[0]) or _close(record.initial, row[2])
            for record, row in zip(self.records, saved, strict=True)
        )

    def _rate_of(self, record: Record, rate: float) -> float:
        own = self._own.get(id(record))
        return float(rate * record[1] if own is None else self._driver.rate_for(own))

    def _ratio_for(self, record: Record) -> float:
        return record.initial / self.reference if self.reference else 1.0

    def _match(self, known: list[Record]) -> None:
        """Loading an optimizer replaces its groups, and DeepSpeed replaces their weights."""
        if self.records and [*map(id, self)] == [id(record[0]) for record in self.records]:
            return
        by_id = {id(each): r for r in known for each in (r[0], r.first_weight) if each is not None}
        records: list[Record] = []
        for optimizer in self.optimizers:
            own = [self._record_of(group, by_id) for group in optimizer.param_groups]
            _RECORDS[_innermost(optimizer)] = own
            records += own
            _unshare_tensor_rates(optimizer, records)
        self.records[:] = records

    def _record_of(self, group: Group, by_id: dict[int, Record]) -> Record:
        record = by_id.get(id(group)) or by_id.get(id(next(iter(group["params"]), None)))
        if record is None:
            record = Record(group)
            if hasattr(self, "reference"):
                derives = self.derives_new_groups
                record[1] = self._derived_ratio(record) if derives else self._ratio_for(record)
        if record[0] is not group:
            record[0], record[2] = group, None
        if _OLD_RATIO in group:
            record[1] = float(group.pop(_OLD_RATIO))
        record.decay = group.pop(_OLD_DECAY, record.decay)
        return record

    def _derived_ratio(self, record: Record) -> float:
        rate = self._driver.controller.rate
        return float(record[0]["lr"]) / rate if rate else record[1] or self._ratio_for(record)

    def _note_other_writer(self, record: Record) -> None:
        if self.derives_new_groups and record is not self.records[0]:
            record[1] = self._derived_ratio(record)
        elif not (self.has_company or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "Something else has written the optimizer's rate, such as another scheduler or "
                f"StochasticWeightAveraging. From step {self._driver.controller.step} on, "
                "the plan's rate replaces it. Put that change in the plan, or use controller.pin",
                stacklevel=2,
            )

    def _write_extra(self, extra: Extra) -> None:
        value = extra.schedule(self._driver.controller.step)
        records = [record for record in self.records if extra.value_in(record[0]) is not None]
        if extra.key == "weight_decay":  # Biases and norms that were given none keep none.
            for record in records:
                record.decay = float(record[0][extra.key]) if record.decay is None else record.decay
            records = [record for record in records if record.decay] or records
        for record in records:
            if isinstance(held := record.tensors.get(extra[:2], extra.value_in(record[0])), Tensor):
                record.tensors[extra[:2]] = held.fill_(value)
            extra.put(record[0], held if isinstance(held, Tensor) else value)

    def _after_change(self, *_: object) -> None:
        if all(_FOLLOWERS.get(_innermost(each)) == id(self) for each in self.optimizers):
            self.write()


def _was_written_by_another(record: Record) -> bool:
    rate, written = record[0]["lr"], record[2]
    if isinstance(written, Tensor):
        return rate is not written or written._version != record.version
    return written is not None and rate is not written and not _close(float(rate), written)


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # A tensor rate may be float32.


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


def _innermost(optimizer: Any) -> Any:
    """The optimizer inside accelerate's, Lightning's or DeepSpeed's wrapper."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = inner
    return optimizer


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
