"""What the commands share: their common options, reading a log, and showing a mistake."""

import shlex
import warnings
from pathlib import Path
from typing import Any

import click

from paceline._support.text import escape_for_terminal
from paceline.logs import Log, read
from paceline.logs._analysis.curves import UnclearSeriesError
from paceline.logs._readers.formats import files_at

_LONG_FILE_BYTES = 5_000_000
_TYPED = "paceline.typed"


class _BadInput(click.ClickException):
    exit_code = 2


class Command(click.Command):
    """Shows a user's mistakes and warnings as one line each, and takes `--window 500 1000`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_TYPED] = ["paceline", str(self.name), *args]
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
            warnings.showwarning = show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except UnclearSeriesError as error:
                typed = ctx.meta[_TYPED]
                command = shlex.join([*typed[:2], error.option, error.likeliest or "", *typed[2:]])
                advice = (
                    f", as in:\n  {escape_for_terminal(command, 5000)}" if error.likeliest else ""
                )
                raise _BadInput(escape_for_terminal(error, 5000) + advice) from None
            except (ValueError, OSError, ImportError) as error:
                raise _BadInput(escape_for_terminal(error, 5000)) from None


def show_warning(message: Warning | str, *_: object, about: str = "", **__: object) -> None:
    click.echo(f"Warning: {about}{escape_for_terminal(message, 5000)}", err=True)


log_argument = click.argument("log", type=click.Path(exists=True, path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
pattern_option = click.option(
    "--pattern",
    metavar="REGEX",
    help="For lines that do not name their numbers: a regular expression whose named groups are "
    "the series, such as '(?P<step>[0-9]+): (?P<loss>[^ ,]+)'.",
)
run_option = click.option(
    "--run",
    "run_number",
    type=click.IntRange(1),
    metavar="N",
    help="Which of several runs in one file to read, from 1. Default: the longest.",
)
output_path = click.Path(dir_okay=False, path_type=Path)
metric_option = click.option(
    "--metric", metavar="NAME", help="The series to watch. Default: the reward, or else the loss."
)
mode_option = click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Whether lower or higher is better. Default: judged by the metric's name.",
)
column_option = click.option(
    "--column", metavar="NAME", help="The logged rate. Default: found by its name."
)
total_option = click.option(
    "--total",
    type=float,
    metavar="N",
    help="A plan's `total`. Default: the run's length, or else its last step.",
)
epoch_option = click.option(
    "--epoch", type=float, metavar="N", help="A plan's `epoch`: the steps in an epoch."
)
logged_lr_option = click.option(
    "--lr", type=float, metavar="RATE", help="A plan's `lr`. Default: the highest logged rate."
)


def read_log(path: Path, pattern: str | None, run: int | None) -> Log:
    if (size := sum(file.stat().st_size for file in files_at(path))) < _LONG_FILE_BYTES:
        return read(path, pattern=pattern, run=run)
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=size)
        return read(
            path, pattern=pattern, run=run, progress=lambda done: bar.update(task, completed=done)
        )
