"""Feeding the rules on metrics other than the loss, and noticing a metric that never comes."""

from collections.abc import Collection, Iterable, Mapping

from paceline._core import LastK, Patience, Tiered
from paceline._driver.hook import Context, Hook
from paceline._driver.hooks.losses import DeferredLosses
from paceline._driver.plans import LOSS
from paceline._driver.stored import State, rows_in
from paceline._support.ranks import mean_over
from paceline._support.reporting import warn
from paceline._support.text import list_names


class Metrics(Hook):
    name = "metrics"

    def __init__(self, context: Context, saved: State, losses: DeferredLosses) -> None:
        super().__init__(context, saved)
        self._losses = losses
        self.watched = [metric for metric in self._controller.metrics if metric != LOSS]
        self._fed_at: dict[str, int] = {}  # The tick at which each was last given a value.
        if self.name in saved:
            for metric, ticks in rows_in(saved, self.name, (str,), (int,)):
                self._fed_at[metric] = ticks
        # The names that the trainer has logged since `warn_if_missing`, or None if it has not.
        self._names_logged: set[str] | None = None
        self._warned_of: set[str] = set()

    def state(self) -> list[list[str | int]]:
        return [[metric, ticks] for metric, ticks in self._fed_at.items()]

    def observe(self, metric: str, value: object) -> None:
        """Every rank must call this, though only some need have a value."""
        known = self._controller.metrics
        if metric not in known:
            raise ValueError(
                f"no rule watches {metric!r} (the rules watch: {list_names(known)}). "
                f"Correct the name, or add Rule(..., metric={metric!r}) to the plan"
            )
        scalar = self._host.to_scalar(metric, value)
        number = None if scalar is None else self._host.read(scalar)
        mean = mean_over(self._host.ranks(), number, self._controller.step)
        self._fed_at[metric] = self._handle.ticks
        if mean is not None:
            self._show_guard_any_trouble()
            self._controller.observe(metric, mean)

    def _show_guard_any_trouble(self) -> None:
        """A rule must not act on the score of weights whose ruin is in losses still on their way.

        Reading the score has already waited for the device and for the other ranks.
        """
        if not self._handle.rolls_back or not self._handle.has_deferred:
            return
        self._losses.share()
        if self._handle.trouble_since(weights_are_non_finite=True) is not None:
            self._losses.flush()

    def take(self, logged: Mapping[str, object]) -> None:
        """Feed those that rules watch. Each counts once per update, even across a resume."""
        self._note_names(logged)
        for metric in self.watched:
            if metric in logged and not self.is_up_to_date(metric):
                self.observe(metric, logged[metric])

    def watched_at_each_update(self) -> set[str]:
        """Those that a trainer should give as often as it logs them, and not once an epoch."""
        counted_in_evaluations = {
            rule.metric
            for rule in self._controller.rules
            if isinstance(rule.detector, Patience | LastK | Tiered)
        }
        return set(self.watched) - counted_in_evaluations

    def is_up_to_date(self, metric: str) -> bool:
        return self._fed_at.get(metric) == self._handle.ticks

    def never_fed(self) -> list[str]:
        return [metric for metric in self.watched if metric not in self._fed_at]

    def warn_if_missing(
        self, logged: Iterable[str] | None = None, still_to_come: Collection[str] = ()
    ) -> None:
        """The evaluations are over for now: warn, once, of each watched metric that they lacked.

        `logged` has more names that the trainer logs, besides those that `take` has seen.
        """
        if logged is not None:
            self._note_names(logged)
        names = self._names_logged
        self._names_logged = None
        if names is None:
            return
        for metric in self.never_fed():
            if (
                metric not in names
                and metric not in still_to_come
                and metric not in self._warned_of
            ):
                self._warned_of.add(metric)
                warn(
                    f"A rule watches {metric!r}, which the trainer does not log. It logs: "
                    f"{list_names(sorted(names))}"
                )

    def _note_names(self, names: Iterable[str]) -> None:
        if self._names_logged is None:
            self._names_logged = set()
        self._names_logged.update(names)
