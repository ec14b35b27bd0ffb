"""`paceline tune`: its arguments, and what it prints."""

import os
import shlex
import warnings
from pathlib import Path

import click

from paceline._support.arguments import checked_choice, checked_whole
from paceline._support.text import escape_for_terminal
from paceline.cli._figures import ENDINGS, drawing
from paceline.cli._tune_processes import Processes, filled
from paceline.cli._tune_scores import Scorer
from paceline.cli._wording import printable, strict_json
from paceline.tuning import Tuning
from paceline.tuning._result import WARMUP_SHARE
from paceline.tuning._tune import tune_with


class _Failure(click.ClickException):
    """Its message may have several lines, such as the end of a command's output."""

    exit_code = 2

    def __init__(self, error: Exception) -> None:
        super().__init__(
            "\n".join(escape_for_terminal(line, 1000) for line in str(error).split("\n"))
        )


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--total", type=float, required=True, metavar="N", help="The whole run's updates.")
@click.option("--start", default=1e-3, metavar="LR", help="The first rate to try. Default: 0.001.")
@click.option(
    "--budget", default=1.0, metavar="B", help="The most to spend, in whole runs. Default: 1."
)
@click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    default=1,
    metavar="K",
    help="How many trials may run side by side. Default: 1.",
)
@click.option(
    "--metric",
    metavar="NAME",
    help="The series to judge by. Default: a validation metric, or else the training loss.",
)
@click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Whether lower or higher is better. Default: judged by the metric's name.",
)
@click.option("--pattern", metavar="REGEX", help="For lines that do not name their numbers.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Plot the scores, as .png or .svg.",
)
@click.argument("command", nargs=-1, required=True)
def tune(
    total: float,
    start: float,
    budget: float,
    jobs: int,
    metric: str | None,
    mode: str | None,
    pattern: str | None,
    as_json: bool,
    output: Path | None,
    command: tuple[str, ...],
) -> None:
    """Find the peak rate for any trainer, by short runs of COMMAND.

    {lr}, {steps} and {warmup} in COMMAND are filled in, and the score is read from what it prints.
    {slot}, and the variable PACELINE_SLOT, count the jobs from 0. No shell is used.

    \b
    Example:
      paceline tune --total 20000 -- python train.py --lr {lr} --max-iters {steps}
    """
    try:
        _check(command, output)
        scorer = Scorer(metric, mode, pattern)
        with warnings.catch_warnings(), Processes(command, jobs, scorer) as processes:
            warnings.simplefilter("ignore")  # Output is read while it is half written.
            warnings.filterwarnings("always", "tune: ")
            warnings.showwarning = _show_warning
            tuning = tune_with(
                processes.run, total, start, budget, processes.executor, None, scorer.mode
            )
        if as_json:
            names = "rate", "plan", "trials", "cost"
            click.echo(strict_json({name: getattr(tuning, name) for name in names}))
        else:
            click.echo(
                printable(_as_text(tuning, scorer, command, checked_whole("total", total, 1)))
            )
        if output is not None:
            with drawing(output, 4.5) as figure:
                tuning.plot(figure.add_subplot())
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError) as error:
        raise _Failure(error) from None


def _check(command: tuple[str, ...], output: Path | None) -> None:
    """Refuse now what would otherwise fail only after the trials."""
    if os.name != "posix":
        raise ValueError("this command needs POSIX process groups. Use paceline.tune from Python")
    if unused := [name for name in ("{lr}", "{steps}") if not any(name in a for a in command)]:
        raise ValueError(
            f"the command does not use {' or '.join(unused)}. Each trial needs its own rate and "
            "length, as in: python train.py --lr {lr} --max-iters {steps}"
        )
    if output is not None:
        checked_choice("the output's ending", output.suffix.lower(), *ENDINGS)
        if not output.parent.is_dir():
            raise ValueError(f"the output's folder {output.parent} does not exist")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"\nWarning: {escape_for_terminal(message, 5000).removeprefix('tune: ')}", err=True)


def _as_text(tuning: Tuning, scorer: Scorer, command: tuple[str, ...], total: int) -> str:
    whole_run = filled(command, tuning.rate, total, round(WARMUP_SHARE * total), slot=0)
    direction = "lower" if scorer.mode() == "min" else "higher"
    heading = f"The score is {escape_for_terminal(scorer.metric)!r}, and {direction} is better."
    return f"{heading}\n\n{tuning}\n\n{escape_for_terminal(shlex.join(whole_run), 100_000)}"
