"""Read training logs, say what happened and what will, and write one to resume from."""

from paceline.logs._analysis.forecast import forecast
from paceline.logs._analysis.report import Report, report
from paceline.logs._csv_log import CsvLog
from paceline.logs._log import Log
from paceline.logs._readers.formats import read
from paceline.logs._resuming import last_logged

__all__ = ["CsvLog", "Log", "Report", "forecast", "last_logged", "read", "report"]
