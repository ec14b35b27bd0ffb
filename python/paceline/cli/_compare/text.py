"""A sweep as a table, and below it what to do."""

from collections import defaultdict

from paceline._support.text import escape_for_terminal, list_names
from paceline.cli._compare.advice import Advice
from paceline.cli._compare.ranking import Ranking
from paceline.cli._compare.standing import Standing
from paceline.cli._errors import LONGEST_MESSAGE
from paceline.cli._wording import format_number, paragraph, quote, table, unit_noun

_LONGEST_LABEL = 200
_ALIKE_LENGTHS = 0.9  # The shortest run, over the longest.


def describe_sweep(ranking: Ranking, advice: Advice | None) -> str:
    """Return the table, the reasons for missing scores, and the advice."""
    direction = "lower" if ranking.mode == "min" else "higher"
    heading = f"The score is {quote(ranking.metric)} at a run's end, and {direction} is better."
    headings = ["log", "state", "peak", unit_noun(ranking.unit), "score", "give or take"]
    rows = [_row(standing) for standing in ranking.standings]
    conclusions = [*_caveats(ranking), _describe_advice(ranking, advice)]
    parts = [heading, table(headings, rows, left_columns=2), "\n".join(_notes(ranking))]
    parts.append("\n".join(map(paragraph, conclusions)))
    return "\n\n".join(part for part in parts if part)


def _notes(ranking: Ranking) -> list[str]:
    """Runs with the same note share a paragraph."""
    labels_by_note = defaultdict(list)
    for standing in ranking.standings:
        if standing.note:
            labels_by_note[standing.note].append(standing.log)
    return [
        paragraph(f"{list_names(labels)}: {escape_for_terminal(note, LONGEST_MESSAGE)}")
        for note, labels in labels_by_note.items()
    ]


def _row(standing: Standing) -> list[str]:
    return [
        escape_for_terminal(standing.log, _LONGEST_LABEL),
        standing.state,
        "" if standing.peak is None else f"{standing.peak:g}",
        "" if standing.step is None else format_number(standing.step),
        "" if standing.score is None else f"{standing.score:#.5g}",
        "" if standing.margin is None else f"{standing.margin:.2g}",
    ]


def _caveats(ranking: Ranking) -> list[str]:
    states = {standing.state for standing in ranking.standings}
    caveats = []
    if ranking.too_close:
        labels = list_names(standing.log for standing in ranking.too_close)
        caveats.append(f"These are too close to call: {labels}.")
    if "so far" in states:
        caveat = 'A run that is "so far" is ranked as it stands, which early on favours low rates.'
        # A run whose length is known has a note on why it has no forecast.
        if any(each.state == "so far" and not each.note for each in ranking.standings):
            caveat += " A forecast needs the runs' length, from their logs or from --total."
        caveats.append(caveat)
    ends = [standing.step or 0 for standing in ranking.standings if standing.state == "finished"]
    if ends and min(ends) < _ALIKE_LENGTHS * max(ends):
        caveats.append(
            "The finished runs differ in length, which may count for more than the peak."
        )
    left_out = [standing.log for standing in ranking.standings if not standing.is_evidence]
    if left_out:
        caveats.append(
            f"These are unranked or behind the rest, and may yet change the advice: "
            f"{list_names(left_out)}."
        )
    return caveats


def _describe_advice(ranking: Ranking, advice: Advice | None) -> str:
    if advice is None:
        return _why_there_is_no_advice(ranking)
    if advice.action == "use":
        return (
            f"Use a peak of {advice.rate:g}. The best that was run, {advice.best_peak:g}, lies "
            "between two worse ones."
        )
    if ranking.standings[0].score is None:
        return f"Try {advice.rate:g} next, since every run that counts has diverged."
    edge = "highest" if advice.rate > advice.best_peak else "lowest"
    return (
        f"Try {advice.rate:g} next, since the best peak, {advice.best_peak:g}, is the {edge} of "
        "those that count."
    )


def _why_there_is_no_advice(ranking: Ranking) -> str:
    ranked = [standing for standing in ranking.standings if standing.is_evidence]
    is_any_pending = any(run.peak and not run.is_evidence for run in ranking.standings)
    if len(ranked) < 2 or is_any_pending:
        return "It is too early to name a rate."
    if any(standing.peak is None for standing in ranked):
        return (
            "No rate can be named without the runs' peaks. Log the learning rate, choose its "
            "series with --column, or put it in each log's name, as in lr3e-4.log."
        )
    return "No rate can be named, since all the runs have the same peak."
