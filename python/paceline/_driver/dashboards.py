"""What the trainers' own loggers are told of a plan."""

import contextlib
from collections.abc import Iterator

from paceline._driver.driver import Driver
from paceline._support.reporting import logger
from paceline._support.text import escape_for_terminal

_LONGEST_TEXT = 5000  # MLflow takes up to 6,000 characters.


def plan_config(driver: Driver) -> dict[str, str]:
    """The plan as it was written, and with the run's own numbers in it."""
    return {
        "paceline_plan": driver.plan_as_given(driver.session.run)[:_LONGEST_TEXT],
        "paceline_plan_resolved": repr(driver.controller)[:_LONGEST_TEXT],
    }


@contextlib.contextmanager
def ignore_tracker_errors(tracker: object) -> Iterator[None]:
    """A tracker that refuses an entry, as MLflow does a changed parameter, must not end the job."""
    try:
        yield
    except Exception as error:
        reason = escape_for_terminal(error, 300)
        logger.warning("%s did not take paceline's entry: %s", type(tracker).__name__, reason)
