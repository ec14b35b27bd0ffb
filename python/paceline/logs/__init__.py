"""Read training logs in the formats that people have, and write one that a run can resume from."""

from paceline.logs._csv_log import CsvLog, last_logged
from paceline.logs._log import Log
from paceline.logs._read import read

__all__ = ["CsvLog", "Log", "last_logged", "read"]
