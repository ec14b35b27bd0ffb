"""What a log holds, once it is read."""

import functools
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._names import (
    are_parts,
    decision_key,
    is_held_out,
    is_loss,
    losses_among,
    rates_among,
    validation_among,
)

Steps = NDArray[np.int64] | NDArray[np.float64]
Unit = Literal["steps", "epochs", "positions"]

PATTERN_HINT = (
    "If its lines need spelling out, give a pattern (pattern= or --pattern), such as "
    "'(?P<step>[0-9]+): (?P<loss>[^ ,]+)'"
)


class Series(NamedTuple):
    steps: Steps
    values: NDArray[np.float64]
    # The longest few of its values as the file spelled them, which keeps their trailing zeros.
    # None where the file held binary numbers or JSON.
    spellings: list[str] | None
    unit: Unit = "steps"
    trouble: str = ""  # Why it is refused, if it is. Only whoever asks for it is told.


class UnknownNameError(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])


class Log:
    """Named series of numbers. `paceline.logs.read` makes one.

    >>> with CsvLog("log.csv", ["step", "loss", "lr"]) as log:
    ...     log.write(step=1, loss=2.5, lr=0.1)
    >>> log = read("log.csv")
    >>> log.training_loss, log.rate
    ('loss', 'lr')
    """

    def __init__(self, series: dict[str, Series], step_name: str | None) -> None:
        self._series, self._names = series, [name for name in series if name != step_name]
        self._hint = ""  # What to try when a series is not found.
        self._lengths: dict[Unit, float] = {}  # What the run was set to take.
        self._failure: str | None = None  # The error of a traceback that ends the log.
        self._shares_steps = True  # In TensorBoard's files, each series counts its own.
        self._losses = losses_among({name: len(series[name].values) for name in self._names})
        self._losses = self._summed(self._losses)
        self._summed([name for name in validation_among(self._names) if is_loss(name)])

    @property
    def names(self) -> list[str]:
        """The series, in the file's order, without the one that gives the steps."""
        return list(self._names)

    @property
    def training_loss(self) -> str | None:
        """The name of the training loss, or None unless the names leave no doubt.

        For a loss in parts with no total, it names their sum, such as "box_loss + cls_loss".
        """
        return _only(self._losses)

    @property
    def validation_metrics(self) -> list[str]:
        """The names of the metrics of held-out data, with the validation loss first."""

        def preference(name: str) -> tuple[bool, int]:
            """Several values on one step are those of single batches."""
            steps = self._series[name].steps
            return bool(np.any(steps[1:] == steps[:-1])), -len(steps)

        return validation_among(sorted(filter(is_held_out, self._series), key=preference))

    @property
    def rate(self) -> str | None:
        """The name of the learning rate, or None unless exactly one series looks like it.

        A bare column could be either, and is both this and the training loss.
        """
        names = rates_among(self.names)
        first, *others = [self._series[name].values for name in names] or [np.empty(0)]
        return _only(names[:1] if all(np.array_equal(first, each) for each in others) else names)

    def series(self, name: str) -> tuple[Steps, NDArray[np.float64]]:
        """The steps and the values under `name`. Whole steps are int64.

        The name may be in any letter case, and its last words will do where they are clear.
        A series that the file leaves ambiguous raises ValueError, with the line and the cause.
        """
        found = self._find(name)
        return found.steps.copy(), found.values.copy()

    def unit(self, name: str) -> Unit:
        """What the steps of a series count: "steps", "epochs", or only its values' "positions"."""
        return self._find(name).unit

    def _find(self, name: str) -> Series:
        found = self._series[self._spelling_of(name)]
        if found.trouble:
            raise ValueError(found.trouble)
        return found

    def _spelling_of(self, name: str) -> str:
        if name in self._series:
            return name
        wanted = str(name).strip().casefold()
        alike = [own for own in self._series if own.casefold() == wanted]
        if not alike:
            endings = f" {wanted}", f"/{wanted}"
            alike = [own for own in self._names if own.casefold().endswith(endings)]
            alike = [own for own in alike if decision_key(wanted) or not decision_key(own)]
            # "loss" never stands for "val/loss", though "val_loss" does for "history/val_loss".
            if is_loss(wanted) and not is_held_out(wanted):
                alike = [own for own in alike if not is_held_out(own)]
        if len(alike) > 1:
            raise UnknownNameError(
                f"which {escape_for_terminal(name)!r} is meant? Give one of: {list_names(alike)}"
            )
        if not alike:
            names = list_names(self.names) + (self._hint and f". {self._hint}")
            raise UnknownNameError(
                f"the log has no series {escape_for_terminal(name)!r}. It has: {names}"
            )
        return alike[0]

    def _summed(self, losses: list[str]) -> list[str]:
        """If they are the parts of one loss, their sum becomes a series, which stands for them."""
        if not are_parts(losses):
            return losses
        parts = [self._series[name] for name in losses]
        steps, terms = parts[0].steps, [each.values for each in parts]
        if not all(np.array_equal(each.steps, steps) for each in parts):  # Some cells are empty.
            steps = functools.reduce(np.intersect1d, (each.steps for each in parts))
            if 4 * len(steps) < 3 * max(map(len, terms)):
                return losses
            terms = [
                p.values[np.intersect1d(p.steps, steps, return_indices=True)[1]] for p in parts
            ]
        with np.errstate(all="ignore"):
            total = np.sum(terms, axis=0)
        name, trouble = " + ".join(losses), max(each.trouble for each in parts)
        self._series[name] = Series(steps, total, None, parts[0].unit, trouble)
        return [name]

    def __repr__(self) -> str:
        return f"<Log of {list_names(self.names)}>"


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None
