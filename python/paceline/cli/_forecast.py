"""`paceline forecast`: its arguments, and the questions that they stand for."""

import warnings
from pathlib import Path

import click

from paceline._forecast.arguments import checked_total
from paceline._support.arguments import checked_positive
from paceline.cli import _forecast_output, _forecast_picture, _options
from paceline.cli._plans import Names, schedule_from
from paceline.cli._wording import printable
from paceline.logs._analysis import curves
from paceline.logs._analysis.forecast import LoggedRun, Question

_USUAL_COOLDOWNS = (0.1, 0.2)  # Of the steps so far.


@click.command(cls=_options.Command)
@_options.log_argument
@click.option(
    "--total",
    type=float,
    metavar="N",
    help="The step to forecast, and a plan's `total`. Default: where the plan or the run ends.",
)
@click.option(
    "--plan", "plans", multiple=True, metavar="TEXT", help="A schedule to ask about, from step 0."
)
@click.option(
    "--cooldown",
    "cooldowns",
    type=float,
    multiple=True,
    metavar="STEPS",
    help="Ask about a linear cooldown to 0 from the log's last step.",
)
@click.option("--used", metavar="TEXT", help="The run's schedule. Default: the logged rate.")
@click.option(
    "--metric",
    metavar="NAME",
    help="The loss to forecast. Default: the validation loss if it was logged often enough, or "
    "else the training loss.",
)
@_options.column_option
@_options.epoch_option
@_options.json_option
@click.option("-o", "--output", type=_options.output_path, help="Plot it, as .png or .svg.")
@_options.pattern_option
@_options.run_option
def forecast(
    log: Path,
    total: float | None,
    plans: tuple[str, ...],
    cooldowns: tuple[float, ...],
    used: str | None,
    metric: str | None,
    column: str | None,
    epoch: float | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Say where a run's loss will end: as it is going, under other plans, or after a cooldown.

    \b
    Examples:
      paceline forecast train.log
      paceline forecast train.log --cooldown 1000 --cooldown 4000 -o forecast.png
      paceline forecast train.log --total 30000 --plan "cosine(lr, 0, total, warmup=700)"
    """
    total = None if total is None else checked_total(total)
    logged = _options.read_log(log, pattern, run_number)
    rate = curves.rate_curve(logged, column)
    if used is None:
        run = LoggedRun(logged, metric, rate)
    else:
        names = Names(total, epoch, None if rate is None else float(rate.values.max()))
        run = LoggedRun(logged, metric, None, schedule_from(used, names), text=_one_line(used))

    if not plans and not cooldowns and run.is_at_constant_rate():
        cooldowns = tuple(dict.fromkeys(max(round(s * run.now), 1) for s in _USUAL_COOLDOWNS))
    names = Names(total or run.length, epoch, run.peak)
    asked = [run.under(_one_line(text), schedule_from(text, names), total) for text in plans]
    asked += [run.cooldown(checked_positive("--cooldown", steps)) for steps in cooldowns]
    questions = [*_carried_on(run, total, asked), *asked]
    answers = [(each, run.forecaster.forecast(each.rate_at, each.total)) for each in questions]

    if output is not None:
        _forecast_picture.save(run, questions, output)
    if as_json:
        click.echo(_forecast_output.as_json(run, answers))
    else:
        click.echo(printable(_forecast_output.as_text(log.name, run, answers)))


def _carried_on(run: LoggedRun, total: float | None, asked: list[Question]) -> list[Question]:
    """With no length of its own, it goes as far as the longest other question."""
    furthest = max((each.total for each in asked), default=None)
    try:
        question = run.carried_on(total or run.length or furthest)
        run.forecaster.forecast(question.rate_at, question.total)  # Its end may be too far off.
    except ValueError as error:
        if not asked:
            raise
        warnings.warn(f"the run's own schedule is left out: {error}", stacklevel=1)
        return []
    return [question]


def _one_line(text: str) -> str:
    return " ".join(text.split())
