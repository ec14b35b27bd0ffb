"""The `paceline` command, with all its subcommands."""

import click

from paceline._core import __version__
from paceline.cli._check import check
from paceline.cli._compare import compare
from paceline.cli._forecast import forecast
from paceline.cli._replay import replay
from paceline.cli._report import report
from paceline.cli._show import show
from paceline.cli._tune import tune


@click.group(
    commands=[check, compare, forecast, replay, report, show, tune],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="paceline %(version)s")
def paceline() -> None:
    """See what happened in a run, and what a schedule or a rule would do in the next.

    \b
    Examples:
      paceline report train.log
      paceline compare runs/*
      paceline forecast train.log --cooldown 2000
      paceline show "sgdr(0.1, 1e-4, 50)" --steps 750
      paceline replay train.log --window 500 1000
      paceline check metrics.csv "cosine(3e-4, 0, 10000, warmup=500)"
      paceline tune --total 20000 -- python train.py --lr {lr} --max-iters {steps}
    """
