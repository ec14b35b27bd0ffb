"""Cutting a table's text into blocks of whole rows, and parsing them side by side."""

from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TypeVar

from paceline.logs._readers.lines import BLOCK, line_end

MAX_CELL = 131_072
_THREADS = 2  # Each holds several times a block's memory.
_MAX_AHEAD = 16 * BLOCK

T = TypeVar("T")


def block_end(text: str, start: int, size: int) -> int:
    """At the end of a line, and not inside a quoted cell."""
    end = line_end(text, start + size)
    if text.find('"', start, end) < 0:
        return end
    quotes, limit = text.count('"', start, end), end + MAX_CELL
    while quotes % 2 and (quote := text.find('"', end, limit)) >= 0:
        end = line_end(text, quote)
        quotes += text.count('"', quote, end)
    return end


class Blocks(ExitStack):
    """Those of `text` before `stop`. Leaving the context ends its threads."""

    def __init__(self, text: str, stop: int) -> None:
        super().__init__()
        self._text, self._stop = text, stop

    def parsed(self, start: int, size: int, parse: Callable[[str], T]) -> Iterator[tuple[int, T]]:
        """The end of each block in about `size` characters, and what `parse` makes of it."""
        ends = [start]
        while ends[-1] < min(start + size, start + _MAX_AHEAD, self._stop):
            ends.append(min(block_end(self._text, ends[-1], min(size, BLOCK)), self._stop))

        def parse_between(first: int, end: int) -> T:
            rows = self._text[first:end]
            return parse(rows if rows.endswith("\n") else rows + "\n")

        results: Iterator[T] = map(parse_between, ends, ends[1:])
        if len(ends) > 2:
            with suppress(RuntimeError):  # No thread can start, as in an atexit handler.
                results = self._pool.map(parse_between, ends, ends[1:])
        return zip(ends[1:], results, strict=True)

    @cached_property
    def _pool(self) -> futures.Executor:
        pool = futures.ThreadPoolExecutor(_THREADS)
        self.callback(pool.shutdown, cancel_futures=True)
        return pool
