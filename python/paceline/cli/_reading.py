"""Reading the logs that a command is given, with a progress bar for a long one."""

from collections.abc import Sequence
from pathlib import Path

from paceline.logs import Log, read
from paceline.logs._readers.formats import files_at

_LONG_LOG_BYTES = 5_000_000


def paths_by_label(paths: Sequence[Path], *, is_shortened: bool) -> dict[str, Path]:
    """A shortened label leaves out the leading folders that all the paths share."""
    shared_count = 0
    for folders in zip(*(path.parts[:-1] for path in paths), strict=False):
        if not is_shortened or len(set(folders)) > 1:
            break
        shared_count += 1
    return {str(Path(*path.parts[shared_count:])): path for path in paths}


def read_log(path: Path, pattern: str | None, run_number: int | None) -> Log:
    """Read a log. The progress bar goes to standard error, and only if that is a terminal."""
    size = sum(file.stat().st_size for file in files_at(path))
    if size < _LONG_LOG_BYTES:
        return read(path, pattern=pattern, run=run_number)

    # These are imported here, so that a short log does not wait for them.
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=size)

        def show_progress(bytes_read: int) -> None:
            bar.update(task, completed=bytes_read)

        return read(path, pattern=pattern, run=run_number, progress=show_progress)
