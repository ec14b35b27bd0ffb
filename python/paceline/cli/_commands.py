"""The commands and their arguments."""

import warnings
from pathlib import Path
from typing import Any

import click

from paceline import __version__, parse
from paceline._core import MAX_WINDOW
from paceline._text import inert
from paceline.cli import _pictures, _reports
from paceline.logs import Log, read
from paceline.logs._analysis import check as _check, replay as _replay
from paceline.logs._readers.formats import files_at

_LONG_FILE_BYTES = 5_000_000


class _BadInput(click.ClickException):
    exit_code = 2


class _Command(click.Command):
    """Shows a user's mistakes and warnings as one line each, and takes `--window 500 1000`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:
            follows_window = spread[-2:-1] == ["--window"] or "".join(spread[-1:]).startswith(
                "--window="
            )
            spread += (
                ["--window", argument] if follows_window and argument.isdigit() else [argument]
            )
        return super().parse_args(ctx, spread)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ValueError, OSError, ImportError) as error:
                raise _BadInput(inert(error, 5000)) from None


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {inert(message, 5000)}", err=True)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="paceline %(version)s")
def paceline() -> None:
    """See what a schedule or a plateau rule will do, before spending GPU hours on it.

    \b
    Examples:
      paceline show "sgdr(0.1, 1e-4, 50)" --steps 750
      paceline replay train.log --window 500 1000
      paceline check metrics.csv "cosine(3e-4, 0, 10000, warmup=500)"
    """


_log_argument = click.argument("log", type=click.Path(exists=True, path_type=Path))
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_pattern_option = click.option(
    "--pattern",
    metavar="REGEX",
    help="For lines that do not name their numbers: a regular expression whose named groups are "
    "the series, such as '(?P<step>[0-9]+): (?P<loss>[^ ,]+)'.",
)
_output_path = click.Path(dir_okay=False, path_type=Path)


@paceline.command(cls=_Command)
@click.argument("schedule")
@click.option("--steps", type=float, required=True, metavar="N", help="Show steps 0 to N - 1.")
@click.option("-o", "--output", type=_output_path, help="Write a .png, .svg or .csv file.")
def show(schedule: str, steps: int, output: Path | None) -> None:
    """Plot a schedule in the terminal, or write it to a file.

    \b
    Examples:
      paceline show "cosine(3e-4, 0, 10000, warmup=500)" --steps 10000
      paceline show "0.1 ** (1 + step // 30)" --steps 90 -o rates.csv
    """
    if output is None:
        click.echo(_pictures.schedule_as_text(parse(schedule), steps))
    else:
        _pictures.save_schedule(parse(schedule), steps, output)


@paceline.command(cls=_Command)
@_log_argument
@click.option("--metric", metavar="NAME", help="The series to watch. Default: the training loss.")
@click.option(
    "--window",
    "windows",
    type=click.IntRange(3, MAX_WINDOW),
    multiple=True,
    metavar="N ...",
    help="The windows to try, in logged values. Default: a sweep.",
)
@_json_option
@click.option("-o", "--output", type=_output_path, help="Plot the curve, as .png or .svg.")
@_pattern_option
def replay(
    log: Path,
    metric: str | None,
    windows: tuple[int, ...],
    as_json: bool,
    output: Path | None,
    pattern: str | None,
) -> None:
    """Show when a Trend rule would have fired on a logged loss, and suggest a window.

    A replay shows when a rule would fire, not how training would have gone after a cut.

    \b
    Examples:
      paceline replay train.log
      paceline replay runs/today --metric val_loss --window 5 10 -o replay.png
    """
    logged = _read(log, pattern)
    name = _choose(logged, metric, logged.training_loss, "the training loss", "--metric")
    steps, losses = logged.series(name)
    result = _replay.replay(steps, losses, windows or _replay.default_windows(len(losses)))
    if output is not None:
        _pictures.save_replay(name, steps, losses, result, output)
    report = _reports.replay_as_json if as_json else _reports.replay_as_text
    click.echo(report(name, len(losses), result))


@paceline.command(cls=_Command)
@_log_argument
@click.argument("schedule")
@click.option("--column", metavar="NAME", help="The logged rate. Default: found by its name.")
@_json_option
@_pattern_option
def check(log: Path, schedule: str, column: str | None, as_json: bool, pattern: str | None) -> None:
    """Compare the logged learning rate with a schedule, at step offsets of 0, -1 and +1.

    Exits with 0 if they match, 1 if they differ, and 2 for bad input.

    \b
    Example:
      paceline check trainer_state.json "linear(5e-5, 0, 12078)"
    """
    expected, logged = parse(schedule), _read(log, pattern)
    name = _choose(logged, column, logged.rate, "the learning rate", "--column")
    rates = logged._find(name)
    verdict = _check.check(rates, expected)
    report = _reports.check_as_json if as_json else _reports.check_as_text
    click.echo(report(name, len(rates.values), verdict))
    if verdict.first_difference is not None:
        raise SystemExit(1)


def _read(path: Path, pattern: str | None) -> Log:
    if (size := sum(file.stat().st_size for file in files_at(path))) < _LONG_FILE_BYTES:
        return read(path, pattern=pattern)
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=size)
        return read(path, pattern=pattern, progress=lambda done: bar.update(task, completed=done))


def _choose(log: Log, given: str | None, likely: str | None, what: str, option: str) -> str:
    if given is not None:
        return log._spelling_of(given)
    if likely is None:
        choices = log._choices(f"Choose one with {option}")
        raise ValueError(f"cannot tell which series is {what}. {choices}")
    return likely
