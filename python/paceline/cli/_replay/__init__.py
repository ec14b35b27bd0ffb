"""`paceline replay`: when a plan's rules, or a `Trend` of each window, would have fired."""

import warnings
from pathlib import Path

import click

from paceline._core import MAX_WINDOW
from paceline._diagnosis.curve import Curve, Mode
from paceline._support.arguments import checked_positive
from paceline.cli._errors import Command
from paceline.cli._options import (
    OUTPUT_PATH,
    epoch_option,
    json_option,
    log_argument,
    logged_lr_option,
    metric_option,
    mode_option,
    pattern_option,
    run_option,
    total_option,
)
from paceline.cli._plans import PlanVariables, read_plan, variables_from_log
from paceline.cli._reading import read_log
from paceline.cli._replay.picture import save_plan_picture, save_windows_picture
from paceline.cli._replay.text import describe_replay
from paceline.cli._wording import print_json, print_text
from paceline.logs._analysis.curves import choose_metric, rates_along, read_curve, read_rate_curve
from paceline.logs._analysis.endings import describe_ending, find_ending
from paceline.logs._analysis.plan_replay import PlanReplay, replay_plan
from paceline.logs._analysis.replay import SMALLEST_WINDOW, Replay, default_windows, replay_windows


class _ReplayCommand(Command):
    """It takes `--window 500 1000`, though click gives an option only one value."""

    def expand_arguments(self, arguments: list[str]) -> list[str]:
        """Put `--window` before each whole number that follows a window."""
        expanded: list[str] = []
        for argument in arguments:
            if argument.isdigit() and _ends_in_window(expanded):
                expanded.append("--window")
            expanded.append(argument)
        return expanded


def _ends_in_window(arguments: list[str]) -> bool:
    """Whether the last of the arguments are `--window N` or `--window=N`."""
    if len(arguments) >= 2 and arguments[-2] == "--window":
        return True
    return len(arguments) >= 1 and arguments[-1].startswith("--window=")


@click.command(cls=_ReplayCommand)
@log_argument
@metric_option
@mode_option
@click.option(
    "--window",
    "windows",
    type=click.IntRange(SMALLEST_WINDOW, MAX_WINDOW),
    multiple=True,
    metavar="N ...",
    help="The windows to try, in logged values. Default: a sweep.",
)
@click.option("--plan", metavar="TEXT", help="Run this plan's rules over the log.")
@total_option
@epoch_option
@logged_lr_option
@json_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Plot the curve, as .png or .svg.")
@pattern_option
@run_option
def replay(
    path: Path,
    metric: str | None,
    mode: Mode | None,
    windows: tuple[int, ...],
    plan: str | None,
    total: float | None,
    epoch: float | None,
    lr: float | None,
    as_json: bool,
    output: Path | None,
    pattern: str | None,
    run_number: int | None,
) -> None:
    """Show when a plan's rules would have fired on a log, or suggest a window for a Trend.

    A replay shows when a rule would fire, not how training would have gone after a cut.

    With no --plan, it suggests the smallest window that fires with under 1% of the run's fall still
    to gain. The JSON then has metric, count, mode, windows (each with window and plateaus),
    left_to_gain, suggested_window, schedule_explains_plateau and diverged_at. --plan adds events,
    each with step, kind, metric, value, old_rate and new_rate.

    \b
    Examples:
      paceline replay train.log
      paceline replay runs/today --metric val_loss --window 5 10 -o replay.png
      paceline replay train.log --plan "Controller(0.1, Rule(Plateau(), Cut(0.1)))"
    """
    log = read_log(path, pattern, run_number)
    curve = read_curve(log, choose_metric(log, metric), mode)
    rate = read_rate_curve(log)
    ending = find_ending(log, curve)
    if ending is not None:
        warnings.warn(describe_ending(curve, ending), stacklevel=1)

    tried_windows = windows or default_windows(len(curve.values))
    result = replay_windows(curve, tried_windows, rates_along(log, rate, curve))
    plan_result = None
    if plan is not None:
        logged = variables_from_log(log, curve.unit, rate)
        variables = PlanVariables(total, epoch, lr).with_defaults(logged)
        steps_per_epoch = None if epoch is None else checked_positive("--epoch", epoch)
        plan_result = replay_plan(log, curve, read_plan(plan, variables), steps_per_epoch)

    if output is not None:
        if plan_result is None:
            save_windows_picture(curve, result, output)
        else:
            save_plan_picture(curve, result, plan_result, output)
    if as_json:
        print_json(_to_json(curve, result, plan_result))
    else:
        shows_windows = plan is None or len(windows) > 0
        print_text(describe_replay(curve, result, plan_result, shows_windows=shows_windows))


def _to_json(curve: Curve, result: Replay, plan_result: PlanReplay | None) -> dict[str, object]:
    suggestion = result.suggestion
    fields: dict[str, object] = {
        "metric": curve.name,
        "count": len(curve.values),
        "mode": curve.mode,
        "windows": [
            {"window": outcome.window, "plateaus": outcome.plateaus} for outcome in result.outcomes
        ],
        "left_to_gain": [outcome.left_to_gain for outcome in result.outcomes],
        "suggested_window": None if suggestion is None else suggestion.window,
        "schedule_explains_plateau": suggestion is not None and suggestion.is_explained,
        "diverged_at": None if result.divergence is None else result.divergence.onset,
    }
    if plan_result is not None:
        fields["events"] = plan_result.events
    return fields
