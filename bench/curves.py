"""Generated and real loss curves, for the detectors' benchmarks and tests."""

import csv
import functools
import json
import re
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

NOISES = ["Gaussian", "spiky", "autocorrelated"]


def noise(kind, shape, seed):
    """Its Gaussian part has a standard deviation of 1."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    if kind == "spiky":
        return values + (rng.random(shape) < 0.01) * rng.exponential(10, shape)
    if kind == "autocorrelated":
        return lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], values)
    return values


def flattening(kind, fall, flat_from, length, count, seed):
    """They fall in a line by `fall` standard deviations of the Gaussian noise, then stay flat."""
    line = fall * np.maximum(1 - np.arange(length) / flat_from, 0)
    return 10 + noise(kind, (count, length), seed) + line


def healthy(kind, length, seed):
    """Like a language model's: it falls from 11 towards 3, under noise of 0.05."""
    return 3 + 8 / np.sqrt(1 + np.arange(length) / 10) + 0.05 * noise(kind, length, seed)


def vanishing(length, seed):
    """Like a classifier's that learns its data by heart: near 0, with a very heavy tail."""
    fall = np.exp(-np.arange(length) * 10 / length)
    return 2.3 * fall * np.exp((1.5 - 1.4 * fall) * noise("Gaussian", length, seed))


def bump(length, at, height, decay):
    """A jump at `at`, which then shrinks by a factor of e every `decay` steps."""
    after = np.arange(length) - at
    return height * np.exp(-np.maximum(after, 0) / decay) * (after >= 0)


def firings(detector, values):
    return np.flatnonzero(detector.scan(values)).tolist()


class Log(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


TABLES = {
    "spike": ("spikes/pythia-160m-seed4-spike.tsv", "step", "train/lm_loss"),
    "drift": ("spikes/pythia-14m-seed8-drift.tsv", "step", "train/lm_loss"),
    "calm": ("spikes/pythia-410m-seed5-calm.tsv", "step", "train/lm_loss"),
    "wmt": ("spikes/algoperf-wmt-spikes.csv", "global_step", "loss"),
    "deepspeech": ("spikes/algoperf-deepspeech-collapses.csv", "global_step", "loss"),
    "lightning": ("lightning-cement-metrics.csv", "step", "train_loss"),
}


@functools.cache
def real_log(folder, name):
    """The training loss of one of the real runs in `folder`."""
    if name == "gpt2":
        points = re.findall(r"s:(\d+) trl:(\S+)", (folder / "llmc-gpt2-124m.log").read_text())
    elif name == "grpo":
        history = json.loads((folder / "trl-grpo-trainer-state.json").read_text())["log_history"]
        points = [(entry["step"], entry["loss"]) for entry in history if "loss" in entry]
    elif name == "llama":
        run = json.loads((folder / "spikes/llama-124m-diverges.json").read_text())
        train = run["history"]["train"]
        points = list(zip(train["iter"], train["train_loss"], strict=True))
    else:
        path, step, loss = TABLES[name]
        lines = (folder / path).read_text().splitlines()
        rows = csv.DictReader(lines, delimiter="\t" if path.endswith(".tsv") else ",")
        points = [(row[step], row[loss]) for row in rows if row[loss]]
    steps, values = np.array(points, float).T
    return Log(steps.astype(int), values)
