"""`paceline tune`: finding the peak learning rate by short runs of any trainer's command."""

import os
import shlex
import warnings
from pathlib import Path

import click

from paceline._driver.tuned import WARMUP_SHARE
from paceline._support.text import escape_for_terminal
from paceline.cli._errors import INPUT_ERRORS, LONGEST_MESSAGE, BadInputError
from paceline.cli._figures import checked_suffix, drawing
from paceline.cli._options import OUTPUT_PATH, json_option, mode_option
from paceline.cli._tune.placeholders import check_placeholders, fill_placeholders, read_start
from paceline.cli._tune.processes import TrialRunner
from paceline.cli._tune.scores import Scorer
from paceline.cli._wording import print_json, print_text, quote
from paceline.tuning import Tuning
from paceline.tuning._settings import checked_settings
from paceline.tuning._tune import tune_with

_WARNING_PREFIX = "tune: "  # The search's own warnings start with this.


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--total", type=float, required=True, metavar="N", help="The whole run's updates.")
@click.option(
    "--start",
    "start_texts",
    multiple=True,
    metavar="[NAME=]LR",
    help="The first rate to try. Default: 0.001. To tune several, give each with a name.",
)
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
@mode_option
@click.option("--pattern", metavar="REGEX", help="For lines that do not name their numbers.")
@click.option(
    "--journal",
    type=OUTPUT_PATH,
    help="Keep each finished trial in this file, and go on from it after an interruption.",
)
@json_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Plot the scores, as .png or .svg.")
@click.argument("command", nargs=-1, required=True)
def tune(
    total: float,
    start_texts: tuple[str, ...],
    budget: float,
    jobs: int,
    metric: str | None,
    mode: str | None,
    pattern: str | None,
    journal: Path | None,
    as_json: bool,
    output: Path | None,
    command: tuple[str, ...],
) -> None:
    """Find the peak rate for any trainer, by short runs of COMMAND.

    {lr}, {steps} and {warmup} in COMMAND are filled in, and the score is read from what it prints.
    A rate that --start names is {NAME}. {slot}, and the variable PACELINE_SLOT, count the jobs
    from 0. No shell is used.

    The JSON has rate, plan, trials and cost, and rates if they have names. A ruined trial's score
    is null.

    \b
    Examples:
      paceline tune --total 20000 -- python train.py --lr {lr} --max-iters {steps}
      paceline tune --total 20000 --start muon=0.02 --start adamw=3e-4 \\
        --journal tune.jsonl -- python train.py {muon} {adamw} {steps}
    """
    try:
        settings = checked_settings(total, read_start(start_texts), budget)
        check_placeholders(command, settings.names)
        _check_before_trials(output)
        scorer = Scorer(metric, mode, pattern)
        with warnings.catch_warnings(), TrialRunner(command, jobs, scorer) as runner:
            # A trial's output is read when half written, so the readers' warnings are hidden.
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", _WARNING_PREFIX)
            warnings.showwarning = _show_warning
            tuning = tune_with(
                runner, settings, runner.executor, progress=None, journal_path=journal
            )

        if as_json:
            print_json(_to_json(tuning))
        else:
            print_text(_to_text(tuning, scorer, command, settings.total))
        if output is not None:
            with drawing(output, height=4.5) as figure:
                tuning.plot(figure.add_subplot())
    except BrokenPipeError:  # click ends quietly on this, as after `| head`.
        raise
    except INPUT_ERRORS as error:
        # Unlike in the other commands, a message keeps its lines, as it may quote a trial's output.
        message = "\n".join([str(error), *getattr(error, "__notes__", [])])
        lines = [escape_for_terminal(line, 1000) for line in message.split("\n")]
        raise BadInputError("\n".join(lines)) from None


def _check_before_trials(output: Path | None) -> None:
    """Refuse now what would otherwise fail only after the trials."""
    if not hasattr(os, "killpg"):
        raise ValueError(
            "this command needs process groups, which Windows lacks. Use paceline.tune from Python"
        )
    if output is not None:
        checked_suffix(output)
        if not output.parent.is_dir():
            raise ValueError(f"the output's folder {output.parent} does not exist")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning on a new line, since the progress bar may be on this one."""
    text = escape_for_terminal(message, LONGEST_MESSAGE).removeprefix(_WARNING_PREFIX)
    click.echo(f"\nWarning: {text}", err=True)


def _to_json(tuning: Tuning) -> dict[str, object]:
    result = {
        "rate": tuning.rate,
        "plan": tuning.plan,
        "trials": tuning.trials,
        "cost": tuning.cost,
    }
    return {**result, "rates": tuning.rates} if tuning.rates else result


def _to_text(tuning: Tuning, scorer: Scorer, command: tuple[str, ...], total: int) -> str:
    """Return what the score is, the search's table, and the command for the whole run."""
    direction = "lower" if scorer.mode() == "min" else "higher"
    heading = f"The score is {quote(scorer.metric)}, and {direction} is better."
    warmup = round(WARMUP_SHARE * total)
    arguments = fill_placeholders(command, tuning.rate, tuning.rates, total, warmup, slot=0)
    whole_run = shlex.join(arguments)
    return f"{heading}\n\n{tuning}\n\n{escape_for_terminal(whole_run, 100_000)}"
