"""Running a command as a trial, and ending whatever it started.

Each trial has a process group of its own. When the trial ends, or `paceline tune` does, the group
gets SIGTERM, and then SIGKILL once the command has exited or 5 seconds have passed. A command whose
printed losses show it to be ruined is ended early, though its whole length counts against the
budget. One that fails just after a non-finite loss is ruined too.
"""

import contextlib
import hashlib
import os
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from types import FrameType

from paceline.cli._tune import watchdog
from paceline.cli._tune.placeholders import fill_placeholders
from paceline.cli._tune.scores import Scorer
from paceline.tuning._trials import Outcome, PlannedTrial, warmup_of

_SignalHandler = Callable[[int, FrameType | None], object] | int | None

_SECONDS_BETWEEN_POLLS = 0.05
# Reading a trial's losses means reading all of its output. So the readings grow further apart:
# they wait for this share of the trial's time so far, and for at least these seconds.
_READING_INTERVAL_SHARE = 0.05
_LEAST_SECONDS_BETWEEN_READINGS = 0.5
# An error shows this much of the end of a trial's output.
_LINES_SHOWN = 20
_BYTES_SHOWN = 8000


class TrialRunner:
    """Runs trials as processes, at most `jobs` of them at a time.

    It is a context manager. Leaving the block ends every trial, as do Ctrl-C, SIGTERM, SIGHUP and
    SIGQUIT within it. After any other death, such as by SIGKILL, a watchdog process ends them.

    Attributes:
        executor: The threads in which the search calls `run`.
    """

    def __init__(self, command: Sequence[str], jobs: int, scorer: Scorer) -> None:
        self.executor = ThreadPoolExecutor(jobs)
        self._command = command
        self._scorer = scorer
        self._is_ending = threading.Event()
        self._previous_handlers: dict[int, _SignalHandler] = {}
        # Each running trial has a number of its own, with which its command can choose a GPU.
        self._free_slots: queue.PriorityQueue[int] = queue.PriorityQueue()
        for slot in range(jobs):
            self._free_slots.put(slot)
        self._folder = tempfile.mkdtemp(prefix="paceline-tune-")  # The watchdog deletes it.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, self._folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # So a signal to this process's group does not reach it.
        )

    def __enter__(self) -> "TrialRunner":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_ending.set()
        self.executor.shutdown(cancel_futures=True)
        self._watchdog.communicate()  # This closes its pipe, and waits for it.
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def settings(self) -> dict[str, object]:
        """Return what the scores depend on. The command is hashed, as it may hold a secret."""
        command_hash = hashlib.sha256(os.fsencode(shlex.join(self._command))).hexdigest()
        return {"command": f"hash {command_hash[:16]}", **self._scorer.settings()}

    def resume(self, outcomes: Iterable[Outcome]) -> None:
        """Go on judging by the series that scored a journal's trials."""
        for outcome in outcomes:
            self._scorer.metric = self._scorer.metric or outcome.metric

    def mode(self) -> str:
        """Return "min" if a lower score is better, and "max" if a higher one is."""
        return self._scorer.mode()

    def run(self, trial: PlannedTrial) -> Outcome:
        """Run one trial. The command gets its rates and its length, but not its schedule.

        Raises:
            ValueError: If the command failed or printed no score. It quotes the command's output.
        """
        steps = trial.steps
        slot = self._free_slots.get()
        warmup = warmup_of(steps)
        arguments = fill_placeholders(self._command, trial.peak, trial.rates, steps, warmup, slot)
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            output_path = Path(folder, "output")
            try:
                status = self._run_process(arguments, slot, output_path, trial)
            finally:
                self._free_slots.put(slot)
            try:
                return self._scorer.score(output_path, steps, status)
            except ValueError as error:
                cause = str(error).removeprefix(f"{output_path}: ")
                raise ValueError(
                    f"{cause}\nThe command: {shlex.join(arguments)}\n{_quote_end(output_path)}"
                ) from None

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self._is_ending.is_set():  # A second Ctrl-C must not interrupt the ending of the trials.
            return
        self._is_ending.set()
        raise SystemExit(128 + number)  # This is the shell's status for death by that signal.

    def _run_process(
        self, arguments: list[str], slot: int, output_path: Path, trial: PlannedTrial
    ) -> int:
        """Run the command in a process group of its own, and return its exit status."""
        with output_path.open("wb") as output:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={"PYTHONUNBUFFERED": "1", **os.environ, "PACELINE_SLOT": str(slot)},
                start_new_session=True,
            )
        try:
            self._tell_watchdog(f"start {process.pid}")
            self._watch(process, output_path, trial)
        finally:
            _end_process_group(process)
            self._tell_watchdog(f"end {process.pid}")
        return process.returncode

    def _tell_watchdog(self, line: str) -> None:
        assert self._watchdog.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # If it was killed, the search can still go on.
            self._watchdog.stdin.write(f"{line}\n".encode())

    def _watch(
        self, process: "subprocess.Popen[bytes]", output_path: Path, trial: PlannedTrial
    ) -> None:
        """Return when the process has exited, or when its losses show that the trial is ruined."""
        start_time = time.monotonic()
        last_reading_time = start_time
        while process.poll() is None:
            if self._is_ending.wait(_SECONDS_BETWEEN_POLLS):
                raise CancelledError
            now = time.monotonic()
            interval = _READING_INTERVAL_SHARE * (now - start_time)
            if now - last_reading_time <= max(interval, _LEAST_SECONDS_BETWEEN_READINGS):
                continue
            step, is_ruined = self._scorer.read_progress(output_path)
            trial.plan.seek(min(step, trial.steps))  # The progress bar shows the plan's step.
            last_reading_time = time.monotonic()
            if is_ruined:
                return


def _end_process_group(process: "subprocess.Popen[bytes]") -> None:
    """Ask the process and all that it started to end, and then kill whatever is left."""
    watchdog.signal_group(process.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(watchdog.SECONDS_TO_END)
    watchdog.signal_group(process.pid, signal.SIGKILL)
    process.wait()


def _quote_end(output_path: Path) -> str:
    """Return the last lines of a trial's output, for an error's message."""
    with output_path.open("rb") as file:
        file.seek(max(output_path.stat().st_size - _BYTES_SHOWN, 0))
        lines = file.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:]
    if not lines:
        return "It printed nothing."
    indented_lines = [f"  {line.expandtabs()}" for line in lines]
    return "\n".join(["The end of its output:", *indented_lines])
