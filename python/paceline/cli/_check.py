"""`paceline check`: whether the logged learning rate followed a schedule."""

import re
import warnings
from pathlib import Path

import click

from paceline.cli._errors import Command
from paceline.cli._options import (
    column_option,
    epoch_option,
    json_option,
    log_argument,
    logged_lr_option,
    pattern_option,
    run_option,
    total_option,
)
from paceline.cli._plans import PlanVariables, read_schedule, variables_from_log
from paceline.cli._reading import read_log
from paceline.cli._wording import print_json, print_text, quote
from paceline.logs._analysis.check import Comparison, compare_rates
from paceline.logs._analysis.curves import choose_rate, read_rate_curve
from paceline.logs._log import Series

# For each offset, how it is written, and the step of the schedule that step t is compared with.
_OFFSET_WORDS = {0: ("0", "t"), -1: ("-1", "t - 1"), 1: ("+1", "t + 1")}


@click.command(cls=Command)
@log_argument
@click.argument("schedule")
@column_option
@total_option
@epoch_option
@logged_lr_option
@json_option
@pattern_option
@run_option
def check(
    path: Path,
    schedule: str,
    column: str | None,
    total: float | None,
    epoch: float | None,
    lr: float | None,
    as_json: bool,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Compare the logged learning rate with a schedule, at step offsets of 0, -1 and +1.

    Exits with 0 if they match, 1 if they differ, and 2 for bad input.

    An offset of -1 means that the rate logged at step t is the schedule's at t - 1. A value matches
    within 0.6 of a unit in its last printed digit, unless the log has only round numbers. The JSON
    has column, count, match, offset and first_difference.

    \b
    Example:
      paceline check trainer_state.json "linear(5e-5, 0, 12078)"
    """
    log = read_log(path, pattern, run_number)
    name = choose_rate(log, column)
    rates = log._find(name)
    given = PlanVariables(total, epoch, lr)
    logged = variables_from_log(log, rates.unit, read_rate_curve(log, name))
    comparison = compare_rates(rates, read_schedule(schedule, given.with_defaults(logged)))

    if as_json:
        print_json(_to_json(name, rates, comparison))
    else:
        print_text(_to_text(name, rates, comparison))
    if comparison.first_difference is not None:
        if total is None:
            _warn_if_taken_from_log("total", logged.total, schedule)
        if lr is None:
            _warn_if_taken_from_log("lr", logged.lr, schedule)
        raise SystemExit(1)


def _warn_if_taken_from_log(name: str, value: float | None, schedule: str) -> None:
    """A value that the log suggested may be the cause of a mismatch, if the text uses it."""
    is_used = re.search(rf"\b{name}\b(?! *=)", schedule)  # Before "=", it is only a keyword.
    if value and is_used:
        warnings.warn(
            f"{name!r} was taken from the log, as {value:.12g}. Set it with --{name}", stacklevel=1
        )


def _to_json(name: str, rates: Series, comparison: Comparison) -> dict[str, object]:
    return {
        "column": name,
        "count": len(rates.values),
        "match": comparison.first_difference is None,
        "offset": comparison.offset,
        "first_difference": comparison.first_difference,
    }


def _to_text(name: str, rates: Series, comparison: Comparison) -> str:
    offset, schedule_step = _OFFSET_WORDS[comparison.offset]
    difference = comparison.first_difference
    if difference is None:
        return (
            f"Match: all {len(rates.values):,} values of {quote(name)} fit, with offset {offset} "
            f"(the rate logged at step t is the schedule's at {schedule_step})."
        )
    text = (
        f"Mismatch: {quote(name)} first differs at step {difference.step}. The log has "
        f"{difference.logged:.8g} and the schedule {difference.expected:.8g}, with offset "
        f"{offset}, which fits for longest."
    )
    if rates.unit == "epochs":
        text += " The log counts epochs, so the schedule must too."
    return text
