"""The results of `replay` and `check`, as text and as JSON."""

import json
import math

from paceline._text import inert
from paceline.logs._analysis.check import Verdict
from paceline.logs._analysis.replay import Replay


def replay_as_json(metric: str, count: int, result: Replay) -> str:
    outcomes = result.outcomes
    return json.dumps(
        {
            "metric": metric,
            "count": count,
            "windows": [{"window": each.window, "plateaus": each.plateaus} for each in outcomes],
            "left_to_gain": [_finite_or_none(each.left_to_gain) for each in outcomes],
            "suggested_window": result.suggested,
        }
    )


def replay_as_text(metric: str, count: int, result: Replay) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD)
    for heading in "window", "first fires at step", "loss still to gain", "of the fall", "times":
        table.add_column(heading, justify="right")
    for window, plateaus, left in result.outcomes:
        if left is None:
            table.add_row(str(window), "never", "", "", "0")
        else:
            share = f"{left / result.fall:.1%}" if result.fall else ""
            table.add_row(str(window), str(plateaus[0]), f"{left:.3g}", share, str(len(plateaus)))
    console = Console(color_system=None, width=80)
    with console.capture() as drawn:
        console.print(table)
    if result.suggested is None:
        advice = "The run never flattened: no window here fires with under 1% of its fall left."
    else:
        advice = (
            f"Suggested window: {result.suggested}, the smallest here that fires with under 1% of "
            "the fall left."
        )
    return "\n".join(
        [
            f"Replaying {inert(metric)!r}: {count:,} values. After the first 5%, the smoothed loss "
            f"falls by {result.fall:.3g}.",
            *(line.rstrip() for line in drawn.get().splitlines()),
            advice,
            "Windows count logged values. A replay shows when a rule would fire, not how training",
            "would have gone after a cut.",
        ]
    )


def check_as_json(column: str, count: int, verdict: Verdict) -> str:
    difference = verdict.first_difference
    shown = difference and {**difference._asdict(), "logged": _finite_or_none(difference.logged)}
    return json.dumps(
        {
            "column": column,
            "count": count,
            "match": difference is None,
            "offset": verdict.offset,
            "first_difference": shown,
        }
    )


def check_as_text(column: str, count: int, verdict: Verdict) -> str:
    offset = f"offset {verdict.offset:+d}" if verdict.offset else "offset 0"
    if (difference := verdict.first_difference) is None:
        step = f"t {'+' if verdict.offset > 0 else '-'} 1" if verdict.offset else "t"
        return (
            f"Match: all {count:,} values of {inert(column)!r} fit, with {offset} (the rate logged "
            f"at step t is the schedule's at {step})."
        )
    return (
        f"Mismatch: {inert(column)!r} first differs at step {difference.step}. The log has "
        f"{difference.logged:.8g} and the schedule {difference.expected:.8g}, with {offset}, which "
        "fits for longest."
    )


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
