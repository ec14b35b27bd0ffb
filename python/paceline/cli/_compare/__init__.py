"""`paceline compare`: which run of a sweep is best, and which rate to use or to try next."""

from pathlib import Path

import click

from paceline._diagnosis.curve import Mode
from paceline.cli._compare.advice import Advice, advise
from paceline.cli._compare.picture import save_picture
from paceline.cli._compare.ranking import Ranking, rank
from paceline.cli._compare.runs import read_runs
from paceline.cli._compare.text import describe_sweep
from paceline.cli._errors import Command
from paceline.cli._options import (
    EXISTING_PATH,
    OUTPUT_PATH,
    column_option,
    json_option,
    mode_option,
    pattern_option,
    run_option,
)
from paceline.cli._reading import paths_by_label
from paceline.cli._wording import print_json, print_text
from paceline.forecasting._arguments import checked_total

_JSON_KEYS_OF_A_RUN = ("log", "peak", "score", "margin", "state", "step", "note", "is_evidence")


@click.command(cls=Command)
@click.argument("log", nargs=-1, required=True, type=EXISTING_PATH)
@click.option(
    "--total",
    type=float,
    metavar="N",
    help="The runs' length. One that has not reached it is ranked by its forecast. Default: the "
    "length that the logs show, if they do.",
)
@click.option(
    "--metric",
    metavar="NAME",
    help="The series to rank by. Default: a validation metric if all have one, or else the loss.",
)
@mode_option
@column_option
@json_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Plot the sweep, as .png or .svg.")
@pattern_option
@run_option
def compare(
    log: tuple[Path, ...],
    total: float | None,
    metric: str | None,
    mode: Mode | None,
    column: str | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Rank the runs of a sweep over the learning rate, and say which rate to use or to try next.

    Each LOG is a run's log, or its folder. --run applies to the logs that hold several runs.

    The JSON has metric, mode, rate, advice ("use", "try" or null) and runs, best first. Each run
    has log, peak, score, margin, state, step, note, too_close, and is_evidence if it takes part in
    the advice.

    \b
    Examples:
      paceline compare runs/*
      paceline compare runs/*.log --total 20000 -o sweep.png
    """
    if total is not None:
        total = checked_total(total)
    paths = paths_by_label(log, is_shortened=not as_json)
    if len(paths) < 2:
        raise ValueError("give at least two runs, as in: paceline compare runs/*")

    runs, unread = read_runs(paths, metric, column, pattern, run_number)
    ranking = rank(runs, unread, metric, mode, total)
    advice = advise(ranking)
    if output is not None:
        save_picture(ranking, advice, output)
    if as_json:
        print_json(_to_json(ranking, advice))
    else:
        print_text(describe_sweep(ranking, advice))


def _to_json(ranking: Ranking, advice: Advice | None) -> dict[str, object]:
    too_close = [standing.log for standing in ranking.too_close]
    runs = []
    for standing in ranking.standings:
        facts = {key: getattr(standing, key) for key in _JSON_KEYS_OF_A_RUN}
        runs.append({**facts, "too_close": standing.log in too_close})
    return {
        "metric": ranking.metric,
        "mode": ranking.mode,
        "rate": None if advice is None else advice.rate,
        "advice": None if advice is None else advice.action,
        "runs": runs,
    }
