"""Putting the runs of a sweep in order, and finding those that are too close to call."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paceline._diagnosis.curve import Mode, Unit
from paceline._support.text import list_names
from paceline.cli._compare.metric import choose_names
from paceline.cli._compare.runs import Run
from paceline.cli._compare.standing import (
    MARGIN_IN_DEVIATIONS,
    Standing,
    is_past_its_best,
    standing_of,
)
from paceline.logs._analysis.curves import read_curve


class Ranking(NamedTuple):
    """The runs of a sweep, best first.

    Attributes:
        too_close: The best run and those that noise could put before it. It is empty if none could.
    """

    metric: str
    mode: Mode
    unit: Unit
    standings: list[Standing]
    too_close: list[Standing]


def rank(
    runs: Sequence[Run],
    unread: Mapping[str, str],
    metric: str | None,
    mode: Mode | None,
    total: float | None,
) -> Ranking:
    """Rank the runs. Those that diverged follow the rest, and those with no score come last.

    Args:
        runs: The runs whose logs could be read.
        unread: The reason for each other log, by its label.
        metric, mode, total: The command's options.
    """
    sound_runs = [run for run in runs if not run.is_ruined] or runs
    _check_one_unit(sound_runs)
    names = choose_names(sound_runs, metric)
    usual_name = statistics.mode(names.values())
    first_run = next(run for run in sound_runs if names.get(run.label) == usual_name)
    first_curve = read_curve(first_run.log, usual_name, mode)

    usual_length = max((run.length for run in sound_runs if run.length), default=None)
    standings = [Standing(label, "unranked", note=note) for label, note in unread.items()]
    for run in runs:
        name = names.get(run.label, usual_name)
        length = total or run.length or usual_length
        standings.append(standing_of(run, name, first_curve.mode, length, sound_runs))

    def place(standing: Standing) -> tuple[bool, float]:
        score = math.inf if standing.score is None else first_curve.sign * standing.score
        return standing.state == "unranked", score

    if any(standing.state == "forecast" for standing in standings):
        standings = list(map(_beside_forecasts, standings))
    standings = sorted(_with_spread_of_repeats(standings), key=place)
    standings[0] = standings[0]._replace(is_behind=False)  # It is the best all the same.
    unit = first_run.report.unit
    return Ranking(first_curve.name, first_curve.mode, unit, standings, _too_close(standings))


def _check_one_unit(runs: Sequence[Run]) -> None:
    labels_by_unit = {run.report.unit: run.label for run in runs}
    if len(labels_by_unit) > 1:
        counts = [f"{unit} in {label}" for unit, label in labels_by_unit.items()]
        raise ValueError(f"the logs do not count the same thing: {list_names(counts)}")


def _beside_forecasts(standing: Standing) -> Standing:
    """A forecast is for the end, so even the furthest unfinished run is behind it."""
    if standing.state != "so far" or standing.curve is None:
        return standing
    return standing._replace(is_behind=not is_past_its_best(standing.curve))


def _with_spread_of_repeats(standings: Sequence[Standing]) -> list[Standing]:
    """Runs at one peak show how far a seed moves the score, so no margin is less than that."""
    scores_by_peak = defaultdict(list)
    for standing in standings:
        is_measured = standing.state != "forecast" and not standing.is_behind
        if is_measured and standing.peak and standing.score is not None:
            scores_by_peak[standing.peak].append(standing.score)
    spreads = [statistics.stdev(scores) for scores in scores_by_peak.values() if len(scores) > 1]
    if not spreads:
        return list(standings)
    least = MARGIN_IN_DEVIATIONS * statistics.median(spreads)
    return [
        standing._replace(margin=standing.margin and max(standing.margin, least))
        for standing in standings
    ]


def _too_close(standings: Sequence[Standing]) -> list[Standing]:
    best = standings[0]
    close = []
    for standing in standings:
        if standing.score is None or best.score is None:
            break
        if abs(standing.score - best.score) <= math.hypot(standing.margin or 0, best.margin or 0):
            close.append(standing)
    return close if len(close) > 1 else []
