"""The README's picture: two rises of the loss that look alike, of which the guard undoes one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from decisions import healthy, rescues
from decisions.training import Result
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SEED = 0
CURVES = [("Unguarded", False, "tab:red"), ("Guarded", True, "tab:blue")]


def _draw(axes: Axes, title: str, run: Callable[..., Result]) -> None:
    for name, is_guarded, colour in CURVES:
        result = run(is_guarded=is_guarded)
        label = f"{name}: held-out loss {result.test:.3g}"
        axes.plot(result.losses, color=colour, linewidth=0.5, alpha=0.8, label=label)
    axes.set(title=title, xlabel="update", ylabel="training loss")
    axes.set_ylim(bottom=0)
    for line in axes.legend(loc="upper right", frameon=False).get_lines():
        line.set_linewidth(2)


def save(path: Path) -> None:
    task = healthy.TASKS_BY_NAME["signal MLP"]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    corrupt = partial(rescues.run, task, "Shuffled targets", SEED)
    _draw(left, "Corrupt labels: the guard rolls back", corrupt)
    new_data = partial(healthy.run, "A second domain from 80%", task, SEED)
    _draw(right, "New data: the guard leaves it alone", new_data)
    figure.savefig(path, dpi=100)
