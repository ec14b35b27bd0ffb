"""Following optimizers' parameter groups, and giving the compiled step a writer for them.

Nothing is added to a group: its keys are part of the optimizer's checkpoint, and a loader that goes
by keys would miss them in one that was saved without this scheduler.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from paceline._core import ControllerHandle, RateWriter
from paceline._driver import Driver, HostState, RunInfo
from paceline._driver.diagnostics import warn_of_external_write
from paceline._driver.extra_keys import Group
from paceline._driver.group_rates import GroupRate, GroupRates, is_close
from paceline._driver.state import State
from paceline._support.arguments import checked_in_range, is_number
from paceline._support.text import list_names
from paceline._support.weak import weakly
from paceline.torch._host import TorchHost
from paceline.torch._optimizers import finds_its_own_rate, layers_of


class TorchGroup(GroupRate):
    def __init__(self, group: Group, optimizer: Any) -> None:
        initial, seen = (
            checked_in_range("each group's lr", r, 0) for r in (own_rate(group), group["lr"])
        )
        default = (getattr(optimizer, "defaults", None) or {}).get("lr")
        super().__init__(group, initial, seen, float(default) if is_number(default) else None)
        self.first_weight = next(iter(group["params"]), None)


# They outlive a scheduler, so that the next one finds the rates that the optimizer was built with.
_KNOWN: "weakref.WeakKeyDictionary[Any, list[TorchGroup]]" = weakref.WeakKeyDictionary()
# The id of the Groups that follows each optimizer: an earlier one may still be alive.
_FOLLOWERS: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class Groups:
    ignore_external_writes = False  # For a host that is known to write the rates too, to no effect.
    on_load: Callable[[bool], None] | None = None  # Told whether a load changed a group's rate.

    def __init__(
        self, optimizer: Any, driver: Driver, run: RunInfo, options: Mapping[str, Any]
    ) -> None:
        """`options` has the scheduler's `schedules` and `extra`."""
        self.optimizers: list[Any] = (
            list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        )
        if not self.optimizers or not all(hasattr(o, "param_groups") for o in self.optimizers):
            kinds = list_names(type(o).__name__ for o in self.optimizers)
            raise TypeError(f"optimizer must be an Optimizer or a list of them, got {kinds}")
        self.were_driven = all(each in _FOLLOWERS for each in self.innermost())
        self.groups = self._match([g for o in self.innermost() for g in _KNOWN.get(o, [])])
        self.rates = GroupRates(self.groups, run, options)
        self._driver, self._has_warned = driver, False

    def innermost(self) -> list[Any]:
        return [layers_of(each)[-1] for each in self.optimizers]

    def start(self, host: TorchHost, known: HostState) -> State | None:
        """As `Driver.start`. Nothing is written until `follow`."""
        self._host, host.optimizers = host, self.optimizers
        self.rates.build_schedules()
        saved = self._driver.start(host, self.rates.run, known)
        if saved is not None:
            self.rates.load(saved)
        is_auto = ControllerHandle(self._driver.controller).is_searching
        if is_auto and any(map(finds_its_own_rate, self.optimizers)):
            raise ValueError(
                "this optimizer finds its own rate, and auto would multiply that by another. Give "
                'it a schedule that peaks at its own lr: "cosine(lr, 0, total)"'
            )
        return saved

    def follow(self, host: TorchHost) -> None:
        """Keep the groups right when they are loaded or added to, for as long as `self` lives."""
        self._host, host.optimizers = host, self.optimizers
        for optimizer in self.innermost():
            if _FOLLOWERS.get(optimizer) == id(self) and hasattr(self, "writer"):
                continue
            _FOLLOWERS[optimizer] = id(self)
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
                optimizer.register_load_state_dict_post_hook(weakly(self._after_load))
            if hasattr(optimizer, "add_param_group"):
                _after_adding_a_group(optimizer, weakly(self._after_change))
        self._install_writer()
        self._driver.stepper.write()

    def unfollow(self) -> None:
        """Training is over, and the trainer may load and write the groups as it likes."""
        self.ignore_external_writes = True
        for optimizer in self.innermost() if self._is_following() else ():
            _FOLLOWERS[optimizer] = 0

    def drive_with(self, driver: Driver) -> None:
        """The rates are this driver's from now on. It has been started."""
        self._driver = driver
        self._install_writer()
        driver.stepper.write()

    def last_rates(self) -> list[float]:
        self._driver.stepper.write()
        return self.writer.rates

    def state_dict(self) -> dict[str, Any]:
        own = self.rates.state(self.last_rates())
        return self._driver.state_dict() | own

    def load_state_dict(self, state: State) -> None:
        """All or nothing, from a state of the newest version."""
        self._driver.stepper.write()
        self._driver.load_state_dict(state, self.rates.run_after(state))
        self.rates.load(state)
        self.follow(self._host)

    def _install_writer(self) -> None:
        extras = []
        for extra, each in self.rates.extras():
            name = extra.key, extra.position
            if isinstance(held := each.tensors.get(name, extra.value_in(each.group)), Tensor):
                each.tensors[name] = held
            extras.append((each.group, *name, extra.schedule, each.tensors.get(name)))
        rows = [(g.group, g.ratio or 0.0, g.schedule, g.tensors.get("lr")) for g in self.groups]
        self.writer = RateWriter(self.optimizers, rows, extras)
        self._driver.stepper.write_with(self.writer, weakly(self._refresh))

    def _refresh(self) -> None:
        """The groups are not as the writer left them."""
        rates, controller = self.writer.rates, self._driver.controller
        overwritten = [
            (self.groups[i], self.groups[i].group, rates[i]) for i in self.writer.overwritten()
        ]
        before, self.groups[:] = list(self.groups), self._match(self.groups)
        self.rates.admit_new_groups(controller.rate)
        self._install_writer()
        if not {*before}.issuperset(self.groups):
            self._host.admit_new_weights()
        for each, group, rate in overwritten:
            is_same = "lr" not in each.tensors and is_close(float(group["lr"]), rate)
            if each.group is not group or is_same:
                continue
            if self.rates.derive_ratio(each, controller.rate):
                self._install_writer()
            elif not (self.ignore_external_writes or self._has_warned):
                self._has_warned = True
                warn_of_external_write(controller.step)

    def _match(self, known: list[TorchGroup]) -> list[TorchGroup]:
        """Loading an optimizer replaces its groups, and DeepSpeed replaces their weights."""
        by_id = {id(key): g for g in known for key in (g.group, g.first_weight) if key is not None}
        groups: list[TorchGroup] = []
        for optimizer in self.optimizers:
            innermost = layers_of(optimizer)[-1]
            own = _KNOWN[innermost] = []
            for group in optimizer.param_groups:
                found = by_id.get(id(group)) or by_id.get(id(next(iter(group["params"]), None)))
                own.append(found or TorchGroup(group, innermost))
                own[-1].move_to(group)
            groups += own
            _unshare_tensor_rates(optimizer, groups)
        return groups

    def _is_following(self) -> bool:
        return all(_FOLLOWERS.get(each) == id(self) for each in self.innermost())

    def _after_load(self, _: object) -> None:
        if self._is_following() and self.on_load is not None:
            loaded = (float(g["lr"]) for each in self.optimizers for g in each.param_groups)
            self.on_load(not all(map(is_close, loaded, self.writer.rates)))
        self._after_change()

    def _after_change(self) -> None:
        if self._is_following():
            self._driver.stepper.write()


