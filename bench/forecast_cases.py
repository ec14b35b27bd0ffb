"""The questions on which forecasts are judged, each with the answer that a real run gave."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import paceline as pace

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TUNING_FAMILIES = ("mpl25", "mpl100", "slim12x12")
DIP_END = 8400  # The `wsdcon` runs drop their rate at step 8,000.


class Run(NamedTuple):
    name: str
    steps: np.ndarray
    losses: np.ndarray
    schedule: pace.Schedule
    is_training: bool
    level: float | None = None  # At its end, if that is known better than its last losses say.

    def until(self, step: float) -> "Run":
        kept = self.steps <= step
        return self._replace(steps=self.steps[kept], losses=self.losses[kept])

    def end(self) -> float:
        """The last loss. Of training losses, the mean of the last twentieth."""
        count = len(self.losses) // 20 if self.is_training else 1
        return self.level or float(self.losses[-count:].mean())


class Case(NamedTuple):
    seen: Run
    asked: Run


def is_tuning(run: Run) -> bool:
    return run.name.startswith(TUNING_FAMILIES)


def language_model(name: str) -> Run:
    steps, rates, losses = np.genfromtxt(DATA / "forecast" / name, delimiter=",", skip_header=1).T
    schedule, kept = pace.piecewise(zip(steps, rates, strict=True)), np.isfinite(losses)
    return Run(name, steps[kept], losses[kept], schedule, ".train." in name)


def language_models(kind: str) -> list[Run]:
    return [language_model(path.name) for path in sorted(DATA.glob(f"forecast/*.{kind}.csv"))]


def denoised(training: list[Run]) -> list[Run]:
    """One batch's loss varies by about 0.13 in these runs, so a mean of the last ones is rough.

    The last validation loss, plus the mean gap to it over the last half, is much less so.
    """
    runs = []
    for run in training:
        if (DATA / "forecast" / (name := run.name.replace(".train.", ".val."))).exists():
            held_out = language_model(name)
            gaps = run.losses - np.interp(run.steps, held_out.steps, held_out.losses)
            runs.append(run._replace(level=held_out.end() + gaps[len(gaps) // 2 :].mean()))
    return runs


def from_a_share(runs: list[Run], share: float) -> list[Case]:
    return [Case(run.until(share * run.steps[-1]), run) for run in runs]


def from_another_run(runs: list[Run]) -> list[Case]:
    """Every ordered pair of runs of one model at one peak."""
    pairs = itertools.permutations(runs, 2)
    return [Case(seen, asked) for seen, asked in pairs if _model(seen) == _model(asked)]


def from_a_dip(runs: list[Run]) -> list[Case]:
    return [
        Case(seen.until(DIP_END), asked)
        for seen, asked in from_another_run(runs)
        if "wsdcon" in seen.name and re.search(r"wsd(ld)?_", asked.name)
    ]


def _model(run: Run) -> str:
    return re.split(r"\.(?=[a-z])", run.name)[0]


def small_tasks() -> Iterator[Run]:
    from forecast_small_runs import curves

    for task, kind, schedule, saved in curves():
        name, training = f"{task}.{kind}", saved["training"]
        yield Run(name, saved["validation_steps"], saved["validation"], schedule, False)
        yield Run(name, np.arange(1, len(training) + 1), training, schedule, True)


def long_runs() -> Iterator[Run]:
    """These logs hold no rate.

    Pythia's is its published cosine to a tenth. AlgoPerf's is not known, and is taken to be a
    cosine to 0 over the workload's budget, as in its baselines. Only a schedule's shape matters.
    """
    from paceline.logs import read

    for path in sorted(DATA.glob("spikes/pythia*")):
        schedule = pace.cosine(1, 0.1, 143_000, warmup=1430)
        yield Run(path.name, *read(path).series("train/lm_loss"), schedule, True)
    for name, budget, held_out in [
        ("algoperf-wmt-spikes.csv", 133_333, "validation/loss"),
        ("algoperf-deepspeech-collapses.csv", 48_000, "validation/ctc_loss"),
    ]:
        log, schedule = read(DATA / "spikes" / name), pace.cosine(1, 0, budget, warmup=budget // 20)
        yield Run(name, *log.series("loss"), schedule, True)
        yield Run(name, *log.series(held_out), schedule, False)
