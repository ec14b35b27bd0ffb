"""Print the table of `tune` on Muon and AdamW. From bench/, run `python -m decisions.two_rates`."""

from collections.abc import Iterator, Mapping
from functools import partial
from statistics import median

from markdown_tables import heading, row

import paceline as pace
from decisions import methods, muon, table
from decisions.muon import MuonTask, Rates
from decisions.training import Result
from decisions.tuning import TRIAL_EXAMPLES, Tuned, as_trial, score_trial

USUAL_RATES = Rates(muon=0.02, adamw=3e-4)  # Those of the docs.

# The arguments of `tune`, by the titles of their columns. Rates are walked in the order given.
SEARCHES: Mapping[str, Mapping[str, object]] = {
    "One rate, with the docs' ratio": {"start": USUAL_RATES.muon},
    "From the docs' rates": {"start": USUAL_RATES._asdict()},
    "From 1e-3": {"start": {"muon": 1e-3, "adamw": 1e-3}},
    "From 1e-3, AdamW named first": {"start": {"adamw": 1e-3, "muon": 1e-3}},
    "From 1e-3, `budget=3`": {"start": {"muon": 1e-3, "adamw": 1e-3}, "budget": 3},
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


def _excess_loss(muon_task: MuonTask, results: list[Result]) -> float:
    best_of_grid = muon.cosine(muon_task, muon.tuned_peaks(muon_task))
    return table.mean_loss(results) / table.mean_loss(best_of_grid) - 1


def two_rates_table() -> Iterator[str]:
    """How far the test loss is above that of the best cosine on a grid of both peaks."""
    yield heading("Task", "The grid's Muon and AdamW", *SEARCHES)
    all_excesses = []
    runs_by_title: dict[str, list[Tuned]] = {title: [] for title in SEARCHES}
    for muon_task in muon.TUNING + muon.KEPT_OUT:
        excesses = []
        for title, arguments in SEARCHES.items():
            runs = [tune(muon_task, arguments, seed) for seed in methods.SEEDS]
            runs_by_title[title] += runs
            excesses.append(_excess_loss(muon_task, [run.result for run in runs]))
        all_excesses.append(excesses)
        name = muon_task.task.name.removesuffix(" with Muon")
        peaks = muon.tuned_peaks(muon_task)
        yield row(
            name if muon_task in muon.TUNING else f"{name} (kept out)",
            f"{peaks.muon:g}, {peaks.adamw:g}",
            *map(table.excess_cell, excesses),
        )

    yield row("**Median**", "", *table.summary_cells(all_excesses, median))
    yield row("**Worst**", "", *table.summary_cells(all_excesses, max))
    # One rate warns of the ratio only if its trials ran, and did not come from the cache.
    _, *named_runs = runs_by_title.values()
    warned = [f"{sum(run.has_doubts for run in runs)} of {len(runs)}" for runs in named_runs]
    yield row("**Searches that warned**", "", "", *warned)


if __name__ == "__main__":
    table.prepare_for_searches()
    table.print_table(two_rates_table())