def remembering_followers(optimizer: Any) -> Callable[[], None]:
    """Gives a function that forgets each scheduler that has met this optimizer since."""
    tables: tuple[Any, ...] = _KNOWN, _FOLLOWERS
    entries = [(table, table.get(optimizer)) for table in tables]

    def forget() -> None:
        for table, entry in entries:
            table.pop(optimizer, None) if entry is None else table.update({optimizer: entry})

    return forget


def own_rate(group: Group) -> Any:
    """The one that it was built with, which torch's own schedulers leave under another key."""
    return group.get("initial_lr", group.get("lr"))


def _unshare_tensor_rates(optimizer: Any, groups: list[TorchGroup]) -> None:
    """A default tensor rate is one object, shared by the groups that do not name their own."""
    taken = {id(each.tensors["lr"]) for each in groups if "lr" in each.tensors}
    for each in groups:
        if "lr" not in each.tensors and isinstance(rate := each.group["lr"], Tensor):
            each.tensors["lr"] = rate.clone() if id(rate) in taken else rate
            taken.add(id(rate))
    defaults = getattr(optimizer, "defaults", None) or {}
    if id(defaults.get("lr")) in taken:
        defaults["lr"] = defaults["lr"].clone()


def _after_adding_a_group(optimizer: Any, callback: Callable[[], None]) -> None:
    """torch has no hook for this, and a hook on `step` would be traced into compiled steps."""
    add = vars(optimizer).get("add_param_group") or weakly(optimizer.add_param_group)

    def add_param_group(param_group: Group) -> None:
        add(param_group)
        callback()

    vars(optimizer)["add_param_group"] = add_param_group
