"""The arguments and options that several commands take. Each is a decorator."""

from pathlib import Path

import click

EXISTING_PATH = click.Path(exists=True, path_type=Path)
OUTPUT_PATH = click.Path(dir_okay=False, path_type=Path)

log_argument = click.argument("path", metavar="LOG", type=EXISTING_PATH)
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
