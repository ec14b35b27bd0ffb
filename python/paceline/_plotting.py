"""Drawing schedules with matplotlib."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paceline._core import Schedule
from paceline._driver.plans import RunInfo, ScheduleLike, to_schedule
from paceline._support.arguments import checked_whole
from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal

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

    In a schedule's text, `total` is `steps`. Draws on `ax`, or on a new figure with the legend
    below the curves, and returns the axes.

    >>> len(plot(["cosine(1, 0, total)", "linear(1, 0, total)"], 100).lines)
    2
    """
    advice = "A plot knows only its own length, as `total`: write the number"
    run = RunInfo(total=checked_whole("steps", steps, 1), epoch=advice, lr=advice)
    if isinstance(schedules, Mapping):
        labelled = [(label, to_schedule(each, run)) for label, each in schedules.items()]
    else:
        listed: Any = schedules if isinstance(schedules, list | tuple) else [schedules]
        built = [(each, to_schedule(each, run)) for each in listed]
        labelled = [
            (given if isinstance(given, str) else repr(each), each) for given, each in built
        ]
    curves = [(label, outline(each, steps, 2000)) for label, each in labelled]
    if ax is None:
        with needs_extra("plot"):
            from matplotlib import pyplot

        ax = pyplot.figure(figsize=(8, 4), layout="constrained").add_subplot()
    for label, curve in curves:
        ax.plot(*curve, label=plain(label, 90))
    ax.set(xlabel="step", ylabel="learning rate")
    # Without a layout engine, a legend outside the axes would fall off the figure.
    if curves and ax.figure.get_constrained_layout():
        ax.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=4.5,
            fontsize="small",
            frameon=False,
        )
    elif curves:
        ax.legend(loc="best", fontsize="small")
    return ax


def plain(text: object, most: int = 70) -> str:
    """`text` as a label that matplotlib neither reads as a formula nor hides from a legend."""
    shown = escape_for_terminal(text, most).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def outline(schedule: Schedule, steps: int, columns: int) -> tuple[list[float], list[float]]:
    """Points that draw the schedule at this width: the ends and the extremes of each column."""
    import numpy as np  # `import paceline` does not load it.

    count = checked_whole("steps", steps, 1)
    places = np.floor(np.linspace(0, count - 1, min(count, _MAX_SAMPLES)) + 0.5)
    values = schedule(places)
    chosen = set()
    for part in np.array_split(np.arange(len(places)), min(columns, len(places))):
        chosen |= {part[0], part[-1], part[values[part].argmin()], part[values[part].argmax()]}
    order = sorted(chosen)
    return places[order].tolist(), values[order].tolist()
