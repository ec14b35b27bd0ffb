"""The commands and their arguments."""

import itertools
import re
import warnings
from functools import partial
from pathlib import Path

import click

from paceline import __version__, logs
from paceline._core import MAX_WINDOW
from paceline._support.arguments import checked_positive, checked_whole
from paceline._support.text import escape_for_terminal
from paceline.cli import (
    _check_output,
    _forecast,
    _options,
    _replay_output,
    _replay_pictures,
    _report_output,
    _report_pictures,
    _show_output,
    _tune,
)
from paceline.cli._plans import Names, plan_from, schedule_from
from paceline.cli._wording import printable
from paceline.logs import Log
from paceline.logs._analysis import check as _check, curves, endings, replay as _replay
from paceline.logs._analysis.curves import Mode
from paceline.logs._analysis.plan_replay import replay_plan
from paceline.logs._log import Unit


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="paceline %(version)s")
def paceline() -> None:
    """See what happened in a run, and what a schedule or a rule would do in the next.

    \b
    Examples:
      paceline report train.log
      paceline forecast train.log --cooldown 2000
      paceline show "sgdr(0.1, 1e-4, 50)" --steps 750
      paceline replay train.log --window 500 1000
      paceline check metrics.csv "cosine(3e-4, 0, 10000, warmup=500)"
      paceline tune --total 20000 -- python train.py --lr {lr} --max-iters {steps}
    """


paceline.add_command(_tune.tune)
paceline.add_command(_forecast.forecast)


