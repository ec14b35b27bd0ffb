"""A learning-rate engine: compiled schedules, streaming plateau detection and exact resume.

Importing this package loads no framework. The adapters are in its submodules, such as
`paceline.torch` and `paceline.keras`.
"""

from typing import TYPE_CHECKING

from paceline._core import *  # noqa: F403  The controller, and every detector and action.
from paceline._core import (
    Schedule,
    chain,
    constant,
    count_steps_without_decrease,
    count_steps_without_decrease_robust,
    log,
    maximum,
    minimum,
    piecewise,
    probability_that_sequence_is_increasing,
    repeat,
    sgdr,
    step,
)
from paceline._core import __version__ as __version__
from paceline._plotting import plot
from paceline.control_file import ControlFile
from paceline.deadline import Deadline
from paceline.parsing import parse, parse_plan
from paceline.recipes import (
    cosine,
    cyclic,
    exponential,
    inverse_sqrt,
    linear,
    multistep,
    one_cycle,
    polynomial,
    rex,
    scale_for_batch,
    warmup,
    wsd,
)
from paceline.snapshots import Snapshots

if not TYPE_CHECKING:
    __all__ = sorted(
        name for name, thing in globals().items() if callable(thing) and not name.startswith("_")
    )
