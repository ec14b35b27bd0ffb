"""The questions on which forecasts are judged, each with the answer that a real run gave."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import paceline as pace

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TUNING_FAMILIES = ("mpl25", "mpl100", "slim12x12")  # The narrow prior was chosen on these.
DIP_END = 8400  # The `wsdcon` runs drop their rate at step 8,000.
# The name of each AlgoPerf log, its workload's budget in steps, and its validation loss.
ALGOPERF_LOGS = (
    ("algoperf-wmt-spikes.csv", 133_333, "validation/loss"),
    ("algoperf-deepspeech-collapses.csv", 48_000, "validation/ctc_loss"),
)


class Run(NamedTuple):
    """The losses of one real run, and the schedule that gave them."""

    name: str
    steps: NDArray[np.int64] | NDArray[np.float64]
    losses: NDArray[np.float64]
    schedule: pace.Schedule
    is_training: bool  # Otherwise they are validation losses.
    known_end: float | None = None  # The final level, if it is known better than the losses say.

    def until(self, step: float) -> "Run":
        """Return the run up to that step."""
        is_kept = self.steps <= step
        return self._replace(steps=self.steps[is_kept], losses=self.losses[is_kept])

    def last_level(self) -> float:
        """Return the last loss, or for training losses the mean of their last twentieth."""
        count = len(self.losses) // 20 if self.is_training else 1
        return float(self.losses[-count:].mean())

    def end(self) -> float:
        """Return the loss that a forecast of this run should give."""
        return self.last_level() if self.known_end is None else self.known_end


class Case(NamedTuple):
    """A forecast is given the run `seen`, and is asked for the end of the run `asked`."""

    seen: Run
    asked: Run


def is_tuning(run: Run) -> bool:
    """Whether the run is of a family on which the narrow prior was chosen."""
    return run.name.startswith(TUNING_FAMILIES)


def language_model(name: str) -> Run:
    """Read one file of the folder `forecast`. A row with no loss only fixes the rate."""
    steps, rates, losses = np.genfromtxt(DATA / "forecast" / name, delimiter=",", skip_header=1).T
    schedule = pace.piecewise(zip(steps, rates, strict=True))
    has_loss = np.isfinite(losses)
    return Run(name, steps[has_loss], losses[has_loss], schedule, is_training=".train." in name)


def language_models(kind: str) -> list[Run]:
    """Read every language model's losses of one kind: "train" or "val"."""
    return [language_model(path.name) for path in sorted(DATA.glob(f"forecast/*.{kind}.csv"))]


def denoised(training_runs: list[Run]) -> list[Run]:
    """Return the runs that also have validation losses, with a better estimate of their ends.

    One batch's loss varies by about 0.13 in these runs, so a mean of the last ones is rough. The
    last validation loss, plus the mean gap to it over the last half, is much less so.
    """
    runs = []
    for run in training_runs:
        validation_name = run.name.replace(".train.", ".val.")
        if not (DATA / "forecast" / validation_name).exists():
            continue
        validation = language_model(validation_name)
        gaps = run.losses - np.interp(run.steps, validation.steps, validation.losses)
        mean_gap = gaps[len(gaps) // 2 :].mean()
        runs.append(run._replace(known_end=validation.end() + mean_gap))
    return runs


def from_a_share(runs: list[Run], share: float) -> list[Case]:
    """Ask for each run's end, from that first share of its steps."""
    return [Case(run.until(share * run.steps[-1]), run) for run in runs]


def from_another_run(runs: list[Run]) -> list[Case]:
    """Ask for each run's end from every other run of the same model at the same peak."""
    pairs = itertools.permutations(runs, 2)
    return [Case(seen, asked) for seen, asked in pairs if _setup(seen) == _setup(asked)]


def from_a_dip(runs: list[Run]) -> list[Case]:
    """Ask for the end of a cooldown, from a run that has just dropped its rate."""
    return [
        Case(seen.until(DIP_END), asked)
        for seen, asked in from_another_run(runs)
        if "wsdcon" in seen.name and re.search(r"wsd(ld)?_", asked.name)
    ]


def _setup(run: Run) -> str:
    """Return the model and the peak, from a name such as `MODEL-PEAK.SCHEDULE_STEPS.val.csv`."""
    return re.split(r"\.(?=[a-z])", run.name)[0]


def small_tasks() -> Iterator[Run]:
    """Yield the validation and the training losses of each small run, training it if need be."""
    from forecast_small_runs import small_runs  # It needs torch, and the other cases do not.

    for run in small_runs():
        yield Run(run.name, run.validation_steps, run.validation, run.schedule, is_training=False)
        steps = np.arange(1, len(run.training) + 1)
        yield Run(run.name, steps, run.training, run.schedule, is_training=True)


def long_runs() -> Iterator[Run]:
    """Yield the runs of Pythia and AlgoPerf, whose logs hold no rate.

    Pythia's is its published cosine to a tenth. AlgoPerf's is not known, and is taken to be a
    cosine to 0 over the workload's budget, as in its baselines. Only a schedule's shape matters.
    """
    from paceline.logs import read

    pythia_schedule = pace.cosine(1, 0.1, 143_000, warmup=1430)
    for path in sorted(DATA.glob("spikes/pythia*")):
        steps, losses = read(path).series("train/lm_loss")
        yield Run(path.name, steps, losses, pythia_schedule, is_training=True)
    for name, budget, validation_name in ALGOPERF_LOGS:
        log = read(DATA / "spikes" / name)
        schedule = pace.cosine(1, 0, budget, warmup=budget // 20)
        for series_name in ("loss", validation_name):
            steps, losses = log.series(series_name)
            yield Run(name, steps, losses, schedule, is_training=series_name == "loss")
