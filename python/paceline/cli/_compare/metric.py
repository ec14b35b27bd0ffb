"""Choosing the series by which a sweep is ranked."""

from collections.abc import Sequence

from paceline._support.text import list_names
from paceline.cli._compare.runs import Run
from paceline.logs._names import is_loss


def choose_names(runs: Sequence[Run], metric: str | None) -> dict[str, str]:
    """Return the metric's name in each log that has it, by the log's label."""
    if metric is not None:
        return _names_of_given_metric(runs, metric)

    runs = _without_runs_yet_to_validate(runs)
    # Each trainer has a name of its own for the validation loss.
    losses = {run.label: list(filter(is_loss, run.log.validation_metrics)) for run in runs}
    shared_names = [
        name
        for name in runs[0].log.validation_metrics
        if all(name in run.log.validation_metrics for run in runs)
    ]
    has_shared_loss = any(map(is_loss, shared_names))
    if all(losses.values()) and not has_shared_loss:
        return {label: names[0] for label, names in losses.items()}
    if shared_names:
        return {run.label: shared_names[0] for run in runs}

    names = {run.label: run.report.metric for run in runs}
    are_training_losses = all(run.report.metric == run.log.training_loss for run in runs)
    if not are_training_losses and len(set(names.values())) > 1:
        raise ValueError(
            f"the logs share no metric. They have {list_names(sorted(set(names.values())))}. "
            "Choose one with --metric"
        )
    return names


def _names_of_given_metric(runs: Sequence[Run], metric: str) -> dict[str, str]:
    names = {}
    errors = []
    for run in runs:
        try:
            names[run.label] = run.log._full_name(metric)
        except ValueError as error:
            errors.append(error)
    if not names:
        raise errors[0]
    return names


def _without_runs_yet_to_validate(runs: Sequence[Run]) -> Sequence[Run]:
    """A run that has not reached the others' first validation may still have one."""
    first_steps = []
    for run in runs:
        for name in run.log.validation_metrics[:1]:
            series = run.log._series[name]
            if series.unit == run.report.unit:
                first_steps += series.steps[:1].tolist()
    first_step = min(first_steps, default=0)
    return [run for run in runs if run.log.validation_metrics or run.step >= first_step]
