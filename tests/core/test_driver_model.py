"""The driver beside a plain model of the rules, under any mix of steps, orders and resumes."""

import json
import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import paceline as pace
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import RunInfo
from paceline._driver.resume import HostState

SCHEDULE = pace.piecewise([(0, 0.5), (4, 1), (30, 0.5), (31, 1), (200, 0.25)])
WINDOW, NANS = 3, 6
PLAN = f"""Controller({SCHEDULE},
    Rule(Trend({WINDOW}), Cut(0.5), cooldown=1), Rule(NonFinite({NANS}), Stop()))"""


class Model:
    """What the docstrings say, with lists and no shortcuts."""

    def __init__(self, period):
        self.period, self.step, self.updates, self.ticks = period, 0, 0, 0
        self.scale, self.pin, self.pin_is_ordered, self.orders = 1, None, False, {}
        self.anneal = self.rewarm = None
        self.stopped = self.is_at_end = False
        self.window, self.cooldown, self.stale_before, self.nans = [], 0, 0, 0
        self.waiting = []  # Each is [tick, update, loss, was skipped, then the rate rose].
        self.last_rate = self.rate

    @property
    def steered(self):
        if self.anneal is not None:
            start, steps, rate = self.anneal
            return rate * min(max(1 - (self.step - start) / steps, 0), 1)
        share = 1 if self.rewarm is None else (self.step - self.rewarm[0]) / self.rewarm[1]
        return SCHEDULE(self.step) * self.scale * share if self.pin is None else self.pin

    @property
    def rate(self):
        return self.steered * self.orders.get("scale", 1)

    def note_rate(self):
        if self.rate > self.last_rate * (1 + 1e-12):
            if self.waiting:
                self.waiting[-1][4] = True
            else:
                self.window = []
        self.last_rate = self.rate

    def move(self, step):
        self.step = step
        if self.rewarm is not None and not 0 <= step - self.rewarm[0] < self.rewarm[1]:
            self.rewarm = None
        self.stopped |= self.anneal is not None and step - self.anneal[0] >= self.anneal[1]
        self.note_rate()

    def update(self, loss, by, skipped):
        self.waiting.append([self.ticks, self.updates, loss, skipped, False])
        self.ticks += 1
        if not skipped:
            self.updates += 1
            self.move(self.step + by)
        late = 0 if self.period == 1 else self.period
        while (
            self.ticks % self.period == 0
            and self.waiting
            and self.waiting[0][0] < self.ticks - late
        ):
            self.deliver(*self.waiting.pop(0)[1:])
        was_at_end, self.is_at_end = self.is_at_end, self.stopped or "stop" in self.orders
        while self.is_at_end and not was_at_end and self.waiting:
            self.deliver(*self.waiting.pop(0)[1:])

    def deliver(self, update, loss, skipped, then_rose):
        self.nans = self.nans + 1 if math.isnan(loss) else 0
        is_held = self.pin is not None or self.anneal is not None
        if not skipped and not is_held and update >= self.stale_before:
            self.feed_trend(loss)
        if self.nans == NANS:
            self.stopped, self.nans = True, 0
        if then_rose:
            self.window = []

    def feed_trend(self, loss):
        if self.cooldown:
            self.cooldown -= 1
        elif not math.isnan(loss):
            self.window = [*self.window, loss][-WINDOW:]
            counts = pace.count_steps_without_decrease, pace.count_steps_without_decrease_robust
            if all(count(self.window) == WINDOW for count in counts):
                self.scale *= 0.5
                self.window, self.cooldown, self.stale_before = [], 1, self.updates
                self.note_rate()

    def set_pin(self, rate):
        if rate is None and self.pin is not None and self.anneal is None:
            self.stale_before = self.updates
        self.pin = rate
        self.note_rate()

    def obey(self, orders):
        before = self.orders
        if "learning_rate" in orders or self.pin_is_ordered:
            self.set_pin(orders.get("learning_rate"))
        self.pin_is_ordered, self.orders = "learning_rate" in orders, orders
        self.note_rate()
        if orders.get("rewarm") not in (None, before.get("rewarm")) and self.anneal is None:
            self.rewarm = self.step, orders["rewarm"]
            self.note_rate()


class DeferringHost(Host):
    defers_losses = True

    def to_scalar(self, name, value):
        return value


class OnDevice(float):
    """Not a plain float, and so it travels through a slot."""

    item = float.__float__


class Runs(RuleBasedStateMachine):
    @initialize(period=st.sampled_from([1, 2, 3, 8]))
    def start(self, period):
        self.folder = tempfile.TemporaryDirectory()
        self.file, self.model = Path(self.folder.name) / "orders", Model(period)
        self.driver = self.new_driver()

    def new_driver(self):
        driver = Driver(PLAN, Host, Options(sync_every=self.model.period, control_file=self.file))
        driver.start(DeferringHost(), RunInfo.from_arguments(), HostState(0))
        return driver

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    @rule(
        losses=st.lists(st.sampled_from([1.0, 1.0, 2.0, 0.5, math.nan]), min_size=1, max_size=9),
        by=st.sampled_from([1, 1, 0, 7]),
        kind=st.sampled_from([float, OnDevice]),
        skipped=st.sampled_from([False, False, False, True]),
    )
    def step(self, losses, by, kind, skipped):
        for loss in losses:
            self.driver.session.step(kind(loss), by, skipped=skipped)
            self.model.update(loss, by, skipped)
            self.agree()

    @rule(step=st.integers(0, 220))
    def seek(self, step):
        self.driver.controller.seek(step)
        self.model.move(step)

    @rule(rate=st.sampled_from([None, None, 0.3, 2.0]))
    def pin(self, rate):
        if "learning_rate" not in self.model.orders:  # That would pin it again within a second.
            self.driver.controller.pin(rate)
            self.model.set_pin(rate)

    @rule(steps=st.integers(5, 60), rarely=st.integers(0, 3))
    def anneal(self, steps, rarely):
        if not rarely and self.model.anneal is None and self.model.steered > 0 < self.model.step:
            self.driver.controller.apply(pace.Anneal(steps))
            self.model.anneal = self.model.step, steps, self.model.steered

    @rule(
        orders=st.fixed_dictionaries(
            {},
            optional={
                "learning_rate": st.just(0.7),
                "stop": st.just(1),
                "scale": st.sampled_from([0.5, 2]),
                "rewarm": st.sampled_from([3, 10]),
            },
        )
    )
    def order(self, orders):
        self.file.write_text("".join(f"{name}: {value}\n" for name, value in orders.items()) + "\n")
        self.driver.options.control_file.apply(self.driver.controller)
        self.model.obey(orders)

    @rule()
    def resume(self):
        state = json.loads(json.dumps(self.driver.state_dict(), allow_nan=False))
        self.driver = self.new_driver()
        self.driver.load_state_dict(state)
        assert self.driver.state_dict() == state
        self.model.is_at_end = self.driver.controller.stopped

    @invariant()
    def agree(self):
        controller, model = self.driver.controller, self.model
        assert (controller.step, controller.updates) == (model.step, model.updates)
        assert controller.rate == pytest.approx(model.rate, rel=1e-9)
        assert controller.stopped == (model.stopped or "stop" in model.orders)
        assert len(controller.rules[0].detector) == len(model.window)


TestRuns = pytest.mark.filterwarnings("ignore::UserWarning")(Runs.TestCase)
TestRuns.settings = settings(stateful_step_count=30)
