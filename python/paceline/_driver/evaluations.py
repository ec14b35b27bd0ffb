"""Which of a trainer's logged metrics are new to the rules, and which never come."""

from collections.abc import Iterable, Sequence

from paceline._driver.reporting import warn
from paceline._support.text import listing


class Evaluations:
    def __init__(self, fed_at: dict[str, int]) -> None:
        self.fed_at = fed_at  # After how many updates each metric was last fed.
        self._names: set[str] | None = None  # Those in the evaluations since the last check.
        self._missed: set[str] = set()

    def new_among(self, names: Iterable[str], watched: Sequence[str], updates: int) -> list[str]:
        """Each counts once per update, so an evaluation that is repeated on resuming does not."""
        given = set(names)
        self._names = given | (self._names or set())
        new = [name for name in watched if name in given and self.fed_at.get(name) != updates]
        self.fed_at.update(dict.fromkeys(new, updates))
        return new

    def check(self, watched: Iterable[str], seen: Iterable[str] | None) -> None:
        if self._names is None and seen is None:
            return
        names, self._names = {*(self._names or ()), *(seen or ())}, None
        for name in watched:
            if name not in {*names, *self._missed, *self.fed_at}:
                self._missed.add(name)
                has = listing(sorted(names))
                warn(f"A rule watches {name!r}, which this evaluation lacks. It has: {has}")
