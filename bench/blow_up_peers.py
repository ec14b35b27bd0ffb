"""The spike rules of OLMo-core and Lightning, which `blow_up_delays.py` compares with ours.

The real rules take a millisecond a value, so the tables use quicker copies of them. `check_copies`
compares those with the real ones. OLMo-core's is checked only where that package is installed.
"""

import importlib.util
import math
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from curves import bump, vanishing
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection, TrainingSpikeException
from numpy.lib.stride_tricks import sliding_window_view

# The defaults of OLMo-core's SkipStepOptimizer. It first judges a loss when it has half a window.
OLMO_WINDOW = 128
OLMO_DEVIATIONS = 6
OLMO_FIRST_JUDGED_STEP = OLMO_WINDOW // 2 - 1

# The defaults of Lightning's SpikeDetection.
LIGHTNING_WINDOW = 10
LIGHTNING_RTOL = 2


def olmo_alarms(losses: np.ndarray) -> list[int]:
    """The steps that SkipStepOptimizer skips: 6 deviations above the mean of the last 128."""
    alarms = []
    # A comparison with NaN is false, so a non-finite loss or window is never normal.
    with np.errstate(all="ignore"):
        for step in range(OLMO_FIRST_JUDGED_STEP, min(OLMO_WINDOW, len(losses))):
            window = losses[:step]
            is_normal = losses[step] - window.mean() <= OLMO_DEVIATIONS * window.std(ddof=1)
            if not is_normal:
                alarms.append(step)
        # Once the window is full, all the steps are judged at once.
        if len(losses) > OLMO_WINDOW:
            windows = sliding_window_view(losses[:-1], OLMO_WINDOW)
            rises = losses[OLMO_WINDOW:] - windows.mean(1)
            is_normal = rises <= OLMO_DEVIATIONS * windows.std(1, ddof=1)
            alarms += (OLMO_WINDOW + np.flatnonzero(~is_normal)).tolist()
    return alarms


def lightning_alarms(losses: np.ndarray) -> list[int]:
    """The steps at which SpikeDetection raises: a rise to 3 times the mean of the last 10."""
    alarms = []
    window = [float(losses[0])]  # The latest losses that raised no alarm.
    for step, loss in enumerate(losses[1:].tolist(), start=1):
        mean = sum(window) / len(window)
        is_spike = loss > window[-1] and abs(loss - mean) >= abs(LIGHTNING_RTOL * mean)
        if is_spike or not math.isfinite(loss):
            alarms.append(step)
        else:
            window = [*window, loss][-LIGHTNING_WINDOW:]
    return alarms


def real_olmo_alarms(losses: np.ndarray) -> list[int]:
    # OLMo-core's downloader cannot be installed beside transformers, and plays no part in the rule.
    sys.modules["cached_path"] = SimpleNamespace(cached_path=None)
    package_folder = Path(importlib.util.find_spec("olmo_core").origin).parent
    module = runpy.run_path(package_folder / "optim" / "skip_step_optimizer.py")
    optimizer = module["SkipStepOptimizer"]([torch.zeros(1)], {})

    alarms = []
    for step, loss in enumerate(torch.tensor(losses)):
        optimizer.latest_loss = loss
        if optimizer.get_step_factor() == 0:
            alarms.append(step)
    return alarms


def real_lightning_alarms(losses: np.ndarray) -> list[int]:
    alarms = []
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(accelerator="cpu")
        detection = SpikeDetection(exclude_batches_path=folder)
        for step, loss in enumerate(torch.tensor(losses)):
            try:
                detection.on_train_batch_end(fabric, loss, None, step)
            except TrainingSpikeException:
                alarms.append(step)
    return alarms


def check_copies() -> None:
    """Assert that the copies give the real rules' alarms, on a curve that raises some."""
    early_spike = bump(600, at=100, height=9, decay=5)
    late_spike = bump(600, at=400, height=3, decay=20)
    losses = vanishing(600, seed=0) + early_spike + late_spike
    assert real_lightning_alarms(losses) == lightning_alarms(losses) != []
    if importlib.util.find_spec("olmo_core"):
        assert real_olmo_alarms(losses) == olmo_alarms(losses) != []
    else:
        print("ai2-olmo-core is not installed, so the copy of its rule went unchecked.")
