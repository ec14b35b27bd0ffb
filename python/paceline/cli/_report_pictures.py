"""The picture of `report`: the loss, the validation metric and the rate, with the events marked."""

from pathlib import Path
from typing import TYPE_CHECKING

from paceline._plotting import plain
from paceline.cli import _figures
from paceline.cli._wording import place
from paceline.logs import Report
from paceline.logs._analysis.curves import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Panel = tuple[str, str]  # Its role, and the unit of its steps.
_HEIGHTS = {"loss": 3.0, "validation": 2.0, "rate": 1.3}


def save(reports: dict[str, Report], path: Path) -> None:
    """Curves whose steps count different things never share a panel."""
    panels: dict[_Panel, list[tuple[int, Curve]]] = {}
    for role in _HEIGHTS:
        for i, found in enumerate(reports.values()):
            if (curve := _curve_for(role, found)) is not None:
                panels.setdefault((role, curve.unit), []).append((i, curve))
    heights = [_HEIGHTS[role] for role, _ in panels]
    labels, founds, is_alone = list(reports), list(reports.values()), len(reports) == 1
    with _figures.drawing(path, sum(heights) + 1 + 0.1 * len(reports)) as figure:
        grid = figure.add_gridspec(len(panels), height_ratios=heights)
        first_of_unit: dict[str, Axes] = {}
        units = [unit for _, unit in panels]
        for row, ((role, unit), members) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[row], sharex=first_of_unit.get(unit))
            if unit != "positions":  # Each series counts its own.
                first_of_unit.setdefault(unit, axes)
            for i, curve in members:
                colour = "C0" if is_alone else f"C{i % 10}"
                if role == "rate":
                    axes.plot(curve.steps, curve.values, color=colour, linewidth=1.2)
                else:
                    label = None if is_alone else plain(labels[i], 45)
                    _figures.draw_curve(axes, curve, colour, label)
                if role == "loss" or curve.unit == founds[i].unit != "positions":
                    _mark_events(axes, founds[i], None if is_alone else colour)
                _mark_own(axes, role, curve, founds[i], is_alone)
            if role != "rate":
                _figures.frame(axes, [curve for _, curve in members])
            names = {curve.name for _, curve in members}
            axes.set_ylabel(_title(role, names))
            if units[row + 1 : row + 2] == [unit] and unit in first_of_unit:
                axes.tick_params(labelbottom=False)
            else:
                _figures.name_steps(axes, members[0][1].unit)
        if is_alone:
            figure.suptitle(plain(labels[0]), fontsize="medium")
        _figures.add_legend(figure, 3 if is_alone else 2)


def _curve_for(role: str, found: Report) -> Curve | None:
    if role == "validation":
        is_main = found._validation is not None and found._validation.name == found.metric
        return None if is_main else found._validation
    return found._curve if role == "loss" else found._rate


def _title(role: str, names: set[str]) -> str:
    if role == "rate":
        return "learning rate"
    shown = ", ".join(sorted(names))
    return plain(shown, 26) if len(names) == 1 or len(shown) <= 26 else f"{role} (as each logs it)"


def _mark_events(axes: "Axes", found: Report, colour: str | None) -> None:
    """In a comparison an event has its run's colour, and the legend explains only the dashes."""
    events = [
        ("spike", found.spikes, "C1", ":"),
        ("setback", [each.onset for each in found.divergences if each.recovered], "C4", "-."),
        ("divergence", _listed(found.diverged_at), "C3", "-"),
        ("first non-finite value", _listed(found.first_nonfinite), "black", ":"),
        ("plateau", _listed(found.plateau_at), "C2", "--"),
    ]
    for name, steps, own_colour, style in events:
        if colour is None:
            label = f"{name} at {place(steps[0], found.unit)}" if len(steps) == 1 else f"{name}s"
            _figures.mark(axes, steps, label, own_colour, style)
        elif steps and own_colour != "black":
            _figures.mark(axes, steps, None, colour, style)
            axes.plot([], [], color="0.4", linestyle=style, linewidth=1, label=name)


def _mark_own(axes: "Axes", role: str, curve: Curve, found: Report, is_alone: bool) -> None:
    if (best := found.best) is not None and curve.name == best.metric:
        label = f"best: {best.value:.4g} at {place(best.step, best.unit)}" if is_alone else "best"
        axes.plot(best.step, best.value, "*", color="black", markersize=9, label=label)
    if role == "rate" and is_alone and (nearest := found.nearest_schedule) is not None:
        _figures.mark(axes, _listed(nearest.leaves_at), "the rate leaves its schedule", "C5", "--")


def _listed(step: float | None) -> list[float]:
    return [] if step is None else [step]
