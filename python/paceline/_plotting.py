"""Drawing schedules with matplotlib."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from paceline._core import Schedule
from paceline._driver.plans import RunInfo, ScheduleLike, to_schedule
from paceline._support.arguments import checked_whole
from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most steps at which a schedule is evaluated. A longer run is sampled evenly.
_MAX_SAMPLES = 1_000_000
# The width for which `plot` draws a curve, in columns of pixels.
_PLOT_COLUMNS = 2000
# A longer label is shortened to this many characters.
_MAX_LABEL_LENGTH = 90
# The width and the height of a new figure, in inches.
_FIGURE_SIZE = (8, 4)
# The gap between the axes and a legend below them, in font sizes. It leaves room for the x label.
_LEGEND_GAP = 4.5


def plot(
    schedules: ScheduleLike | Sequence[ScheduleLike] | Mapping[str, ScheduleLike],
    steps: int,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw schedules with matplotlib, which the `plot` extra installs.

    Args:
        schedules: A schedule, a list of them, or a dict of them by label. Each may be a `Schedule`,
            a number or a schedule's text, in which `total` is `steps`. Without a dict, a curve is
            labelled with its schedule's text.
        steps: How many steps to draw, from step 0.
        ax: The axes to draw on. By default it makes a new figure, with the legend below the curves.

    Returns:
        The axes.

    Example:
        >>> axes = plot(["cosine(1, 0, total)", "linear(1, 0, total)"], 100)
        >>> [line.get_label() for line in axes.lines]
        ['cosine(1, 0, total)', 'linear(1, 0, total)']
    """
    advice = "A plot knows only its own length, as `total`: write the number"
    run = RunInfo(total=checked_whole("steps", steps, 1), epoch=advice, lr=advice)
    # The curves are computed first, so that a bad schedule leaves no half-drawn figure.
    curves = [
        (label, outline(schedule, steps, _PLOT_COLUMNS))
        for label, schedule in _labelled_schedules(schedules, run)
    ]

    if ax is None:
        ax = _new_axes()
    for label, (curve_steps, curve_rates) in curves:
        ax.plot(curve_steps, curve_rates, label=plain(label, _MAX_LABEL_LENGTH))
    ax.set(xlabel="step", ylabel="learning rate")
    if curves:
        _add_legend(ax)
    return ax


def _labelled_schedules(
    schedules: ScheduleLike | Sequence[ScheduleLike] | Mapping[str, ScheduleLike], run: RunInfo
) -> list[tuple[str, Schedule]]:
    """The first argument of `plot`, as pairs of a label and a built schedule."""
    if isinstance(schedules, Mapping):
        return [(label, to_schedule(given, run)) for label, given in schedules.items()]

    if not isinstance(schedules, list | tuple):
        schedules = [cast(ScheduleLike, schedules)]  # `to_schedule` refuses any other sequence.
    labelled = []
    for given in schedules:
        schedule = to_schedule(given, run)
        label = given if isinstance(given, str) else repr(schedule)
        labelled.append((label, schedule))
    return labelled


def _new_axes() -> "Axes":
    with needs_extra("plot"):
        from matplotlib import pyplot

    figure = pyplot.figure(figsize=_FIGURE_SIZE, layout="constrained")
    return figure.add_subplot()


def _add_legend(ax: "Axes") -> None:
    """Put the legend below the axes if the figure makes room for it there, or else inside them."""
    if ax.figure.get_constrained_layout():
        ax.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=_LEGEND_GAP,
            fontsize="small",
            frameon=False,
        )
    else:
        # Without a layout engine, a legend outside the axes would fall off the figure.
        ax.legend(loc="best", fontsize="small")


def plain(text: object, most: int = 70) -> str:
    """`text` as a label that matplotlib shows literally, shortened to `most` characters."""
    label = escape_for_terminal(text, most)
    label = label.replace("$", r"\$")  # matplotlib reads text between two `$` as a formula.
    if label.startswith("_"):
        return f" {label}"  # A legend leaves out a label that starts with an underscore.
    return label


def outline(schedule: Schedule, steps: int, columns: int) -> tuple[list[float], list[float]]:
    """The few points of a schedule that are enough to draw it at a given width.

    Each column keeps its first, last, lowest and highest point, so that a restart or a peak that
    is narrower than a column still shows.

    Args:
        schedule: The schedule to draw.
        steps: How many steps to draw, from step 0.
        columns: The width of the drawing, in pixels or characters.

    Returns:
        The steps of the points, in order, and the schedule's values at those steps.
    """
    import numpy as np  # It is imported here because `import paceline` must not load it.

    step_count = checked_whole("steps", steps, 1)
    sample_count = min(step_count, _MAX_SAMPLES)
    evenly_spaced = np.linspace(0, step_count - 1, sample_count)
    sampled_steps = np.floor(evenly_spaced + 0.5)  # The nearest whole steps.
    values = schedule(sampled_steps)

    kept_indices = set()
    for indices in np.array_split(np.arange(sample_count), min(columns, sample_count)):
        lowest = indices[values[indices].argmin()]
        highest = indices[values[indices].argmax()]
        kept_indices |= {indices[0], indices[-1], lowest, highest}
    in_order = sorted(kept_indices)
    return sampled_steps[in_order].tolist(), values[in_order].tolist()
