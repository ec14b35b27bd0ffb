"""Running a command as a trial, and ending whatever it started."""

import contextlib
import os
import queue
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from types import FrameType

import numpy as np

from paceline._core import Controller
from paceline.cli._tune_scores import Scorer
from paceline.tuning._trials import Outcome, trial_in, warmup_of

_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_END = 5  # A launcher such as torchrun needs them to end its workers.
_LINES_SHOWN, _BYTES_SHOWN = 20, 8000


def filled(command: Sequence[str], rate: float, steps: int, warmup: int, slot: int) -> list[str]:
    """Other braces stay. The rate has a point and no exponent, or YAML would take it for text."""
    values = {"lr": np.format_float_positional(rate, trim="0")}
    values |= {"steps": str(steps), "warmup": str(warmup), "slot": str(slot)}
    arguments = list(command)
    for name, value in values.items():
        arguments = [argument.replace(f"{{{name}}}", value) for argument in arguments]
    return arguments


class Processes:
    """Leaving this context ends every trial, as do Ctrl-C, SIGTERM and SIGHUP within it."""

    def __init__(self, command: Sequence[str], jobs: int, scorer: Scorer) -> None:
        self._command, self._scorer = command, scorer
        self.executor = ThreadPoolExecutor(jobs)
        self._is_ending = threading.Event()
        self._free_slots: queue.PriorityQueue[int] = queue.PriorityQueue()
        for slot in range(jobs):
            self._free_slots.put(slot)

    def __enter__(self) -> "Processes":
        # One that is ignored, as under nohup, stays so.
        endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        heeded = [each for each in endings if signal.getsignal(each) != signal.SIG_IGN]
        self._handlers = {each: signal.signal(each, self._on_signal) for each in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        self._is_ending.set()
        self.executor.shutdown(cancel_futures=True)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if not self._is_ending.is_set():  # A second Ctrl-C must not cut the clearing up short.
            self._is_ending.set()
            raise SystemExit(128 + number)

    def run(self, plan: Controller) -> Outcome:
        """The command follows its own schedule. The plan gives it its peak and its length."""
        steps, slot = trial_in(plan).steps, self._free_slots.get()
        warmup = warmup_of(steps)
        arguments = filled(self._command, plan.schedule(warmup), steps, warmup, slot)
        with tempfile.TemporaryDirectory(prefix="paceline-tune-") as folder:
            path = Path(folder, "output")
            try:
                status = self._wait_for(arguments, slot, path, plan)
            finally:
                self._free_slots.put(slot)
            try:
                return self._scorer.outcome(path, steps, status)
            except ValueError as error:
                cause = str(error).removeprefix(f"{path}: ")
                raise ValueError(
                    f"{cause}\nThe command: {shlex.join(arguments)}\n{_end_of(path)}"
                ) from None

    def _wait_for(self, arguments: list[str], slot: int, path: Path, plan: Controller) -> int:
        """The exit status. A command whose losses show it to be ruined is ended early."""
        with path.open("wb") as output:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={"PYTHONUNBUFFERED": "1", **os.environ, "PACELINE_SLOT": str(slot)},
                start_new_session=True,
            )
        started = looked = time.monotonic()
        try:
            while process.poll() is None:
                if self._is_ending.wait(_SECONDS_BETWEEN_POLLS):
                    raise CancelledError
                # Each look reads all of the output, so they grow further apart.
                if (now := time.monotonic()) - looked > max((now - started) / 20, 0.5):
                    step, is_ruined = self._scorer.so_far(path)
                    plan.seek(min(step, trial_in(plan).steps))  # For the progress bar.
                    looked = time.monotonic()
                    if is_ruined:
                        break
        finally:
            _end_group_of(process)
        return process.returncode


def _end_group_of(process: "subprocess.Popen[bytes]") -> None:
    for number, seconds in (signal.SIGTERM, _SECONDS_TO_END), (signal.SIGKILL, None):
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The group has gone.
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _BYTES_SHOWN, 0))
        lines = file.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:]
    shown = "".join(f"\n  {line.expandtabs()}" for line in lines)
    return f"The end of its output:{shown}" if lines else "It printed nothing."
