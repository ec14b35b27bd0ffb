"""Drawing schedules with matplotlib."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paceline._arguments import whole
from paceline._core import Schedule
from paceline._driver import ScheduleLike, to_schedule
from paceline._extras import needs_extra
from paceline._text import inert

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SAMPLES = 1_000_000


def plot(
    schedules: ScheduleLike | Sequence[ScheduleLike] | Mapping[str, ScheduleLike],
    steps: int,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a schedule, a list of them, or a dict of them by label, over the first `steps` steps.

    Draws on `ax`, or on a new figure, and returns the axes.
    """
    if isinstance(schedules, Mapping):
        labelled = [(label, to_schedule(each)) for label, each in schedules.items()]
    else:
        listed: Any = schedules if isinstance(schedules, list | tuple) else [schedules]
        labelled = [(repr(each), each) for each in map(to_schedule, listed)]
    curves = [(label, outline(each, steps, 2000)) for label, each in labelled]
    if ax is None:
        with needs_extra("plot"):
            from matplotlib import pyplot

        ax = pyplot.figure(figsize=(8, 4), layout="constrained").add_subplot()
    for label, curve in curves:
        ax.plot(*curve, label=inert(label, 70).replace("$", r"\$"))
    ax.set(xlabel="step", ylabel="learning rate")
    if curves:
        ax.legend(loc="upper right", fontsize="small")
    return ax


def outline(schedule: Schedule, steps: int, columns: int) -> tuple[list[float], list[float]]:
    """Points that draw the schedule at this width: the ends and the extremes of each column."""
    import numpy as np  # `import paceline` does not load it.

    count = whole("steps", steps, 1)
    places = np.floor(np.linspace(0, count - 1, min(count, _MAX_SAMPLES)) + 0.5)
    values = schedule(places)
    chosen = set()
    for part in np.array_split(np.arange(len(places)), min(columns, len(places))):
        chosen |= {part[0], part[-1], part[values[part].argmin()], part[values[part].argmax()]}
    order = sorted(chosen)
    return places[order].tolist(), values[order].tolist()
