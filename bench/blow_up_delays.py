"""How soon do Spike and Divergence see trouble, and how often do they raise a false alarm?

The rules of OLMo-core and Lightning are beside ours. Everything is seeded.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import blow_up_runs
import numpy as np
from blow_up_peers import check_copies, lightning_alarms, olmo_alarms
from curves import NOISES, bump, firings, healthy, real_log, vanishing
from numpy_runs import POLICY_LOSSES, Policy, memorise
from tables import Row

import paceline as pace

RULES = ("Spike", "Divergence", "OLMo-core", "Lightning")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# The title of each real log, by its name in `real_log`.
REAL_LOGS = {
    "spike": "Pythia 160M, spike at 1,310",
    "wmt": "WMT, spikes at 26,800, 35,400 and 42,900",
    "drift": "Pythia 14M, drift from 51,500",
    "llama": "Llama 124M, climbs from 600",
    "deepspeech": "DeepSpeech, five jumps",
    "calm": "Pythia 410M, calm",
    "gpt2": "GPT-2 124M, calm",
    "lightning": "Lightning, calm",
    "grpo": "GRPO, sound",
}
ALARMS_LISTED = 3  # The most alarms whose steps a cell shows.

# The generated curves.
LENGTH = 5000
TROUBLE_STEP = 3000
HEALTHY_SEEDS = range(1000, 1100)
TROUBLE_SEEDS = range(1000, 1020)

# The small trainings. The loss at which one ends is the mean of its last FINAL_LOSSES.
TRAINING_SEED = 1
FINAL_LOSSES = 50

# The runs of a policy gradient.
POLICY_SEEDS = range(10)
POLICY_RATE = 0.02
POLICY_UPDATES = 1000

Alarms = list[int]  # The indices of the losses at which one rule fired in one run.


def alarms_by_rule(losses: np.ndarray, rates: np.ndarray | None = None) -> list[Alarms]:
    """The alarms of one run, for each of `RULES`. Only our detectors are given the rates."""
    return [
        firings(pace.Spike(), losses, rates),
        firings(pace.Divergence(), losses, rates),
        olmo_alarms(losses),
        lightning_alarms(losses),
    ]


def runs_by_rule(curves: Iterable[np.ndarray]) -> list[Sequence[Alarms]]:
    """For each of `RULES`, its alarms in each of these runs."""
    by_run = [alarms_by_rule(losses) for losses in curves]
    return list(zip(*by_run, strict=True))


def count_runs_with_alarms(runs: Sequence[Alarms]) -> int:
    return sum(1 for alarms in runs if alarms)


def median_delay_cell(runs: Sequence[Alarms], trouble_step: int) -> str:
    """How long after `trouble_step` the first alarm came, as the median over the runs."""
    first_alarms = []
    for alarms in runs:
        later_alarms = [step for step in alarms if step >= trouble_step]
        first_alarms.append(min(later_alarms, default=np.inf))
    median = np.median(first_alarms)
    return f"{median - trouble_step:.0f} late" if median < np.inf else "none"


def first_alarm_cell(alarms: Alarms) -> str:
    return f"step {alarms[0]:,}" if alarms else "none"


def steps_cell(steps: Sequence[int]) -> str:
    """The first few steps, and how many more there are."""
    if not steps:
        return "none"
    cell = "; ".join(f"{step:,}" for step in steps[:ALARMS_LISTED])
    if len(steps) > ALARMS_LISTED:
        cell += f" and {len(steps) - ALARMS_LISTED} more"
    return cell


def real_log_rows() -> Iterator[Row]:
    """The steps at which each rule fires on the real logs."""
    for name, title in REAL_LOGS.items():
        log = real_log(DATA, name)
        cells = [steps_cell(log.steps[alarms].tolist()) for alarms in alarms_by_rule(log.values)]
        yield [title, *cells]


def generated_rows() -> Iterator[Row]:
    """The share of healthy curves with a false alarm, and then the delays on troubled curves."""
    for kind in NOISES:
        curves = [healthy(kind, LENGTH, seed) for seed in HEALTHY_SEEDS]
        yield false_alarm_row(f"sound, {kind} noise", curves)
    curves = [vanishing(LENGTH, seed) for seed in HEALTHY_SEEDS]
    yield false_alarm_row("sound, falls to near 0", curves)

    steps_since_trouble = np.maximum(np.arange(LENGTH) - TROUBLE_STEP, 0)
    troubles = {
        "a spike of 1 that passes": bump(LENGTH, TROUBLE_STEP, height=1, decay=30),
        "a jump of 1 that lasts": bump(LENGTH, TROUBLE_STEP, height=1, decay=np.inf),
        "a drift of 1 per 1,000 steps": steps_since_trouble / 1000,
    }
    for title, trouble in troubles.items():
        curves = [healthy("Gaussian", LENGTH, seed) + trouble for seed in TROUBLE_SEEDS]
        cells = [median_delay_cell(runs, TROUBLE_STEP) for runs in runs_by_rule(curves)]
        yield [title, *cells]


def false_alarm_row(title: str, curves: Sequence[np.ndarray]) -> Row:
    shares = [count_runs_with_alarms(runs) / len(curves) for runs in runs_by_rule(curves)]
    return [title, *(f"{share:.0%}" for share in shares)]


def training_rows() -> Iterator[Row]:
    """For each small task, a row of false alarms, and then a row for each harmful case."""
    for name, task in blow_up_runs.TASKS.items():
        healthy_runs = {
            case: blow_up_runs.train(task, case, TRAINING_SEED)
            for case in blow_up_runs.HEALTHY_CASES
        }
        false_alarms = np.zeros(len(RULES), int)
        for run in healthy_runs.values():
            false_alarms += [len(alarms) for alarms in alarms_by_rule(run.losses, run.rates)]
        yield [f"{name}: false alarms", *false_alarms]

        healthy_end = final_loss(healthy_runs["cosine"])
        for case in blow_up_runs.HARMFUL_CASES:
            run = blow_up_runs.train(task, case, TRAINING_SEED)
            by_rule = alarms_by_rule(run.losses, run.rates)
            if case == "corrupt batches":
                trouble_step = blow_up_runs.corrupt_steps(task.steps).start
                cells = [median_delay_cell([alarms], trouble_step) for alarms in by_rule]
            else:
                cells = [first_alarm_cell(alarms) for alarms in by_rule]
            yield [f"{name}: {case} (ends at {final_loss(run):.2g} for {healthy_end:.2g})", *cells]


def final_loss(run: blow_up_runs.Run) -> float:
    return run.losses[-FINAL_LOSSES:].mean()


def rising_loss_rows() -> Iterator[Row]:
    """How many of ten healthy runs have any alarm, for kinds of run whose loss rises."""
    curves_by_title = {}
    for loss_name in POLICY_LOSSES:
        curves_by_title[loss_name] = [policy_losses(loss_name, seed) for seed in POLICY_SEEDS]
    curves_by_title["Memorising, four epochs"] = [
        memorise(examples, rate)
        for examples in (8000, 16_000)
        for rate in (0.05, 0.1, 0.2, 0.3, 0.5)
    ]
    for title, curves in curves_by_title.items():
        counts = [count_runs_with_alarms(runs) for runs in runs_by_rule(curves)]
        yield [title, *counts]


def policy_losses(loss_name: str, seed: int) -> np.ndarray:
    policy = Policy(loss_name, seed)
    return np.array([policy(POLICY_RATE) for _ in range(POLICY_UPDATES)])


def table(title: str, rows: Callable[[], Iterable[Row]]) -> Iterator[Row]:
    """One of the kinds of row above, under the titles of the columns."""
    check_copies()
    yield title, *RULES
    yield from rows()
