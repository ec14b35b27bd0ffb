"""What the commands' pictures share."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from paceline._support.arguments import checked_choice
from paceline._support.extras import needs_extra
from paceline.cli._wording import noun
from paceline.logs._analysis.curves import Curve
from paceline.logs._analysis.replay import trailing_mean
from paceline.logs._log import Unit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ENDINGS = (".png", ".svg")
_MOST_UNSMOOTHED = 400
_NOISY = 0.15  # The usual move from one value to the next, as a share of their range.
_LARGEST = 1e100  # matplotlib overflows near the largest floats.


@contextlib.contextmanager
def drawing(path: Path, height: float) -> Iterator["Figure"]:
    ending = checked_choice("the output's ending", path.suffix.lower(), *ENDINGS)
    with needs_extra("cli"):
        from matplotlib.figure import Figure

    figure = Figure(figsize=(8, height), layout="constrained")
    yield figure
    picture = io.BytesIO()  # Drawn first, so that a failure leaves an old file whole.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format=ending[1:], dpi=110)
    path.write_bytes(picture.getvalue())


def draw_curve(axes: "Axes", curve: Curve, colour: str, label: str | None = None) -> None:
    """A long or noisy curve is drawn faintly, under its mean."""
    _, steps, values, *_ = curve.finite()
    values = values.clip(-_LARGEST, _LARGEST)
    is_noisy = len(values) >= 100 and abs(values[1:] - values[:-1]).mean() > _NOISY * (
        values.max() - values.min()
    )
    if len(values) <= _MOST_UNSMOOTHED and not is_noisy:
        marker = "." if len(values) < 40 else ""
        axes.plot(steps, values, color=colour, linewidth=1.2, marker=marker, label=label)
        return
    axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.5, rasterized=True)
    span = len(values) // (10 if is_noisy else 100)
    # The steps are averaged too, so that the mean does not lag.
    centres, means = (trailing_mean(each, span) for each in (steps.astype(float), values))
    axes.plot(centres, means, color=colour, linewidth=1.2, label=label)


def frame(axes: "Axes", curves: Iterable[Curve]) -> None:
    """Leaves out the first, steep values of a long run, and blow-ups, which flatten the rest."""
    ends = []
    for curve in curves:
        values = curve.sign * curve.finite().values.clip(-_LARGEST, _LARGEST)
        if not len(values):
            continue
        opening = values[: len(values) // 20 + 1].max()
        worst = np.quantile(values[round(len(values) / 50) :], 0.999, method="higher")
        ceiling = opening + max(opening - values.min(), abs(opening))
        ends += [curve.sign * values.min(), curve.sign * min(worst, ceiling)]
    if ends and (span := max(ends) - min(ends)) > 0:
        axes.set_ylim(min(ends) - 0.05 * span, max(ends) + 0.08 * span)


def mark(axes: "Axes", steps: Sequence[float], label: str | None, colour: str, style: str) -> None:
    """Lines from top to bottom, as one artist however many there are."""
    if steps:
        axes.plot(
            np.repeat(steps, 3),
            np.tile([0, 1, np.nan], len(steps)),
            color=colour,
            linestyle=style,
            linewidth=1,
            label=label,
            transform=axes.get_xaxis_transform(),
            scaley=False,
        )


def name_steps(axes: "Axes", unit: Unit) -> None:
    axes.set_xlabel(noun(unit))
    axes.locator_params(axis="x", integer=True)


def add_legend(figure: "Figure", columns: int = 3) -> None:
    """Below the panels, where it hides nothing."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(
            entries.values(),
            entries.keys(),
            loc="outside lower center",
            ncols=columns,
            fontsize="small",
            frameon=False,
        )
    figure.align_ylabels()
