"""`paceline forecast`: where a run's loss will end, under each of several schedules."""

import warnings
from pathlib import Path

import click

from paceline._support.arguments import checked_positive
from paceline.cli._errors import Command
from paceline.cli._forecast.picture import save_picture
from paceline.cli._forecast.text import Answer, describe_forecasts
from paceline.cli._options import (
    OUTPUT_PATH,
    column_option,
    epoch_option,
    json_option,
    log_argument,
    pattern_option,
    run_option,
)
from paceline.cli._plans import PlanVariables, read_schedule
from paceline.cli._reading import read_log
from paceline.cli._wording import on_one_line, print_json, print_text
from paceline.forecasting._arguments import checked_total
from paceline.forecasting._refusals import TooUncertainError
from paceline.logs._analysis.curves import read_rate_curve
from paceline.logs._analysis.forecast import LoggedRun, Question
from paceline.logs._analysis.tokens import with_tokens_as_steps

# A run at a constant rate is asked by default about cooldowns of these shares of its steps so far.
_DEFAULT_COOLDOWN_SHARES = (0.1, 0.2)


@click.command(cls=Command)
@log_argument
@click.option(
    "--total",
    type=float,
    metavar="N",
    help="The step to forecast, and a plan's `total`. Default: where the plan or the run ends.",
)
@click.option(
    "--plan",
    "plans",
    multiple=True,
    metavar="TEXT",
    help="A schedule to ask about, from step 0. Rules are ignored.",
)
@click.option(
    "--cooldown",
    "cooldowns",
    type=float,
    multiple=True,
    metavar="STEPS",
    help="Ask about a linear cooldown to 0 from the log's last step.",
)
@click.option(
    "--used",
    metavar="TEXT",
    help="The run's schedule, before any cut that the log shows. Default: the logged rate.",
)
@click.option(
    "--metric",
    metavar="NAME",
    help="The loss to forecast. Default: the validation loss if it was logged often enough, or "
    "else the training loss.",
)
@click.option(
    "--by",
    type=float,
    default=1,
    metavar="N",
    help="The tokens or samples in one update, if the log's steps count those.",
)
@column_option
@epoch_option
@json_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Plot it, as .png or .svg.")
@pattern_option
@run_option
def forecast(
    path: Path,
    total: float | None,
    plans: tuple[str, ...],
    cooldowns: tuple[float, ...],
    used: str | None,
    metric: str | None,
    by: float,
    column: str | None,
    epoch: float | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Say where a run's loss will end: as it is going, under other plans, or after a cooldown.

    The JSON has metric and forecasts, each with plan, total, loss, low, high and is_guess.

    \b
    Examples:
      paceline forecast train.log
      paceline forecast train.log --cooldown 1000 --cooldown 4000 -o forecast.png
      paceline forecast train.log --total 30000 --plan "cosine(lr, 0, total, warmup=700)"
    """
    if total is not None:
        total = checked_total(total)
    by = checked_positive("--by", by)
    log = with_tokens_as_steps(read_log(path, pattern, run_number), by)
    rate = read_rate_curve(log, column)
    if used is None:
        run = LoggedRun(log, metric, rate, total=total, by=by)
    else:
        logged_peak = None if rate is None else float(rate.values.max())
        schedule = read_schedule(used, PlanVariables(total, epoch, logged_peak))
        run = LoggedRun(log, metric, rate, schedule, on_one_line(used), by=by)

    if not plans and not cooldowns and run.is_at_constant_rate():
        cooldowns = _default_cooldowns(run)
    variables = PlanVariables(total or run.length, epoch, run.peak)
    questions = []
    for text in plans:
        questions.append(run.follow_plan(on_one_line(text), read_schedule(text, variables), total))
    for length in cooldowns:
        questions.append(run.cool_down(checked_positive("--cooldown", length)))

    answers = _answer_for_run_itself(run, total, questions)
    answers += _answer_questions(run, questions, has_other_answer=bool(answers))
    if output is not None:
        save_picture(run, answers, output)
    if as_json:
        print_json({"metric": run.curve.name, "forecasts": [_to_json(item) for item in answers]})
    else:
        print_text(describe_forecasts(path.name, run, answers))


def _default_cooldowns(run: LoggedRun) -> tuple[float, ...]:
    lengths = {max(round(share * run.last_step), 1) for share in _DEFAULT_COOLDOWN_SHARES}
    return tuple(sorted(lengths))


def _answer_for_run_itself(
    run: LoggedRun, total: float | None, other_questions: list[Question]
) -> list[Answer]:
    """Return the answer for the run's own schedule, carried on, as a list of at most one.

    A run of unknown length is carried on as far as the longest other question. If it has no answer,
    as when its end is too far off, that is an error only if nothing else was asked.
    """
    furthest = max((question.total for question in other_questions), default=None)
    try:
        question = run.carry_on(total or run.length or furthest)
        return [Answer(question, run.answer(question))]
    except ValueError as error:
        if not other_questions:
            raise
        warnings.warn(f"the run's own schedule is left out: {error}", stacklevel=1)
        return []


def _answer_questions(
    run: LoggedRun, questions: list[Question], *, has_other_answer: bool
) -> list[Answer]:
    """A question that is only too uncertain costs a warning, if some other has an answer."""
    answers = []
    errors = []
    for question in questions:
        try:
            answers.append(Answer(question, run.answer(question)))
        except TooUncertainError as error:
            errors.append((question, error))
    for question, cause in errors:
        if not answers and not has_other_answer:
            raise cause
        warnings.warn(f"{question.plan} is left out: {cause}", stacklevel=1)
    return answers


def _to_json(answer: Answer) -> dict[str, object]:
    total = answer.question.total
    return {
        "plan": answer.question.plan,
        "total": int(total) if total % 1 == 0 else total,
        **answer.forecast._asdict(),
    }
