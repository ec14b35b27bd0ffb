"""How well `forecast` foretells real runs: its tables in docs/evaluation.md.

It reads ../shared/data. The first call trains the small tasks, which takes about three minutes.
Given a path, it draws the picture of docs/forecast.md there.
"""

import sys
from pathlib import Path
from statistics import median

import forecast_cases as cases
import numpy as np
from forecast_cases import Case

import paceline as pace

SHARES = (0.3, 0.5, 0.7)


def last_value(case: Case) -> float:
    return case.seen._replace(level=None).end()


def power_law(case: Case) -> float:
    """`a + b * step ** -c` through the last four fifths, by least squares, blind to the rate."""
    kept = case.seen.steps >= case.seen.steps[-1] / 5
    steps, losses = case.seen.steps[kept] / case.seen.steps[-1], case.seen.losses[kept]
    fits = []
    for exponent in np.geomspace(0.02, 2, 60):
        line = np.polyfit(steps**-exponent, losses, 1)
        misfit = np.sum((np.polyval(line, steps**-exponent) - losses) ** 2)
        end = (case.asked.steps[-1] / case.seen.steps[-1]) ** -exponent
        fits.append((misfit, np.polyval(line, end)))
    return min(fits)[1]


def answered(questions: list[Case]) -> list[tuple[Case, pace.Forecast]]:
    answers = []
    for case in questions:
        seen, asked = case
        try:
            found = pace.forecast(
                seen.steps, seen.losses, seen.schedule, asked.schedule, total=asked.steps[-1]
            )
        except ValueError as error:
            if not str(error).startswith("no forecast"):
                raise
        else:
            answers.append((case, found))
    return answers


def row(title: str, questions: list[Case], *, relative: bool = False) -> str:
    """Medians over the forecasts that are not refused."""
    answers = answered(questions)

    def typical(size) -> str:
        if relative:
            return f"{median(abs(size(c, f)) / c.asked.end() for c, f in answers):.1%}"
        return f"{median(abs(size(c, f)) for c, f in answers):.3f}"

    cells = [
        title,
        f"{len(answers):,} of {len(questions):,}",
        typical(lambda case, found: found.loss - case.asked.end()),
        f"{np.mean([f.low <= c.asked.end() <= f.high for c, f in answers]):.0%}",
        typical(lambda case, found: (found.high - found.low) / 2),
        typical(lambda case, found: last_value(case) - case.asked.end()),
        typical(lambda case, found: power_law(case) - case.asked.end()),
    ]
    return f"| {' | '.join(cells)} |"


def heading(title: str) -> str:
    names = [title, "Answered", "Error", "Held", "Half-width", "Last value", "Power law"]
    return f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|"


def language_models() -> None:
    for title, is_tuning in ("Other families", False), ("Tuning families", True):
        held_out, training = (
            [run for run in cases.language_models(kind) if cases.is_tuning(run) == is_tuning]
            for kind in ("val", "train")
        )
        denoised = cases.denoised(training)
        print(heading(title))
        for name, questions in {
            "Half of the validation losses, to the end": cases.from_a_share(held_out, 0.5),
            "A quarter of them": cases.from_a_share(held_out, 0.25),
            "Half of the training losses, to the end": cases.from_a_share(training, 0.5),
            "The same, against the denoised end": cases.from_a_share(denoised, 0.5),
            "One run, to another schedule or length": cases.from_another_run(held_out),
            "A dip of 400 steps, to a cooldown's end": cases.from_a_dip(held_out),
        }.items():
            if questions:
                print(row(name, questions), flush=True)


def other_runs() -> None:
    from decisions.tasks import KEPT_OUT

    small, kept_out = list(cases.small_tasks()), tuple(task.name for task in KEPT_OUT)
    print(heading("Runs"))
    for name, runs in {
        "The twelve small tasks": small,
        "Their four kept-out tasks alone": [run for run in small if run.name.startswith(kept_out)],
        "Pythia and AlgoPerf": list(cases.long_runs()),
    }.items():
        questions = [case for share in SHARES for case in cases.from_a_share(runs, share)]
        print(row(name, questions, relative=True), flush=True)


def picture(path: Path) -> None:
    """What `paceline forecast -o` draws for the first half of a log, with the second half added."""
    from tempfile import TemporaryDirectory

    from paceline.cli import _figures, _forecast_picture
    from paceline.logs import read
    from paceline.logs._analysis.curves import rate_curve
    from paceline.logs._analysis.forecast import LoggedRun

    whole = cases.DATA / "llmc-gpt2-124m.log"
    with TemporaryDirectory() as folder:
        half = Path(folder, "train.log")
        half.write_text(whole.read_text().partition("s:9781 ")[0])
        log = read(half)
    run = LoggedRun(log, None, rate_curve(log))
    steps, losses = read(whole).series(run.curve.name)
    with _figures.drawing(path, 5) as figure:
        _forecast_picture.draw(figure, run, [run.carried_on(run.length), run.cooldown(2000)])
        later = steps > run.now
        figure.axes[0].plot(steps[later], losses[later], "k.", markersize=3, label="what happened")
        figure.axes[0].set_ylabel("validation loss")
        _figures.add_legend(figure, 2)


if __name__ == "__main__":
    if sys.argv[1:]:
        picture(Path(sys.argv[1]))
    else:
        language_models()
        other_runs()
