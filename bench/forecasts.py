"""How well `forecast` foretells real runs. It reads ../shared/data."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import forecast_cases as cases
import numpy as np
from forecast_cases import Case
from numpy.typing import NDArray
from tables import Row

import paceline as pace

SEEN_SHARES = (0.3, 0.5, 0.7)  # Each of the other runs is asked for its end from these shares.
COLUMNS = ("Answered", "Error", "Held", "Half-width", "Last value", "Power law")
POWER_LAW_EXPONENTS = np.geomspace(0.02, 2, 60)


def power_law_baseline(case: Case) -> float:
    """Fit `a + b * step ** -c` to the last four fifths by least squares, ignoring the rate."""
    last_step = case.seen.steps[-1]
    is_fitted = case.seen.steps >= last_step / 5
    steps = case.seen.steps[is_fitted] / last_step
    losses = case.seen.losses[is_fitted]
    asked_step = case.asked.steps[-1] / last_step

    fits = []
    for exponent in POWER_LAW_EXPONENTS:
        line = np.polyfit(steps**-exponent, losses, 1)
        squared_error = np.sum((np.polyval(line, steps**-exponent) - losses) ** 2)
        fits.append((squared_error, np.polyval(line, asked_step**-exponent)))
    _, prediction = min(fits)
    return float(prediction)


def answered(questions: list[Case]) -> list[tuple[Case, pace.Forecast]]:
    """Return each case that is not refused, with its forecast."""
    answers = []
    for case in questions:
        seen, asked = case
        try:
            forecast = pace.forecast(
                seen.steps, seen.losses, seen.schedule, asked.schedule, total=asked.steps[-1]
            )
        except ValueError as error:
            if not str(error).startswith("no forecast"):
                raise
        else:
            answers.append((case, forecast))
    return answers


def _row(title: str, questions: list[Case], *, relative: bool = False) -> Row:
    """Medians over the forecasts that are not refused, if `relative` as shares of the end."""
    answers = answered(questions)
    ends = np.array([case.asked.end() for case, _ in answers])
    losses = np.array([forecast.loss for _, forecast in answers])
    lows = np.array([forecast.low for _, forecast in answers])
    highs = np.array([forecast.high for _, forecast in answers])
    last_values = np.array([case.seen.last_level() for case, _ in answers])
    power_laws = np.array([power_law_baseline(case) for case, _ in answers])

    def median_size(differences: NDArray[np.float64]) -> str:
        if relative:
            return f"{np.median(np.abs(differences) / ends):.1%}"
        return f"{np.median(np.abs(differences)):.3f}"

    return [
        title,
        f"{len(answers):,} of {len(questions):,}",
        median_size(losses - ends),
        f"{np.mean((lows <= ends) & (ends <= highs)):.0%}",
        median_size((highs - lows) / 2),
        median_size(last_values - ends),
        median_size(power_laws - ends),
    ]


def language_models_table(*, is_tuning: bool) -> Iterator[Row]:
    """The families of runs on which the narrow prior was chosen, or the others."""
    validation = [run for run in cases.language_models("val") if cases.is_tuning(run) == is_tuning]
    training = [run for run in cases.language_models("train") if cases.is_tuning(run) == is_tuning]
    questions_by_title = {
        "Half of the validation losses, to the end": cases.from_a_share(validation, 0.5),
        "A quarter of them": cases.from_a_share(validation, 0.25),
        "Half of the training losses, to the end": cases.from_a_share(training, 0.5),
        "The same, against the denoised end": cases.from_a_share(cases.denoised(training), 0.5),
        "One run, to another schedule or length": cases.from_another_run(validation),
        "A dip of 400 steps, to a cooldown's end": cases.from_a_dip(validation),
    }
    yield "Language models", *COLUMNS
    for row_title, questions in questions_by_title.items():
        if questions:
            yield _row(row_title, questions)


def other_runs_table() -> Iterator[Row]:
    """The small tasks, Pythia and AlgoPerf."""
    from decisions.tasks import KEPT_OUT  # It needs torch, and the other tables do not.

    small_runs = list(cases.small_tasks())
    kept_out_names = tuple(task.name for task in KEPT_OUT)
    kept_out_runs = [run for run in small_runs if run.name.startswith(kept_out_names)]
    runs_by_title = {
        "The twelve small tasks": small_runs,
        "Their four kept-out tasks alone": kept_out_runs,
        "Pythia and AlgoPerf": list(cases.long_runs()),
    }
    yield "Other runs", *COLUMNS
    for title, runs in runs_by_title.items():
        questions = [case for share in SEEN_SHARES for case in cases.from_a_share(runs, share)]
        yield _row(title, questions, relative=True)


def save_picture(path: Path) -> None:
    """Draw what `paceline forecast -o` does for the first half of a log, and add the second."""
    # These need the `cli` extra, and the core's tests import this module without it.
    from paceline.cli._figures import add_legend, drawing
    from paceline.cli._forecast.picture import draw_forecasts
    from paceline.cli._forecast.text import Answer
    from paceline.logs import read
    from paceline.logs._analysis.curves import read_rate_curve
    from paceline.logs._analysis.forecast import LoggedRun

    whole_path = cases.DATA / "llmc-gpt2-124m.log"
    first_half, _, _ = whole_path.read_text().partition("s:9781 ")
    with TemporaryDirectory() as folder:
        half_path = Path(folder, "train.log")
        half_path.write_text(first_half)
        log = read(half_path)
    run = LoggedRun(log, metric=None, rate=read_rate_curve(log))
    questions = [run.carry_on(run.length), run.cool_down(2000)]
    answers = [Answer(question, run.answer(question)) for question in questions]
    steps, losses = read(whole_path).series(run.curve.name)
    is_later = steps > run.last_step

    with drawing(path, height=5) as figure:
        draw_forecasts(figure, run, answers)
        loss_axes = figure.axes[0]
        loss_axes.plot(steps[is_later], losses[is_later], "k.", markersize=3, label="what happened")
        loss_axes.set_ylabel("validation loss")
        add_legend(figure, columns=2)
