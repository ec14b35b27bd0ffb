"""Each trial's score as it comes, above a bar that counts the steps of the budget."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paceline._core import Controller

_SECONDS_BETWEEN_LOOKS = 0.5


class Progress:
    """A plan calls no Python as it advances, so a thread looks at the plans that are running."""

    def __init__(self, allowance: int, *, is_shown: bool) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(
            total=allowance, desc="Tuning", unit=" steps", smoothing=0, disable=not is_shown
        )
        self._is_shown = is_shown
        self._spent = 0

    @contextmanager
    def following(self, plans: Sequence[Controller]) -> Iterator[None]:
        """Copies of the plans may run elsewhere. The bar then moves only by `add`."""
        is_over = threading.Event()
        spent_before = self._spent

        def follow() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
                running_steps = sum(plan.step for plan in plans)
                self._show(max(spent_before + running_steps, self._spent))

        thread = threading.Thread(target=follow, name="paceline tuning progress", daemon=True)
        if self._is_shown:
            thread.start()
        try:
            yield
        finally:
            is_over.set()
            if thread.is_alive():
                thread.join()
            self._show(self._spent)

    def add(self, steps: int, line: str) -> None:
        """A trial has ended, after this many steps. The line says how."""
        self._spent += steps
        if self._is_shown:
            self._bar.write(line, file=sys.stderr)

    def close(self, *, is_finished: bool) -> None:
        if is_finished:
            self._bar.total = self._spent  # The rest of the budget was not needed.
        self._bar.close()

    def _show(self, steps: int) -> None:
        self._bar.update(steps - self._bar.n)
