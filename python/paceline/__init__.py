"""A learning-rate engine: compiled schedules, streaming plateau detection and exact resume.

Importing this package loads no framework. The adapters are in its submodules, such as
`paceline.torch` and `paceline.keras`.

A bad value raises ValueError, which names the argument, the rule and the value. A wrong type raises
TypeError. A detector's `scan`, and the functions from dlib, take at most 100,000,000 values.
"""

from typing import TYPE_CHECKING

from paceline._core import *  # noqa: F403  The controller, and every detector and action.
from paceline._core import (
    Schedule as Schedule,
    __version__ as __version__,
    chain as chain,
    constant as constant,
    count_steps_without_decrease as count_steps_without_decrease,
    count_steps_without_decrease_robust as count_steps_without_decrease_robust,
    log as log,
    maximum as maximum,
    minimum as minimum,
    piecewise as piecewise,
    probability_that_sequence_is_increasing as probability_that_sequence_is_increasing,
    repeat as repeat,
    sgdr as sgdr,
    step as step,
)
from paceline._plotting import plot as plot
from paceline.control_file import ControlFile as ControlFile
from paceline.deadline import Deadline as Deadline
from paceline.forecasting import Forecast as Forecast, forecast as forecast
from paceline.parsing import parse as parse, parse_plan as parse_plan
from paceline.recipes import (
    cosine as cosine,
    cyclic as cyclic,
    exponential as exponential,
    inverse_sqrt as inverse_sqrt,
    linear as linear,
    multistep as multistep,
    one_cycle as one_cycle,
    polynomial as polynomial,
    rex as rex,
    scale_for_batch as scale_for_batch,
    warmup as warmup,
    wsd as wsd,
)
from paceline.snapshots import Snapshots as Snapshots
from paceline.tuning import Tuning as Tuning, tune as tune

# Every function and class above, so that a new detector or action needs no line here.
if not TYPE_CHECKING:
    __all__ = sorted(
        name for name, thing in globals().items() if callable(thing) and not name.startswith("_")
    )
