"""Generated and real loss curves, for the detectors' benchmarks and tests."""

import csv
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.signal import lfilter

NOISES = ["Gaussian", "spiky", "autocorrelated"]

# Spiky noise adds a jump to this share of the values. Its height is exponential, with this mean.
SPIKE_CHANCE = 0.01
MEAN_SPIKE_HEIGHT = 10
# The correlation of neighbouring values of autocorrelated noise.
AUTOCORRELATION = 0.9


def noise(kind: str, shape: int | tuple[int, ...], seed: int) -> np.ndarray:
    """Noise of one of the kinds in `NOISES`. Its Gaussian part has a standard deviation of 1."""
    rng = np.random.default_rng(seed)
    gaussian = rng.standard_normal(shape)
    if kind == "spiky":
        is_spike = rng.random(shape) < SPIKE_CHANCE
        heights = rng.exponential(MEAN_SPIKE_HEIGHT, shape)
        return gaussian + is_spike * heights
    if kind == "autocorrelated":
        # An AR(1) process along the last axis, scaled so that its variance stays 1.
        return lfilter([np.sqrt(1 - AUTOCORRELATION**2)], [1, -AUTOCORRELATION], gaussian)
    return gaussian


def flattening(
    kind: str, fall: float, flat_from: int, length: int, count: int, seed: int
) -> np.ndarray:
    """Noisy curves, one in each row, that fall in a line and then stay flat at 10.

    Args:
        kind: The kind of noise, from `NOISES`.
        fall: How far they fall, in standard deviations of the Gaussian noise.
        flat_from: The step at which the fall ends.
        length: The number of steps in a curve.
        count: The number of curves.
        seed: The seed of the noise.
    """
    line = fall * np.maximum(1 - np.arange(length) / flat_from, 0)
    return 10 + noise(kind, (count, length), seed) + line


def healthy(kind: str, length: int, seed: int) -> np.ndarray:
    """A loss like a language model's. It falls from 11 towards 3, under noise of 0.05."""
    trend = 3 + 8 / np.sqrt(1 + np.arange(length) / 10)
    return trend + 0.05 * noise(kind, length, seed)


def vanishing(length: int, seed: int) -> np.ndarray:
    """A loss like that of a classifier which memorises its data.

    It falls from 2.3 to near 0. Its noise is log-normal, and grows a very heavy tail as it falls.
    """
    share_left = np.exp(-np.arange(length) * 10 / length)
    deviation_of_log = 1.5 - 1.4 * share_left
    return 2.3 * share_left * np.exp(deviation_of_log * noise("Gaussian", length, seed))


def bump(length: int, at: int, height: float, decay: float) -> np.ndarray:
    """A curve that is 0, jumps to `height` at the step `at`, and then decays exponentially.

    It shrinks by a factor of e every `decay` steps, so with an infinite `decay` the jump lasts.
    """
    steps_since = np.arange(length) - at
    has_begun = steps_since >= 0
    return height * np.exp(-np.maximum(steps_since, 0) / decay) * has_begun


class Detector(Protocol):
    """Any of paceline's detectors that has `scan`."""

    def scan(self, array: ArrayLike, rates: ArrayLike | None = None) -> np.ndarray: ...


def firings(detector: Detector, values: ArrayLike, rates: ArrayLike | None = None) -> list[int]:
    """The indices of the values at which the detector is true."""
    return np.flatnonzero(detector.scan(values, rates)).tolist()


class Log(NamedTuple):
    """The training losses of a real run, and the steps at which they were logged."""

    steps: np.ndarray
    values: np.ndarray


class Table(NamedTuple):
    """A real log that is a CSV or TSV file."""

    path: str
    step_column: str
    loss_column: str


TABLES = {
    "spike": Table("spikes/pythia-160m-seed4-spike.tsv", "step", "train/lm_loss"),
    "drift": Table("spikes/pythia-14m-seed8-drift.tsv", "step", "train/lm_loss"),
    "calm": Table("spikes/pythia-410m-seed5-calm.tsv", "step", "train/lm_loss"),
    "wmt": Table("spikes/algoperf-wmt-spikes.csv", "global_step", "loss"),
    "deepspeech": Table("spikes/algoperf-deepspeech-collapses.csv", "global_step", "loss"),
    "lightning": Table("lightning-cement-metrics.csv", "step", "train_loss"),
}


@functools.cache
def real_log(folder: Path, name: str) -> Log:
    """One of the real runs in `folder`. `name` is "gpt2", "grpo", "llama" or a key of `TABLES`."""
    steps, values = np.array(_steps_and_losses(folder, name), float).T
    return Log(steps.astype(int), values)


def _steps_and_losses(folder: Path, name: str) -> Sequence[tuple[str | float, str | float]]:
    if name == "gpt2":
        text = (folder / "llmc-gpt2-124m.log").read_text()
        return re.findall(r"s:(\d+) trl:(\S+)", text)
    if name == "grpo":
        state = json.loads((folder / "trl-grpo-trainer-state.json").read_text())
        return [(entry["step"], entry["loss"]) for entry in state["log_history"] if "loss" in entry]
    if name == "llama":
        run = json.loads((folder / "spikes/llama-124m-diverges.json").read_text())
        history = run["history"]["train"]
        return list(zip(history["iter"], history["train_loss"], strict=True))

    path, step_column, loss_column = TABLES[name]
    lines = (folder / path).read_text().splitlines()
    rows = csv.DictReader(lines, delimiter="\t" if path.endswith(".tsv") else ",")
    return [(row[step_column], row[loss_column]) for row in rows if row[loss_column]]
