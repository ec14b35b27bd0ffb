"""A run under the guard with no framework, whose weights are one number."""

import math
import random
from typing import NamedTuple

import pytest

import paceline as pace
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import RunInfo
from paceline._driver.resume import HostState

GUARD = "Rule(Divergence(), Rollback())"
late_or_not = pytest.mark.parametrize("sync_every", [1, 3, 32])


class TreeCopy(NamedTuple):
    tree: tuple
    nbytes: int
    norm: float
    flaw: float
    is_split: bool = False


class Tree:
    """An immutable tree that each update replaces, as JAX has. It pretends to take `size` bytes."""

    def __init__(self):
        self.tree = (1.0,)
        self.size = 8
        self.on_capture = lambda: None

    def capture(self, scope, reuse=None, most_bytes=math.inf, *, split=False):
        if self.size > most_bytes:
            raise MemoryError
        self.on_capture()
        return TreeCopy(self.tree, self.size, self.norm(), float(math.isnan(self.norm())))

    def restore(self, snapshot):
        self.tree = snapshot.tree

    def nbytes(self, scope, *, split=False):
        return self.size

    def expected_nbytes(self):
        return self.size

    def norm(self):
        return abs(self.tree[0])

    def compare_ranks(self):
        pass

    def release_memory(self):
        pass

    def close(self):
        pass


class TreeHost(Host):
    restorer = "host"
    defers_losses = True

    def __init__(self):
        self.state = Tree()

    def training_state(self, also):
        return self.state

    def why_it_cannot_drop(self):
        return None


class Run:
    """Its tree is (1 + the harm done, the updates that these weights have had).

    Its loss is the data's difficulty times the first, falls with the second, and has 3% of noise.
    """

    def __init__(
        self, rules=GUARD, plan=0.1, total=None, every=16, size=8, on_capture=None, **options
    ):
        self.host = TreeHost()
        self.host.state.size = size
        if on_capture is not None:
            self.host.state.on_capture = on_capture
        self.host.state.tree = (1.0, 0)
        options = Options(rules=rules, **{"snapshots": pace.Snapshots(9, every=every), **options})
        self.driver = Driver(plan, TreeHost, options)
        self.driver.start(self.host, RunInfo.from_arguments(total=total), HostState(0)).begin()
        self.controller = self.driver.controller
        self._random = random.Random(0)

    @property
    def session(self):
        return self.driver.session

    @property
    def is_harmed(self):
        return self.host.state.tree[0] != 1

    @property
    def trained(self):
        return self.host.state.tree[1]

    def harm(self, factor):
        self.host.state.tree = (self.host.state.tree[0] * factor, self.trained)
        return self

    def train(self, updates, difficulty=1.0, dropped=False, by=1):
        """`difficulty` may be a function of the step."""
        for _ in range(updates):
            weight, trained = self.host.state.tree
            factor = difficulty(self.controller.step) if callable(difficulty) else difficulty
            loss = factor * weight * (1 + 2 * 0.9**trained) * self._random.gauss(1, 0.03)
            is_dropped = dropped or math.isnan(weight)
            self.host.state.tree = (weight, trained + (not is_dropped))
            if self.session.drops_updates:
                self.session.note_gradient(is_dropped)
            self.session.step(loss, by)
        return self

    def train_until_trial(self, difficulty=1.0):
        for _ in range(500):
            if self.train(1, difficulty).session._handle.is_on_trial:
                return self
        raise AssertionError("no trial began")

    def kinds(self):
        return [event.kind for event in self.controller.events]
