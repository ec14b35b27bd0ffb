"""The results of `replay`, as text."""

import numpy as np

from paceline._diagnosis.curve import Curve
from paceline._support.text import escape_for_terminal
from paceline.cli._wording import (
    format_number,
    format_percent,
    format_step,
    paragraph,
    quote,
    table,
    unit_noun,
)
from paceline.logs._analysis.plan_replay import PlanReplay, ReplayedEvent
from paceline.logs._analysis.replay import Replay, WindowOutcome
from paceline.logs._names import is_held_out

# A longer list of events is cut to its first and its last rows.
_FIRST_EVENTS = 14
_LAST_EVENTS = 2
# A run that has diverged is said to have died if it has lost this share of what it had gained.
_FATAL_LOSS_OF_GAIN = 0.25
_CAVEAT = """\
Windows count logged values. A replay shows when a rule would fire, not how training
would have gone after a cut."""


def describe_replay(
    curve: Curve, result: Replay, plan_result: PlanReplay | None, *, shows_windows: bool
) -> str:
    """Return the whole text, with a table of the windows, of the plan's events, or of both."""
    opening = f"Replaying {quote(curve.name)}: {len(curve.values):,} values"
    opening += ", of which higher is better." if curve.mode == "max" else "."
    if shows_windows:
        verb = f"{_gain_noun(curve)}s"
        opening += f" After the first 5%, the smoothed curve {verb} by {result.fall:.3g}."

    parts = [paragraph(opening)]
    if shows_windows:
        parts.append(_windows_table(curve, result))
    if plan_result is not None:
        parts.append(_events_table(curve, plan_result.events))
    if result.divergence is not None:
        parts.append(paragraph(_describe_divergence(curve, result.divergence.onset, shows_windows)))
    elif shows_windows:
        parts.append(paragraph(_describe_suggestion(curve, result.suggestion)))
    parts.append(_CAVEAT)
    return "\n\n".join(parts)


def _gain_noun(curve: Curve) -> str:
    return "fall" if curve.mode == "min" else "rise"


def _windows_table(curve: Curve, result: Replay) -> str:
    headings = [
        "window",
        f"first fires at {unit_noun(curve.unit)}",
        "still to gain",
        f"of the {_gain_noun(curve)}",
        "times",
    ]
    rows = [_window_row(outcome, result.fall) for outcome in result.outcomes]
    if any(outcome.rate_share is not None for outcome in result.outcomes):
        headings.append("rate / peak")
        for row, outcome in zip(rows, result.outcomes, strict=True):
            row.append("" if outcome.rate_share is None else format_percent(outcome.rate_share))
    return table(headings, rows)


def _window_row(outcome: WindowOutcome, fall: float) -> list[str]:
    if outcome.left_to_gain is None:
        return [str(outcome.window), "never", "", "", "0"]
    return [
        str(outcome.window),
        str(outcome.plateaus[0]),
        f"{outcome.left_to_gain:.3g}",
        f"{outcome.left_to_gain / fall:.1%}" if fall else "",
        str(len(outcome.plateaus)),
    ]


def _describe_suggestion(curve: Curve, suggestion: WindowOutcome | None) -> str:
    gain = _gain_noun(curve)
    if suggestion is None:
        return f"The run never flattened: no window here fires with under 1% of its {gain} left."
    text = (
        f"Suggested window: {suggestion.window}, the smallest here that fires with under 1% of "
        f"the {gain} left."
    )
    if suggestion.is_explained and suggestion.rate_share is not None:
        text += (
            " But the schedule explains that plateau: the rate had already decayed to "
            f"{format_percent(suggestion.rate_share)} of its peak. A cut there would add little, "
            "and at a steady rate the run might have gone on improving."
        )
    return text


def _describe_divergence(curve: Curve, onset: float, shows_windows: bool) -> str:
    if is_held_out(curve.name):  # If this loses its gains, the run may only have overfitted.
        subject = quote(curve.name)
    elif _has_lost_its_gains(curve):
        subject = "The run died: it"
    else:
        subject = "The run"
    text = (
        f"{subject} diverged at {format_step(onset, curve.unit)}, did not recover, and ends at "
        f"{curve.values[-1]:.4g}."
    )
    if shows_windows:
        text += " No window is suggested, since this is not a plateau."
    return f"{text} See `paceline report`."


def _has_lost_its_gains(curve: Curve) -> bool:
    if not np.isfinite(curve.values[-1]):
        return True
    values = curve.sign * curve.finite().values
    gained = values[0] - values.min()
    lost = values[-1] - values.min()
    return bool(lost >= _FATAL_LOSS_OF_GAIN * gained)


def _events_table(curve: Curve, events: list[ReplayedEvent]) -> str:
    if not events:
        return "None of the plan's rules would have fired."
    headings = ["event", "on", f"at {unit_noun(curve.unit)}", "value", "rate"]
    rows = [_event_row(curve, event) for event in events]
    hidden_count = len(rows) - _FIRST_EVENTS - _LAST_EVENTS
    if hidden_count <= 0:
        return table(headings, rows, left_columns=2)
    shown_rows = [*rows[:_FIRST_EVENTS], ["...", "", "", "", ""], *rows[-_LAST_EVENTS:]]
    note = f"{hidden_count:,} more are left out. --json lists them all."
    return f"{table(headings, shown_rows, left_columns=2)}\n{note}"


def _event_row(curve: Curve, event: ReplayedEvent) -> list[str]:
    metric = curve.name if event.metric == "loss" else event.metric
    rate = f"{event.old_rate:.3g}"
    if event.new_rate != event.old_rate:
        rate += f" -> {event.new_rate:.3g}"
    return [
        event.kind,
        escape_for_terminal(metric or "", 24),
        format_number(event.step),
        "" if event.value is None else f"{event.value:.4g}",
        rate,
    ]