@paceline.command(cls=_options.Command)
@click.argument("log", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@_options.metric_option
@_options.mode_option
@_options.column_option
@_options.json_option
@click.option("-o", "--output", type=_options.output_path, help="Plot the run, as .png or .svg.")
@_options.pattern_option
@_options.run_option
def report(
    log: tuple[Path, ...],
    metric: str | None,
    mode: Mode | None,
    column: str | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Say whether a run is falling, flat or diverged, where it was best, and what its schedule was.

    Several logs are compared in one table and one picture.

    \b
    Examples:
      paceline report train.log
      paceline report runs/a runs/b -o runs.png
    """
    reports = {}
    for label, path in _labelled(log, whole_paths=as_json).items():
        if len(log) > 1:
            warnings.showwarning = partial(
                _options.show_warning, about=f"{escape_for_terminal(label, 200)}: "
            )
        logged = _options.read_log(path, pattern, run_number)
        try:
            reports[label] = logs.report(logged, metric=metric, mode=mode, rate=column)
        except ValueError as error:
            error.args = (f"{path}: {error}",)
            raise
    if output is not None:
        _report_pictures.save(reports, output)
    click.echo(printable((_report_output.as_json if as_json else _report_output.as_text)(reports)))


@paceline.command(cls=_options.Command)
@click.argument("schedule", nargs=-1, required=True)
@click.option(
    "--steps",
    type=float,
    required=True,
    metavar="N",
    help="Show steps 0 to N - 1. A plan's `total` is N.",
)
@click.option("-o", "--output", type=_options.output_path, help="Write a .png, .svg or .csv file.")
@_options.epoch_option
@click.option("--lr", type=float, metavar="RATE", help="A plan's `lr`.")
def show(
    schedule: tuple[str, ...],
    steps: int,
    output: Path | None,
    epoch: float | None,
    lr: float | None,
) -> None:
    """Plot schedules, or those of whole plans, in the terminal or in a file.

    \b
    Examples:
      paceline show "cosine(3e-4, 0, total, warmup=500)" "linear(3e-4, 0, total)" --steps 10000
      paceline show "0.1 ** (1 + step // 30)" --steps 90 -o rates.csv
    """
    names = Names(count := checked_whole("steps", steps, 1), epoch, lr)
    schedules = [(" ".join(text.split()), schedule_from(text, names)) for text in schedule]
    if output is None:
        click.echo(_show_output.as_text(schedules, count))
    else:
        _show_output.save(schedules, count, output)


@paceline.command(cls=_options.Command)
@_options.log_argument
@_options.metric_option
@_options.mode_option
@click.option(
    "--window",
    "windows",
    type=click.IntRange(3, MAX_WINDOW),
    multiple=True,
    metavar="N ...",
    help="The windows to try, in logged values. Default: a sweep.",
)
@click.option("--plan", metavar="TEXT", help="Run this plan's rules over the log.")
@_options.total_option
@_options.epoch_option
@_options.logged_lr_option
@_options.json_option
@click.option("-o", "--output", type=_options.output_path, help="Plot the curve, as .png or .svg.")
@_options.pattern_option
@_options.run_option
def replay(
    log: Path,
    metric: str | None,
    mode: Mode | None,
    windows: tuple[int, ...],
    plan: str | None,
    total: float | None,
    epoch: float | None,
    lr: float | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Show when a plan's rules would have fired on a log, or suggest a window for a Trend.

    A replay shows when a rule would fire, not how training would have gone after a cut.

    \b
    Examples:
      paceline replay train.log
      paceline replay runs/today --metric val_loss --window 5 10 -o replay.png
      paceline replay train.log --plan "Controller(0.1, Rule(Plateau(), Cut(0.1)))"
    """
    logged = _options.read_log(log, pattern, run_number)
    name = curves.choose_metric(logged, metric)
    curve, rate = curves.curve_of(logged, name, mode), curves.rate_curve(logged)
    if (ending := endings.ending_of(logged, curve)) is not None:
        warnings.warn(endings.described(curve, ending), stacklevel=1)
    sizes = windows or _replay.default_windows(len(curve.values))
    result = _replay.replay(curve, sizes, curves.rates_along(logged, rate, curve))
    planned = None
    if plan is not None:
        names = Names(total, epoch, lr).otherwise(_logged_names(logged, curve.unit, rate))
        length = None if epoch is None else checked_positive("--epoch", epoch)
        planned = replay_plan(logged, curve, plan_from(plan, names), length)
    if output is not None and planned is not None:
        _replay_pictures.save_plan(curve, result, planned, output)
    elif output is not None:
        _replay_pictures.save_windows(curve, result, output)
    if as_json:
        click.echo(_replay_output.as_json(curve, result, planned))
    else:
        sweep = planned is None or bool(windows)
        click.echo(printable(_replay_output.as_text(curve, result, planned, sweep=sweep)))


@paceline.command(cls=_options.Command)
@_options.log_argument
@click.argument("schedule")
@_options.column_option
@_options.total_option
@_options.epoch_option
@_options.logged_lr_option
@_options.json_option
@_options.pattern_option
@_options.run_option
def check(
    log: Path,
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

    \b
    Example:
      paceline check trainer_state.json "linear(5e-5, 0, 12078)"
    """
    logged = _options.read_log(log, pattern, run_number)
    name = curves.choose_rate(logged, column)
    rates = logged._find(name)
    known = _logged_names(logged, rates.unit, curves.rate_curve(logged, name))
    verdict = _check.check(rates, schedule_from(schedule, Names(total, epoch, lr).otherwise(known)))
    facts = name, len(rates.values), verdict
    text = _check_output.as_json(*facts) if as_json else _check_output.as_text(*facts, rates.unit)
    click.echo(printable(text))
    if verdict.first_difference is not None:
        for word, given in ("total", total), ("lr", lr):
            if (
                given is None
                and (value := getattr(known, word))
                and re.search(rf"\b{word}\b(?! *=)", schedule)
            ):
                advice = f"{word!r} was taken from the log, as {value:.12g}. Set it with --{word}"
                warnings.warn(advice, stacklevel=1)
        raise SystemExit(1)


def _logged_names(log: Log, unit: Unit, rate: curves.Curve | None) -> Names:
    return Names(
        total=max(log._lengths.get(unit, 0), curves.last_step(log, unit)) or None,
        epoch=1 if unit == "epochs" else None,
        lr=None if rate is None else float(rate.values.max()),
    )


def _labelled(paths: tuple[Path, ...], *, whole_paths: bool) -> dict[str, Path]:
    """Each by what tells it from the others: its path, less the folders that all share."""
    if whole_paths:
        return {str(path): path for path in paths}
    levels = zip(*(path.parts[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return {str(Path(*path.parts[shared:])): path for path in paths}
