"""How soon do Spike and Divergence see trouble, and how often none, beside two peers? Seeded.

The peers take a millisecond a value, so the tables use vectorised copies of their rules, which are
first checked against the real ones. OLMo-core is checked only where it is installed.
"""

import importlib.util
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import blow_up_runs as runs
import numpy as np
import torch
from curves import NOISES, bump, healthy, real_log, vanishing
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection, TrainingSpikeException
from numpy.lib.stride_tricks import sliding_window_view
from numpy_runs import POLICY_LOSSES, Policy, memorise

import paceline as pace

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
LOGS = {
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
SEED = 1


def olmo(values):
    """The steps that SkipStepOptimizer skips: 6 deviations above the mean of the last 128."""
    found = []
    with np.errstate(all="ignore"):
        for at in range(63, min(128, len(values))):
            if not values[at] - values[:at].mean() <= 6 * values[:at].std(ddof=1):
                found.append(at)
        if len(values) > 128:
            before = sliding_window_view(values[:-1], 128)
            is_sound = values[128:] - before.mean(1) <= 6 * before.std(1, ddof=1)
            found += (128 + np.flatnonzero(~is_sound)).tolist()
    return found


def lightning(values):
    """Where SpikeDetection raises, by default: at a rise to 3 times the mean of the last 10."""
    found, kept = [], [float(values[0])]
    for at, value in enumerate(values[1:].tolist(), 1):
        mean = sum(kept) / len(kept)
        if not abs(value) < np.inf or (value > kept[-1] and abs(value - mean) >= abs(2 * mean)):
            found.append(at)
        else:
            kept = [*kept[-9:], value]
    return found


def real_olmo(values):
    # Its downloader cannot be installed beside transformers, and plays no part in the rule.
    sys.modules["cached_path"] = SimpleNamespace(cached_path=None)
    folder = Path(importlib.util.find_spec("olmo_core").origin).parent
    rule = runpy.run_path(folder / "optim" / "skip_step_optimizer.py")["SkipStepOptimizer"]
    optimizer = rule([torch.zeros(1)], {})
    for at, value in enumerate(torch.tensor(values)):
        optimizer.latest_loss = value
        if optimizer.get_step_factor() == 0:
            yield at


def real_lightning(values):
    with tempfile.TemporaryDirectory() as folder:
        fabric, rule = Fabric(accelerator="cpu"), SpikeDetection(exclude_batches_path=folder)
        for at, value in enumerate(torch.tensor(values)):
            try:
                rule.on_train_batch_end(fabric, value, None, at)
            except TrainingSpikeException:
                yield at


def check_the_copies():
    values = vanishing(600, 0) + bump(600, 100, 9, 5) + bump(600, 400, 3, 20)
    assert list(real_lightning(values)) == lightning(values) != []
    if importlib.util.find_spec("olmo_core"):
        assert list(real_olmo(values)) == olmo(values) != []
    else:
        print("ai2-olmo-core is not installed, so the copy of its rule went unchecked.")


def alarms(values, rates=None):
    """Those of each of the four rules."""
    ours = [pace.Spike(), pace.Divergence()]
    found = [np.flatnonzero(detector.scan(values, rates)).tolist() for detector in ours]
    return [*found, olmo(values), lightning(values)]


def table(title, rows):
    print(f"\n| {title} | Spike | Divergence | OLMo-core | Lightning |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def listed(steps):
    shown = "; ".join(f"{step:,}" for step in steps[:3]) or "none"
    return shown + (f" and {len(steps) - 3} more" if len(steps) > 3 else "")


def real_rows():
    for name, title in LOGS.items():
        steps, values = real_log(DATA, name)
        yield title, *(listed(steps[found].tolist()) for found in alarms(values))


def generated_rows():
    kinds = {f"{kind} noise": lambda seed, k=kind: healthy(k, 5000, seed) for kind in NOISES}
    kinds["falls to near 0"] = lambda seed: vanishing(5000, seed)
    for title, curve in kinds.items():
        found = [alarms(curve(seed)) for seed in range(1000, 1100)]
        yield f"sound, {title}", *(f"{sum(map(bool, each))}%" for each in zip(*found, strict=True))
    after = np.maximum(np.arange(5000) - 3000, 0)
    troubles = {
        "a spike of 1 that passes": bump(5000, 3000, 1, 30),
        "a jump of 1 that lasts": bump(5000, 3000, 1, np.inf),
        "a drift of 1 per 1,000 steps": after / 1000,
    }
    for title, trouble in troubles.items():
        found = [alarms(healthy("Gaussian", 5000, seed) + trouble) for seed in range(1000, 1020)]
        yield title, *(delay(each, 3000) for each in zip(*found, strict=True))


def delay(found, start):
    """The median over the runs."""
    middle = np.median([min((at for at in each if at >= start), default=np.inf) for each in found])
    return f"{middle - start:.0f} late" if middle < np.inf else "none"


def training_rows():
    for task, (*_, steps) in runs.TASKS.items():
        sound = [runs.train(task, case, SEED) for case in runs.SOUND]
        counts = np.sum([list(map(len, alarms(*each))) for each in sound], axis=0)
        yield f"{task}: false alarms", *counts
        for case in runs.UNSOUND:
            values, rates = runs.train(task, case, SEED)
            ends = f"{values[-50:].mean():.2g} for {sound[0][0][-50:].mean():.2g}"
            found = alarms(values, rates)
            if case == "corrupt batches":
                cells = [delay([each], runs.corrupt_stretch(steps).start) for each in found]
            else:
                cells = [f"step {each[0]:,}" if each else "none" for each in found]
            yield f"{task}: {case} (ends at {ends})", *cells


def rising_rows():
    """How many of ten sound runs have any alarm."""
    kinds = {loss: [policy_losses(loss, seed) for seed in range(10)] for loss in POLICY_LOSSES}
    kinds["Memorising, four epochs"] = [
        memorise(examples, rate)
        for examples in (8000, 16_000)
        for rate in (0.05, 0.1, 0.2, 0.3, 0.5)
    ]
    for title, curves in kinds.items():
        yield title, *(sum(map(bool, each)) for each in zip(*map(alarms, curves), strict=True))


def policy_losses(loss, seed):
    policy = Policy(loss, seed)
    return np.array([policy(0.02) for _ in range(1000)])


def main():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Dead models are full of them, and run several times slower.
    check_the_copies()
    if DATA.is_dir():
        table("Real log", real_rows())
    table("Generated", generated_rows())
    table("Small training", training_rows())
    table("Sound, with a rising loss", rising_rows())


if __name__ == "__main__":
    main()
