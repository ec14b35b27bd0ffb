"""Read training logs in the formats that people have, and write one that a run can resume from."""

from paceline.logs._csv_log import CsvLog
from paceline.logs._log import Log
from paceline.logs._readers.formats import read
from paceline.logs._resuming import last_logged

__all__ = ["CsvLog", "Log", "last_logged", "read"]
