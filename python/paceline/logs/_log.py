"""What a log holds, once it has been read."""

import functools
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Floats, Steps as Steps, Unit as Unit
from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._names import (
    SUM_SEPARATOR,
    are_loss_parts,
    decision_key,
    is_held_out,
    is_loss,
    losses_among,
    rates_among,
    validation_among,
)

PATTERN_HINT = (
    "If its lines need spelling out, give a pattern (pattern= or --pattern), such as "
    "'(?P<step>[0-9]+): (?P<loss>[^ ,]+)'"
)
# The parts of a loss are summed only if they share at least this much of the longest one's steps.
_LEAST_SHARED_STEPS = 0.75


class Series(NamedTuple):
    """The values that were logged under one name.

    Attributes:
        steps: The step of each value.
        values: The values.
        spellings: The longest few values as the file spelled them, which keeps their trailing
            zeros. It is None where the file held binary numbers or JSON.
        unit: What the steps count.
        trouble: Why the series cannot be trusted, if it cannot. This becomes an error only when
            the series is asked for.
    """

    steps: Steps
    values: Floats
    spellings: list[str] | None
    unit: Unit = "steps"
    trouble: str = ""


class UnknownNameError(KeyError, ValueError):
    """A name matches no series, or several."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes.


class Log:
    """Named series of numbers. `paceline.logs.read` makes one.

    A series has a role only if its name says so:

    - The training loss has `loss`, `nll`, `xent` or `cross_entropy` in its name, or is `cost`,
      `trl` or `l_pix`. Of several, it is a total such as `total_loss`, and then the longest.
    - The reward is `reward`, `ep_rew_mean`, `episodic_return` or the like.
    - A validation metric has `val`, `eval`, `test` or `dev`, or is under `metrics/`, and has a word
      that says which way is better, such as `loss`, `wer` or `accuracy`. Validation comes before
      test, a total loss before other metrics, and `mAP50-95` before `mAP50`.
    - The learning rate has `lr` or `learning rate`, or is `rate`.

    Example:
        >>> with CsvLog("log.csv", ["step", "loss", "lr"]) as log:
        ...     log.write(step=1, loss=2.5, lr=0.1)
        >>> log = read("log.csv")
        >>> log.training_loss, log.rate
        ('loss', 'lr')
    """

    # The members with a leading underscore are hidden from users, but shared within paceline: the
    # readers set them, and the analyses read them. Pickles store their names, and older pickles
    # lack these three.
    _results: Mapping[str, float] = MappingProxyType({})  # Printed only after training had ended.
    _last_lines: Mapping[str, str] = MappingProxyType({})  # The line of each last printed value.
    _left_out_to: float = 0  # The step of the last training loss that an analysis has left out.

    def __init__(self, series: dict[str, Series], step_name: str | None) -> None:
        self._series = series
        self._names = [name for name in series if name != step_name]
        lengths = {name: len(series[name].values) for name in self._names}
        self._losses = losses_among(lengths)  # The likeliest names for the training loss.
        self._hint = ""  # What to try when a series is not found.
        self._lengths: dict[Unit, float] = {}  # The length that the run was set to have.
        self._failure: str | None = None  # The error of a traceback that ends the log.
        self._shares_steps = True  # False in TensorBoard's files, where each series counts its own.

        training_sum = self._add_sum(self._losses)
        if training_sum is not None:
            self._losses = [training_sum]
        self._add_sum([name for name in validation_among(self._names) if is_loss(name)])

    @property
    def names(self) -> list[str]:
        """The names of the series, in the file's order, without the one that gives the steps.

        Example:
            >>> with CsvLog("log.csv", ["step", "loss", "lr"]) as log:
            ...     log.write(step=1, loss=2.5, lr=0.1)
            >>> read("log.csv").names
            ['loss', 'lr']
        """
        return list(self._names)

    @property
    def training_loss(self) -> str | None:
        """The name of the training loss, or None if the names leave a doubt.

        For a loss in parts with no total, it names their sum, which `series` also takes.

        Example:
            >>> with CsvLog("log.csv", ["step", "box_loss", "cls_loss"]) as log:
            ...     log.write(step=1, box_loss=2.5, cls_loss=0.5)
            >>> read("log.csv").training_loss
            'box_loss + cls_loss'
        """
        return self._losses[0] if len(self._losses) == 1 else None

    @property
    def validation_metrics(self) -> list[str]:
        """The names of the metrics of held-out data, with the validation loss first.

        Example:
            >>> with CsvLog("log.csv", ["step", "loss", "val_acc", "val_loss"]) as log:
            ...     log.write(step=1, loss=2.5, val_acc=0.4, val_loss=2.6)
            >>> read("log.csv").validation_metrics
            ['val_loss', 'val_acc']
        """

        def rank(name: str) -> tuple[bool, int]:
            """Whole evaluations come before single batches, and then longer series come first."""
            steps = self._series[name].steps
            is_per_batch = bool(np.any(steps[1:] == steps[:-1]))
            return is_per_batch, -len(steps)

        held_out_names = [name for name in self._series if is_held_out(name)]
        return validation_among(sorted(held_out_names, key=rank))

    @property
    def rate(self) -> str | None:
        """The name of the learning rate, or None if that is not clear.

        Of several series that are named like a rate, only the longest count, and it is the first
        that most of those are equal to. A bare column could be a rate or a loss, and is both this
        and the training loss.

        Example:
            >>> with CsvLog("log.csv", ["step", "loss", "learning_rate"]) as log:
            ...     log.write(step=1, loss=2.5, learning_rate=0.1)
            >>> read("log.csv").rate
            'learning_rate'
        """
        rates = {name: self._series[name].values for name in rates_among(self._names)}
        longest = max((len(values) for values in rates.values()), default=0)
        contents = {
            name: values.tobytes() for name, values in rates.items() if 2 * len(values) > longest
        }
        counts = Counter(contents.values())
        return next((name for name in contents if 2 * counts[contents[name]] > len(contents)), None)

    def series(self, name: str) -> tuple[Steps, Floats]:
        """Return the steps and the values of one series.

        Args:
            name: The series' name, in any letter case. Its last words will do if only one series
                ends in them.

        Returns:
            The steps and the values, as new NumPy arrays. Whole steps are int64.

        Raises:
            KeyError: If the name matches no series, or several. This error is a ValueError too.
            ValueError: If the file leaves the series ambiguous. It gives the line and the cause.

        Example:
            >>> with CsvLog("log.csv", ["step", "train/loss"]) as log:
            ...     log.write(**{"step": 10, "train/loss": 2.5})
            >>> steps, values = read("log.csv").series("loss")
            >>> steps.tolist(), values.tolist()
            ([10], [2.5])
        """
        series = self._find(name)
        return series.steps.copy(), series.values.copy()

    def unit(self, name: str) -> Unit:
        """Return what the steps of a series count.

        Args:
            name: The series' name, as `series` takes it.

        Returns:
            "steps" or "epochs", or "positions" if the log has no counter and its values are only
            numbered.

        Example:
            >>> with CsvLog("log.csv", ["epoch", "loss"]) as log:
            ...     log.write(epoch=1, loss=2.5)
            >>> read("log.csv").unit("loss")
            'epochs'
        """
        return self._find(name).unit

    def __repr__(self) -> str:
        return f"<Log of {list_names(self.names)}>"

    def _with_results(self) -> "Log":
        """Return a log in which each closing result is also a series, of one value."""
        loss = self._series[self._losses[0]] if self._losses else None
        series = dict(self._series)
        for name, value in self._results.items():
            if loss is None:
                result = Series(np.zeros(1, np.int64), np.array([value]), None, "positions")
            else:
                result = Series(loss.steps[-1:], np.array([value]), None, loss.unit)
            series.setdefault(name, result)
        return Log({name: series[name] for name in [*self._names, *self._results]}, None)

    def _find(self, name: str) -> Series:
        """Return the series itself, and not a copy. Raise if it cannot be trusted."""
        series = self._series[self._full_name(name)]
        if series.trouble:
            raise ValueError(series.trouble)
        return series

    def _full_name(self, name: str) -> str:
        """Return a name as the log spells it. Raise unless it matches exactly one series."""
        if name in self._series:
            return name
        matches = self._matching_names(str(name).strip().casefold())
        if len(matches) == 1:
            return matches[0]
        shown_name = escape_for_terminal(name)
        if matches:
            raise UnknownNameError(
                f"which {shown_name!r} is meant? Give one of: {list_names(matches)}"
            )
        hint = f". {self._hint}" if self._hint else ""
        raise UnknownNameError(
            f"the log has no series {shown_name!r}. It has: {list_names(self.names)}{hint}"
        )

    def _matching_names(self, wanted: str) -> list[str]:
        """Return the names that equal `wanted` in lower case, or else those that end in it."""
        equal_names = [name for name in self._series if name.casefold() == wanted]
        if equal_names:
            return equal_names
        endings = (f" {wanted}", f"/{wanted}")
        matches = [name for name in self._names if name.casefold().endswith(endings)]
        if not decision_key(wanted):
            matches = [name for name in matches if not decision_key(name)]
        # "loss" never stands for "val/loss", though "val_loss" does for "history/val_loss".
        if is_loss(wanted) and not is_held_out(wanted):
            matches = [name for name in matches if not is_held_out(name)]
        return matches

    def _add_sum(self, losses: list[str]) -> str | None:
        """If these losses are the parts of one, add their sum as a series, and return its name."""
        if not are_loss_parts(losses):
            return None
        total = _sum_series([self._series[name] for name in losses])
        if total is None:
            return None
        name = SUM_SEPARATOR.join(losses)
        self._series[name] = total
        return name


def _sum_series(parts: list[Series]) -> Series | None:
    """Return the sum at the steps that all the parts have, or None if those are too few."""
    steps = parts[0].steps
    terms = [part.values for part in parts]
    if not all(np.array_equal(part.steps, steps) for part in parts):  # Some cells are empty.
        steps = functools.reduce(np.intersect1d, [part.steps for part in parts])
        if len(steps) < _LEAST_SHARED_STEPS * max(len(part.steps) for part in parts):
            return None
        terms = []
        for part in parts:
            _, indices, _ = np.intersect1d(part.steps, steps, return_indices=True)
            terms.append(part.values[indices])
    with np.errstate(all="ignore"):
        total = np.sum(terms, axis=0)
    trouble = max(part.trouble for part in parts)  # This is empty only if all of them are.
    return Series(steps, total, spellings=None, unit=parts[0].unit, trouble=trouble)
