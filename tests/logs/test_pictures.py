import json

import numpy as np
import pytest
from logs.commands import cli, falling, flattening, write, write_run
from matplotlib.figure import Figure
from support import posix_only

import paceline as pace
from paceline._diagnosis.curve import Curve
from paceline.cli._figures import draw_curve


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Runs a command with -o, and gives the figure that it saved."""
    figures, save = [], Figure.savefig

    def keep(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    def draw(*arguments):
        cli(*arguments, "-o", tmp_path / "out.png")
        figures[-1].draw_without_rendering()
        return figures[-1]

    monkeypatch.setattr(Figure, "savefig", keep)
    return draw


def legend_of(figure):
    [legend] = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    box = legend.get_window_extent()
    assert not any(box.overlaps(axes.get_window_extent()) for axes in figure.axes)
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    return [text.get_text() for text in legend.get_texts()]


def test_a_report_draws_three_panels_with_the_events_marked(drawn, tmp_path):
    losses = np.concatenate([falling(1000), [np.nan] * 50])
    losses[500:510] += 5
    held_out = np.abs(np.arange(1050) - 300)
    figure = drawn(
        "report", write_run(tmp_path / "log", loss=losses, val_loss=held_out, lr=[0.1] * 1050)
    )
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "val_loss", "learning rate"]
    expected = {"spike at step 502", "divergence at step 1,000", "best: 0 at step 300"}
    assert expected <= set(legend_of(figure))
    assert figure.axes[0].get_xlim()[1] > 1000


def test_a_blow_up_does_not_flatten_the_rest(drawn, tmp_path):
    log = write_run(tmp_path / "log", loss=[*falling(500), *np.geomspace(10, 1e300, 100)])
    assert drawn("report", log).axes[0].get_ylim()[1] < 20


@pytest.mark.parametrize("command", [["report"], ["replay"], ["replay", "--plan", "0.1"]])
def test_an_axis_of_epochs_says_so(drawn, tmp_path, command):
    log = write(tmp_path / "log", "epoch,loss", range(20), falling(20))
    assert drawn(*command, log).axes[-1].get_xlabel() == "epoch"


def test_steps_and_epochs_never_share_an_axis(drawn, tmp_path):
    train = [{"step": t, "loss": 1 / t} for t in range(1, 99)]
    held_out = [{"epoch": t, "val_loss": 1 / t} for t in range(1, 6)]
    (log := tmp_path / "log").write_text(json.dumps({"train": train, "val": held_out}))
    top, bottom = drawn("report", log).axes
    assert (top.get_xlabel(), bottom.get_xlabel()) == ("step", "epoch")
    assert bottom.get_xlim()[1] < 6


@posix_only
def test_several_logs_share_a_panel_and_their_names_are_no_formulas(drawn, tmp_path):
    logs = [write_run(tmp_path / name, loss=falling(100)) for name in ("_a", r"$\bad$")]
    figure = drawn("report", *logs)
    assert (len(figure.axes), legend_of(figure)) == (1, [" _a", r"\$\bad\$"])


def test_no_legend_covers_a_curve(drawn, tmp_path):
    log = write_run(tmp_path / "log", loss=flattening())
    assert legend_of(drawn("replay", log, "--window", 50))[0].startswith("window 50")
    plan = "Controller(1, Rule(Trend(500), Cut(0.5)))"
    assert legend_of(drawn("replay", log, "--plan", plan)) == ["cut"]
    assert legend_of(drawn("show", "1", "step / total", "--steps", 9)) == ["1", "step / total"]
    axes = pace.plot(["linear(1, 0, total)"], 10)
    axes.figure.draw_without_rendering()
    assert legend_of(axes.figure) == ["linear(1, 0, total)"]


def test_a_short_curve_gets_a_mean_only_if_its_noise_hides_its_trend():
    steps = np.arange(250)
    wins = (np.random.default_rng(0).random(250) < steps / 250).astype(float)
    noisy, calm = Figure().subplots(2)
    draw_curve(noisy, Curve("reward", steps, wins, "steps", "max"), "C0")
    draw_curve(calm, Curve("reward", steps, steps / 250, "steps", "max"), "C0")
    centres, means = noisy.lines[1].get_data()
    assert np.abs(means - centres / 250).mean() < 0.15 and len(calm.lines) == 1
