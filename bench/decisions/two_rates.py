"""The tables of `tune` on Muon and AdamW. The baseline is a grid of both peaks."""

from collections.abc import Iterator, Mapping
from functools import partial

from tables import Row

import paceline as pace
from decisions import methods, muon, scores
from decisions.muon import MuonTask, Rates
from decisions.scores import Score
from decisions.tuning import TRIAL_EXAMPLES, Tuned, as_trial, score_trial

TASKS = muon.TUNING + muon.KEPT_OUT
USUAL_RATES = Rates(muon=0.02, adamw=3e-4)  # Those of the docs.

# The arguments of `tune`, by the titles of their rows. Rates are walked in the order given.
SEARCHES: Mapping[str, Mapping[str, object]] = {
    "One rate, with the usual ratio": {"start": USUAL_RATES.muon},
    "Two rates, from the usual ones": {"start": USUAL_RATES._asdict()},
    "Two rates, from 1e-3": {"start": {"muon": 1e-3, "adamw": 1e-3}},
    "Two rates, from 1e-3, AdamW named first": {"start": {"adamw": 1e-3, "muon": 1e-3}},
    "Two rates, from 1e-3, `budget=3`": {"start": {"muon": 1e-3, "adamw": 1e-3}, "budget": 3},
}


def _run_trial(muon_task: MuonTask, seed: int, plan: pace.Controller, **rates: float) -> float:
    trial_task = muon_task._replace(task=as_trial(muon_task.task))
    name = f"trial {plan.schedule} on {TRIAL_EXAMPLES}"
    return score_trial(plan, muon.run(trial_task, name, plan, _built_at(rates), seed))


def _built_at(rates: Mapping[str, float]) -> Rates:
    return Rates(**rates) if rates else USUAL_RATES


def tune(muon_task: MuonTask, arguments: Mapping[str, object], seed: int) -> Tuned:
    run_trial = partial(_run_trial, muon_task, seed)
    tuning = pace.tune(run_trial, muon_task.task.steps, progress=False, **arguments)
    result = muon.run(muon_task, tuning.plan, tuning.controller(), _built_at(tuning.rates), seed)
    return Tuned(result, cost=1 + tuning.cost, has_doubts=bool(tuning.doubts))


def _runs(muon_task: MuonTask, title: str) -> list[Tuned]:
    return [tune(muon_task, SEARCHES[title], seed) for seed in methods.SEEDS]


def _score(muon_task: MuonTask, title: str) -> Score:
    results = [run.result for run in _runs(muon_task, title)]
    best_of_grid = muon.cosine(muon_task, muon.tuned_peaks(muon_task))
    return Score(muon_task.task.name.removesuffix(" with Muon"), results, best_of_grid)


def _warned_cell(title: str) -> str:
    # One rate warns of the ratio only if its trials ran, and did not come from the cache.
    if not isinstance(SEARCHES[title]["start"], Mapping):
        return ""
    return scores.count_cell([run.has_doubts for task in TASKS for run in _runs(task, title)])


def summary_table() -> Iterator[Row]:
    yield "`tune`", *scores.SUMMARY_TITLES, "Warned"
    for title in SEARCHES:
        all_scores = [_score(muon_task, title) for muon_task in TASKS]
        yield title, *scores.summary_cells(all_scores), _warned_cell(title)


def by_task_table() -> Iterator[Row]:
    yield "`tune`", "Task", "Kept out", "Tuned Muon", "Tuned AdamW", "Above the grid", "Seeds"
    for title in SEARCHES:
        for muon_task in TASKS:
            score = _score(muon_task, title)
            kept_out = scores.kept_out_cell(muon_task in muon.KEPT_OUT)
            peaks = [f"{peak:g}" for peak in muon.tuned_peaks(muon_task)]
            yield title, score.task_name, kept_out, *peaks, score.cell, score.seeds_cell
