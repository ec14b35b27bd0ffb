"""`paceline report`: what happened in a run, or in several."""

import dataclasses
from pathlib import Path

import click

from paceline._diagnosis.curve import Mode
from paceline.cli._errors import Command, warnings_about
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
from paceline.cli._reading import paths_by_label, read_log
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
@click.option(
    "--validation", metavar="NAME", help="The validation metric. Default: found by its name."
)
@click.option(
    "--total", type=float, metavar="N", help="The run's length. Default: what the log shows."
)
@json_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Plot the run, as .png or .svg.")
@pattern_option
@run_option
def report(
    log: tuple[Path, ...],
    metric: str | None,
    mode: Mode | None,
    column: str | None,
    validation: str | None,
    total: float | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Say whether a run is falling, flat or diverged, where it was best, and what its schedule was.

    Several logs are compared in one table and one picture.

    The JSON has log, and the attributes of paceline.logs.Report.

    \b
    Examples:
      paceline report train.log
      paceline report runs/a runs/b -o runs.png
    """
    paths = paths_by_label(log, is_shortened=not as_json)
    reports = {}
    for label, path in paths.items():
        with warnings_about(label if len(paths) > 1 else None):
            content = read_log(path, pattern, run_number)
            try:
                reports[label] = make_report(
                    content,
                    metric=metric,
                    mode=mode,
                    rate=column,
                    validation=validation,
                    total=total,
                )
            except ValueError as error:
                error.args = (f"{path}: {error}",)  # It keeps its type, which `Command` reads.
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
        print_text(describe_report(label, result, is_mode_given=mode is not None))


def _to_json(label: str, result: Report) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(Report) if not field.name.startswith("_")]
    return {"log": label, **{name: getattr(result, name) for name in names}}
