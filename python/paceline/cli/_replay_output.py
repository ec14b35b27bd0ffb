"""The results of `replay`, as text and as JSON."""

from paceline._support.text import escape_for_terminal
from paceline.cli._wording import noun, number, paragraph, percent, place, strict_json, table
from paceline.logs._analysis.curves import Curve
from paceline.logs._analysis.plan_replay import Happening, PlanReplay
from paceline.logs._analysis.progress import has_collapsed
from paceline.logs._analysis.replay import Replay
from paceline.logs._names import is_held_out

_MOST_EVENTS = 16
_CAVEAT = """\
Windows count logged values. A replay shows when a rule would fire, not how training
would have gone after a cut."""


def as_json(curve: Curve, result: Replay, planned: PlanReplay | None) -> str:
    outcomes, suggestion = result.outcomes, result.suggestion
    return strict_json(
        {
            "metric": curve.name,
            "count": len(curve.values),
            "mode": curve.mode,
            "windows": [{"window": each.window, "plateaus": each.plateaus} for each in outcomes],
            "left_to_gain": [each.left_to_gain for each in outcomes],
            "suggested_window": result.suggested,
            "schedule_explains_plateau": suggestion is not None and suggestion.is_explained,
            "diverged_at": result.divergence and result.divergence.onset,
            **({} if planned is None else {"events": planned.events}),
        }
    )


def as_text(curve: Curve, result: Replay, planned: PlanReplay | None, *, sweep: bool) -> str:
    opening = f"Replaying {escape_for_terminal(curve.name)!r}: {len(curve.values):,} values"
    opening += ", of which higher is better." if curve.mode == "max" else "."
    if sweep:
        moves = "falls" if curve.mode == "min" else "rises"
        opening += f" After the first 5%, the smoothed curve {moves} by {result.fall:.3g}."
    parts = [paragraph(opening)]
    if sweep:
        parts.append(_windows(curve, result))
    if planned is not None:
        parts.append(_events(curve, planned.events))
    if result.divergence is not None:
        parts.append(paragraph(_death(curve, result.divergence.onset, sweep)))
    elif sweep:
        parts.append(paragraph(_advice(curve, result)))
    parts.append(_CAVEAT)
    return "\n\n".join(parts)


def _windows(curve: Curve, result: Replay) -> str:
    has_rates = any(each.rate_share is not None for each in result.outcomes)
    headings = ["window", f"first fires at {noun(curve.unit)}", "still to gain"]
    headings += ["of the fall" if curve.mode == "min" else "of the rise", "times", "rate / peak"]
    rows = []
    for window, plateaus, left, rate_share, _ in result.outcomes:
        if left is None:
            rows.append([str(window), "never", "", "", "0", ""])
        else:
            share = f"{left / result.fall:.1%}" if result.fall else ""
            rate = "" if rate_share is None else percent(rate_share)
            rows.append(
                [*map(str, (window, plateaus[0], f"{left:.3g}", share, len(plateaus))), rate]
            )
    shown = slice(None if has_rates else -1)
    return table(headings[shown], [row[shown] for row in rows])


def _advice(curve: Curve, result: Replay) -> str:
    gain = "fall" if curve.mode == "min" else "rise"
    if (suggestion := result.suggestion) is None:
        return f"The run never flattened: no window here fires with under 1% of its {gain} left."
    advice = (
        f"Suggested window: {suggestion.window}, the smallest here that fires with under 1% of "
        f"the {gain} left."
    )
    if suggestion.is_explained and suggestion.rate_share is not None:
        advice += (
            f" But the schedule explains that plateau: the rate had already decayed to "
            f"{percent(suggestion.rate_share)} of its peak. A cut there would add little, and at a "
            "steady rate the run might have gone on improving."
        )
    return advice


def _death(curve: Curve, onset: float, sweep: bool) -> str:
    if is_held_out(curve.name):  # If it loses its gains, the run may only have overfitted.
        subject = repr(escape_for_terminal(curve.name))
    else:
        subject = "The run died: it" if has_collapsed(curve) else "The run"
    return (
        f"{subject} diverged at {place(onset, curve.unit)}, did "
        f"not recover, and ends at {curve.values[-1]:.4g}."
        + " No window is suggested, since this is not a plateau." * sweep
        + " See `paceline report`."
    )


def _events(curve: Curve, events: list[Happening]) -> str:
    if not events:
        return "None of the plan's rules would have fired."
    rows = [
        [
            kind,
            escape_for_terminal(curve.name if metric == "loss" else metric or "", 24),
            number(step),
            "" if value is None else f"{value:.4g}",
            f"{old:.3g}" if old == new else f"{old:.3g} -> {new:.3g}",
        ]
        for step, kind, metric, value, old, new in events
    ]
    if (hidden := len(rows) - _MOST_EVENTS) > 0:
        rows[_MOST_EVENTS - 2 : -2] = [["...", "", "", "", ""]]
    shown = table(["event", "on", f"at {noun(curve.unit)}", "value", "rate"], rows, left=2)
    return shown + f"\n{hidden:,} more are left out. --json lists them all." * (hidden > 0)
