"""Which of a control file's orders a run should obey.

An order is stale if an earlier run obeyed it. Otherwise a forgotten `stop: 1` would end each later
run. So a run notes the orders that it obeys in a hidden file beside the control file.
"""

import json
from pathlib import Path
from typing import NamedTuple

from paceline._core import ControllerHandle
from paceline._support.text import list_names
from paceline.control_file._watching import FileWatcher, Version

_ORDERS = ("learning_rate", "anneal", "stop", "scale", "rewarm")
_MOST_OVER_PEAK = 10  # An order for a higher multiple of the plan's peak is taken for a typo.
_LEAST_PEAK_OF_A_SEARCH = 1e-4  # Its schedule shows only the rates that it has tried so far.


class Overrides(NamedTuple):
    """The values of `_ORDERS`, in that order, as the core takes them."""

    rate: float | None = None
    anneal: int | None = None
    stop: bool = False
    scale: float | None = None
    rewarm: int | None = None

    def by_name(self) -> dict[str, float | None]:
        return dict(zip(_ORDERS, self, strict=True))


class OrderReader:
    """One run's view of a control file."""

    def __init__(self, path: str) -> None:
        self._watcher = FileWatcher(path)
        self._record_path = Path(path).parent / f".{Path(path).name}.obeyed"
        self._version: Version | None = None  # None until a good file, or no file, has been seen.
        self._last_orders = Version({}, None)  # Those of that version, or else an earlier run's.
        self._stale: dict[str, float] = {}
        self._recorded: Version | None = None  # What this run last noted as obeyed.

    def load_obeyed_orders(self) -> None:
        """A run starts: find out which orders are stale."""
        try:
            mtime_ns, values = json.loads(self._record_path.read_bytes())
            orders = {name: float(values[name]) for name in _ORDERS if values.get(name) is not None}
        except (OSError, ValueError, TypeError, AttributeError, OverflowError):
            pass  # There is no record, or it is damaged.
        else:
            self._stale = dict(orders)
            self._last_orders = Version(orders, mtime_ns)
        self._look()

    def keep_orders_of(self, resumed: Overrides) -> None:
        """The orders that a resumed run had obeyed before its checkpoint are not stale for it."""
        obeyed = resumed.by_name()
        self._stale = {name: value for name, value in self._stale.items() if obeyed[name] != value}

    def warn_of_stale_orders(self) -> None:
        values = {} if self._version is None else self._version.values
        names = [name for name in self._stale if name in values]
        if names:
            self._watcher.warn_once(
                f"ignoring {list_names(names)}, which an earlier run obeyed. To order this run "
                "too, save the file again"
            )

    def values(self) -> dict[str, float]:
        self._look()
        return {} if self._version is None else dict(self._version.values)

    def overrides_for(self, handle: ControllerHandle) -> Overrides | None:
        """None while there has been no good file, so that a resumed run keeps the orders it had."""
        self._look()
        if self._version is None:
            return None
        unknown = sorted(self._version.values.keys() - _ORDERS)
        if unknown:
            self._watcher.warn_once(
                f"ignoring {list_names(unknown)}; the orders are {list_names(_ORDERS)}"
            )
        self._note_as_obeyed(self._last_orders)
        standing = Overrides(*handle.overrides)
        wanted = self._wanted_overrides(standing)
        changes_rate = (wanted.rate, wanted.scale) != (standing.rate, standing.scale)
        if changes_rate and self._refuses_as_too_high(wanted, handle):
            return wanted._replace(rate=standing.rate, scale=standing.scale)
        return wanted

    def _wanted_overrides(self, standing: Overrides) -> Overrides:
        """The file's orders. In place of a stale one, what the plan already has stands."""
        orders: dict[str, float | None] = dict(self._last_orders.values)
        for name in self._stale:
            orders[name] = standing.by_name()[name]
        return Overrides(
            rate=orders.get("learning_rate"),
            anneal=int(orders.get("anneal") or 0) or None,
            stop=bool(orders.get("stop")),
            scale=orders.get("scale"),
            rewarm=int(orders.get("rewarm") or 0) or None,
        )

    def _refuses_as_too_high(self, wanted: Overrides, handle: ControllerHandle) -> bool:
        peak = handle.peak
        if handle.is_searching:
            peak = max(peak, _LEAST_PEAK_OF_A_SEARCH)
        highest = (peak if wanted.rate is None else wanted.rate) * (wanted.scale or 1)
        limit = _MOST_OVER_PEAK * peak * (1 + 1e-9)  # With room for rounding.
        if peak <= 0 or highest <= limit:
            return False
        self._watcher.warn_once(
            f"a rate of {highest:g} is over {_MOST_OVER_PEAK} times the plan's peak of "
            f"{peak:g}, so that order is turned down"
        )
        return True

    def _note_as_obeyed(self, orders: Version) -> None:
        if orders == self._recorded:
            return
        self._recorded = orders
        try:
            if orders.values:
                self._record_path.write_text(json.dumps([orders.mtime_ns, orders.values]))
            else:
                self._record_path.unlink(missing_ok=True)
        except (OSError, ValueError) as error:
            if orders.values:
                self._watcher.warn_once(
                    f"cannot note its orders as obeyed, so empty it afterwards: {error}"
                )

    def _look(self) -> None:
        """Saving the same orders again renews them all. An edit renews only the changed lines."""
        version = self._watcher.new_version()
        if version is None:
            return
        orders = _orders_in(version.values)
        if orders == self._last_orders.values and version.mtime_ns != self._last_orders.mtime_ns:
            self._stale = {}
        self._stale = {
            name: value for name, value in self._stale.items() if orders.get(name) == value
        }
        self._version = version
        self._last_orders = Version(orders, version.mtime_ns)


def _orders_in(values: dict[str, float]) -> dict[str, float]:
    """A rate of 0 is an order, but an anneal, a rewarm or a stop of 0 is none."""
    return {
        name: value
        for name, value in values.items()
        if name in _ORDERS and (value != 0 or name == "learning_rate")
    }
