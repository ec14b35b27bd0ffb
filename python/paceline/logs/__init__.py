"""Read the training logs that people have, say what happened, and write one to resume from."""

from paceline.logs._analysis.report import Report, report
from paceline.logs._csv_log import CsvLog
from paceline.logs._log import Log
from paceline.logs._readers.formats import read
from paceline.logs._resuming import last_logged

__all__ = ["CsvLog", "Log", "Report", "last_logged", "read", "report"]
