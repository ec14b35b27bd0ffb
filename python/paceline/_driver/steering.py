"""When a run looks at its control file, and what becomes of the orders."""

import math
import time

from paceline._core import Reins
from paceline._driver.agreement import first_ranks, orders_as_numbers, orders_from
from paceline._driver.host import Ranks
from paceline.control_file import ControlFile, Orders

_SECONDS_BETWEEN_LOOKS = 1.0


class Steering:
    def __init__(self, file: ControlFile) -> None:
        self._file = file
        self._next_look = -math.inf
        self._left_over: Orders | None = None

    def started(self, ranks: Ranks | None, *, at_zero: bool) -> None:
        self._next_look = -math.inf
        self._left_over = self._file._orders() if at_zero and not (ranks and ranks.index) else None

    def warn_of_left_overs(self) -> None:
        """Put off until training begins, since a load may yet show that the run is not new."""
        if (orders := self._left_over) is not None:
            self._left_over = None
            self._file._warn_if_left_over(orders)

    def orders(self, ranks: Ranks | None) -> Orders | None:
        """If a look is due, and this is the rank that looks."""
        if (ranks and ranks.index) or (now := time.monotonic()) < self._next_look:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        return self._file._orders()

    def obey(self, reins: Reins, ranks: Ranks | None) -> None:
        """With ranks, all must call this at once, and they wait for each other."""
        orders = self.orders(ranks)
        if ranks is not None:
            orders = orders_from(first_ranks(ranks, orders_as_numbers(orders)))
        if orders is not None:
            reins.obey(*orders)
