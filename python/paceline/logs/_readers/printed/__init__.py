"""What a run printed. A number becomes a series only on evidence, and the rest is left out.

1. `shapes` sorts the lines by their wording. `templates`, `layouts` and `fields` name the numbers.
2. `statements` joins the shapes that one print statement gives.
3. `training` finds the lines of the training loss, and `clock` the counter that it follows.
4. `placing` gives the other lines their steps from that counter.
5. `recurring` keeps the values that recur among the training lines.
6. `runs` tells a resume from another run, and `collecting` puts it all together.

What some kinds of line give:

- After a word such as `valid`, `eval` or `Test:`, names get the prefix `val/` or `test/`.
- An evaluation's batches give one value: the last running mean, or else their mean.
- A tqdm bar gives a value for each step. A bar of Keras or Ultralytics shows a running mean, and
  gives one for each epoch.
- `Epoch [2][10/25]` is step 35. If the trainer counts samples in those brackets, so do the steps.
- Of two series with one name, the training line's or the commoner keeps it. The other gets `(2)`.
- `Loss is nan, stopping training` is a NaN at the last step.
- What is printed only before or after training, or at each launch, is a setting and no series.
"""

import numpy as np

from paceline._support.text import escape_for_terminal
from paceline.logs._log import PATTERN_HINT
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.lines import Progress
from paceline.logs._readers.printed.collecting import collect_series
from paceline.logs._readers.printed.own_messages import add_decisions, without_own_messages
from paceline.logs._readers.printed.shapes import sort_lines
from paceline.logs._readers.printed.statements import join_shapes
from paceline.logs._readers.printed.templates import NUMBERS
from paceline.logs._readers.printed.tracebacks import closing_error, find_tracebacks
from paceline.logs._readers.printed.training import find_training


def read_printed(text: str, progress: Progress) -> Columns:
    """Return the series in a run's output, each with its steps."""
    with np.errstate(all="ignore"):  # A run that has blown up prints NaN and huge numbers.
        return _read_series(text, progress)


def _read_series(text: str, progress: Progress) -> Columns:
    statements = join_shapes(sort_lines(without_own_messages(text), progress))
    training = find_training(statements)
    tracebacks = find_tracebacks(text)
    if training is not None:
        columns = collect_series(training, statements)
        add_decisions(columns, text, training.stages[-1].loss_name)
        columns.printed_text = text
        columns.failure = closing_error(tracebacks, training.clock.lines)
        return columns

    if tracebacks:
        error = escape_for_terminal(tracebacks[0].error, 200)
        raise ValueError(f"the run failed before it logged anything: {error}")
    if NUMBERS.search(text) is None:
        raise ValueError("the log holds no numbers")
    raise ValueError(f"the log holds no numbers with names. {PATTERN_HINT}")
