"""`paceline report`: what happened in a run, or in several."""

import dataclasses
import functools
import warnings
from pathlib import Path

import click

from paceline._diagnosis.curve import Mode
from paceline._support.text import escape_for_terminal
from paceline.cli._errors import Command, show_warning
from paceline.cli._options import (
    EXISTING_PATH,
    OUTPUT_PATH,
    column_option,
    json_option,
    metric_option,
    mode_option,
    pattern_option,
    run_option,
)
from paceline.cli._reading import read_log
from paceline.cli._report.comparison import compare_reports
from paceline.cli._report.picture import save_picture
from paceline.cli._report.text import describe_report
from paceline.cli._wording import print_json, print_text
from paceline.logs import Report, report as make_report


@click.command(cls=Command)
@click.argument("log", nargs=-1, required=True, type=EXISTING_PATH)
@metric_option
@mode_option
@column_option
@json_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Plot the run, as .png or .svg.")
@pattern_option
@run_option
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
    paths = log
    shared_depth = 0 if as_json else _count_shared_folders(paths)
    paths_by_label = {str(Path(*path.parts[shared_depth:])): path for path in paths}

    reports = {}
    for label, path in paths_by_label.items():
        if len(paths) > 1:  # `Command` puts the usual handler back when the command ends.
            prefix = f"{escape_for_terminal(label, 200)}: "
            warnings.showwarning = functools.partial(show_warning, prefix=prefix)
        content = read_log(path, pattern, run_number)
        try:
            reports[label] = make_report(content, metric=metric, mode=mode, rate=column)
        except ValueError as error:
            error.args = (f"{path}: {error}",)  # The error keeps its type, which `Command` reads.
            raise

    if output is not None:
        save_picture(reports, output)
    if as_json:
        objects = [_to_json(label, result) for label, result in reports.items()]
        print_json(objects[0] if len(objects) == 1 else objects)
    elif len(reports) > 1:
        print_text(compare_reports(reports))
    else:
        [(label, result)] = reports.items()
        print_text(describe_report(label, result))


def _count_shared_folders(paths: tuple[Path, ...]) -> int:
    """Return how many leading folders all the paths share. A log's label leaves those out."""
    count = 0
    for folders in zip(*(path.parts[:-1] for path in paths), strict=False):
        if len(set(folders)) > 1:
            break
        count += 1
    return count


def _to_json(label: str, result: Report) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(Report) if not field.name.startswith("_")]
    return {"log": label, **{name: getattr(result, name) for name in names}}
