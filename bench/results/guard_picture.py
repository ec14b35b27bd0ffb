"""The README's picture: two rises of the loss that look alike, of which the guard undoes one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from decisions import healthy, rescues
from decisions.training import Result
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SEED = 0
SMOOTHING = 20  # Each point is the mean of so many losses.
HIGHEST_LOSS = 3
# The unguarded curve is wider, so that it still shows where the two are the same.
CURVES = [("Unguarded", False, "lightsalmon", 3.5), ("Guarded", True, "tab:blue", 1.2)]


def _draw(axes: Axes, title: str, run: Callable[..., Result]) -> None:
    for name, is_guarded, colour, width in CURVES:
        result = run(is_guarded=is_guarded)
        means = result.losses.reshape(-1, SMOOTHING).mean(axis=1)
        updates = SMOOTHING * np.arange(len(means))
        label = f"{name}: held-out loss {result.test:.2f}"
        axes.plot(updates, means, color=colour, linewidth=width, label=label)
    axes.set(title=title, xlabel="update", ylabel="training loss", ylim=(0, HIGHEST_LOSS))
    axes.legend(loc="lower left", frameon=False)


def save(path: Path) -> None:
    task = healthy.TASKS_BY_NAME["signal MLP"]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    corrupt = partial(rescues.run, task, "Shuffled targets", SEED)
    _draw(left, "Corrupt labels: the guard rolls back", corrupt)
    new_data = partial(healthy.run, "A second domain from 80%", task, SEED)
    _draw(right, "New data: the guard leaves it alone", new_data)
    figure.savefig(path, dpi=100)
