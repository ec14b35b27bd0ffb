"""Finding the log in a run's folder, among its settings, its tokenizer and its checkpoints."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline._support.text import list_names

_LOG_NAME = re.compile(r"[^.].*\.(log|out|txt|csv|tsv|json|jsonl|ndjson|parquet)(\.gz)?", re.I)
_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")  # transformers keeps the log so far in each.
_MOST_DEPTH = 3  # As in lightning_logs/version_0/metrics.csv.
_MOST_FILES = 100  # At one depth. Each is read to see whether it is a log.
_MOST_NAMES_LISTED = 5


def only_log_in(folder: Path, is_log: Callable[[Path], bool]) -> Path:
    """Return the log that lies nearest the top of the folder.

    Raises:
        ValueError: If there is none, or there are several at that depth.
    """
    other_files = []
    for files in _files_by_depth(folder):
        if len(files) > _MOST_FILES:
            raise ValueError(f"the folder holds over {_MOST_FILES} files of text. Give the log")
        logs = [file for file in files if is_log(file)]
        if len(logs) == 1:
            return logs[0]
        if logs:
            names = list_names([log.relative_to(folder) for log in logs], _MOST_NAMES_LISTED)
            raise ValueError(f"the folder holds several logs. Give one of them: {names}")
        other_files += files
    if len(other_files) == 1:  # Its reader will say what is wrong with it.
        return other_files[0]
    raise ValueError("the folder holds no TensorBoard event files, and no other log with a metric")


def _files_by_depth(folder: Path) -> Iterator[list[Path]]:
    """Yield the files that are named like logs: first the folder's own, then its subfolders'."""
    folders = [folder]
    for _ in range(_MOST_DEPTH):
        files = []
        subfolders = []
        for parent in folders:
            paths = sorted(parent.iterdir())
            files += [path for path in paths if _LOG_NAME.fullmatch(path.name) and path.is_file()]
            subfolders += _folders_to_search(paths)
        yield files
        folders = subfolders


def _folders_to_search(paths: list[Path]) -> list[Path]:
    """Hidden and unreadable folders are left out, as are all checkpoints but the latest."""
    folders = []
    checkpoints_by_step = {}
    for path in paths:
        if path.name.startswith(".") or not path.is_dir() or not os.access(path, os.R_OK):
            continue
        match = _CHECKPOINT_NAME.fullmatch(path.name)
        if match is None:
            folders.append(path)
        else:
            checkpoints_by_step[int(match[1])] = path
    if checkpoints_by_step:
        folders.append(checkpoints_by_step[max(checkpoints_by_step)])
    return folders
