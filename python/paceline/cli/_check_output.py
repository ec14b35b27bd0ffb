"""The result of `check`, as text and as JSON."""

from paceline._support.text import escape_for_terminal
from paceline.cli._wording import strict_json
from paceline.logs._analysis.check import Verdict
from paceline.logs._log import Unit


def as_json(column: str, count: int, verdict: Verdict) -> str:
    difference = verdict.first_difference
    return strict_json(
        {
            "column": column,
            "count": count,
            "match": difference is None,
            "offset": verdict.offset,
            "first_difference": difference,
        }
    )


def as_text(column: str, count: int, verdict: Verdict, unit: Unit) -> str:
    offset = f"offset {verdict.offset:+d}" if verdict.offset else "offset 0"
    if (difference := verdict.first_difference) is None:
        step = f"t {'+' if verdict.offset > 0 else '-'} 1" if verdict.offset else "t"
        return (
            f"Match: all {count:,} values of {escape_for_terminal(column)!r} fit, with {offset} (the rate logged "
            f"at step t is the schedule's at {step})."
        )
    hint = " The log counts epochs, so the schedule must too." if unit == "epochs" else ""
    return (
        f"Mismatch: {escape_for_terminal(column)!r} first differs at step {difference.step}. The log has "
        f"{difference.logged:.8g} and the schedule {difference.expected:.8g}, with {offset}, which "
        f"fits for longest.{hint}"
    )
