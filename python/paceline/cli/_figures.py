"""What the commands' pictures share."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from paceline._diagnosis.curve import Curve, Floats, Unit
from paceline._support.arguments import checked_choice
from paceline._support.extras import needs_extra
from paceline.cli._wording import unit_noun
from paceline.logs._analysis.replay import trailing_mean

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LINE_WIDTH = 1.2  # In points.
_PICTURE_SUFFIXES = (".png", ".svg")
_WIDTH = 8  # In inches.
_DOTS_PER_INCH = 110
_LARGEST_VALUE = 1e100  # matplotlib overflows near the largest floats.
_MOST_DOTS = 39  # A curve of up to this many values gets a dot for each.
_MOST_UNSMOOTHED = 400  # A longer curve is drawn under its running mean.
# So is a curve of at least this many values, if its usual move from one value to the next is over
# this share of its range.
_FEWEST_NOISY = 100
_NOISY_MOVE = 0.15


def checked_suffix(path: Path, *other_suffixes: str) -> str:
    """Return the path's suffix in lower case. Raise unless it is a picture's, or one of these."""
    suffix = path.suffix.lower()
    return checked_choice("the output's ending", suffix, *_PICTURE_SUFFIXES, *other_suffixes)


@contextlib.contextmanager
def drawing(path: Path, height: float) -> Iterator["Figure"]:
    """Give a figure of that height in inches, and save it to `path` when the block ends."""
    suffix = checked_suffix(path)
    with needs_extra("cli"):
        from matplotlib.figure import Figure

    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    yield figure
    picture = io.BytesIO()  # It is drawn in memory, so that a failure leaves an old file whole.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format=suffix.removeprefix("."), dpi=_DOTS_PER_INCH)
    path.write_bytes(picture.getvalue())


def nth_colour(index: int) -> str:
    """Return a colour of matplotlib's cycle of ten."""
    return f"C{index % 10}"


def draw_curve(axes: "Axes", curve: Curve, colour: str, label: str | None = None) -> None:
    """Draw the finite values. A long or noisy curve is drawn faintly, under its running mean."""
    steps = curve.finite().steps
    values = _drawable_values(curve)
    is_noisy = _is_noisy(values)
    if len(values) <= _MOST_UNSMOOTHED and not is_noisy:
        marker = "." if len(values) <= _MOST_DOTS else ""
        axes.plot(steps, values, color=colour, linewidth=LINE_WIDTH, marker=marker, label=label)
        return
    axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.5, rasterized=True)
    span = len(values) // 10 if is_noisy else len(values) // 100
    mean_steps = trailing_mean(steps.astype(float), span)  # With these, the mean does not lag.
    mean_values = trailing_mean(values, span)
    axes.plot(mean_steps, mean_values, color=colour, linewidth=LINE_WIDTH, label=label)


def set_value_limits(axes: "Axes", curves: Iterable[Curve]) -> None:
    """Leave out a long run's first, steep values and any blow-up, which would flatten the rest."""
    limits = []
    for curve in curves:
        values = curve.sign * _drawable_values(curve)  # Lower is better in these.
        if len(values) == 0:
            continue
        best = values.min()
        after_first_fiftieth = values[round(len(values) / 50) :]
        worst = np.quantile(after_first_fiftieth, 0.999, method="higher")
        # A value that is far worse than those of the first twentieth belongs to a blow-up.
        opening = values[: len(values) // 20 + 1].max()
        ceiling = opening + max(opening - best, abs(opening))
        limits += [curve.sign * best, curve.sign * min(worst, ceiling)]
    if not limits:
        return
    span = max(limits) - min(limits)
    if span > 0:
        axes.set_ylim(min(limits) - 0.05 * span, max(limits) + 0.08 * span)


def mark_steps(
    axes: "Axes", steps: Sequence[float], label: str | None, colour: str, style: str
) -> None:
    """Draw a line from top to bottom at each step, as one artist however many there are."""
    if not steps:
        return
    axes.plot(
        np.repeat(steps, 3),
        np.tile([0, 1, np.nan], len(steps)),  # The NaN breaks the line between two steps.
        color=colour,
        linestyle=style,
        linewidth=1,
        label=label,
        transform=axes.get_xaxis_transform(),
        scaley=False,
    )


def label_step_axis(axes: "Axes", unit: Unit) -> None:
    """Name the horizontal axis by its unit, and put its ticks on whole numbers."""
    axes.set_xlabel(unit_noun(unit))
    axes.locator_params(axis="x", integer=True)


def add_legend(figure: "Figure", columns: int = 3) -> None:
    """Add one legend for all the panels, below them, where it hides nothing."""
    handles_by_label: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    if handles_by_label:
        figure.legend(
            handles_by_label.values(),
            handles_by_label.keys(),
            loc="outside lower center",
            ncols=columns,
            fontsize="small",
            frameon=False,
        )
    figure.align_ylabels()


def _drawable_values(curve: Curve) -> Floats:
    return curve.finite().values.clip(-_LARGEST_VALUE, _LARGEST_VALUE)


def _is_noisy(values: Floats) -> bool:
    if len(values) < _FEWEST_NOISY:
        return False
    return bool(np.abs(np.diff(values)).mean() > _NOISY_MOVE * np.ptp(values))
