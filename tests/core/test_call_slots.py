"""Nothing from Python may crash the process. `make test` also runs these under the sanitizers."""

import contextlib
import itertools
import math
import re
import threading

import numpy as np
import pytest

import paceline as pace
from paceline import _core
from paceline._core import ControllerHandle, RateWriter, Stepper

EXPECTED = (TypeError, ValueError, AttributeError)


def example(kind):
    """One of this kind, with its defaults, or else with the first number that it accepts."""
    for arguments in (), (5,):
        with contextlib.suppress(TypeError, ValueError):
            return kind(*arguments)
    return kind(0.5)


def kinds_of(part):
    """Every detector or action: a rule's refusal names them all, from the core's own list."""
    with pytest.raises(TypeError, match=f"Rule: {part}") as refusal:
        pace.Rule(**{"detector": pace.Plateau(), part: 1})
    return [getattr(pace, name) for name in re.findall(r"\b[A-Z]\w+", str(refusal.value))[1:]]


DETECTORS, ACTIONS = kinds_of("detector"), kinds_of("action")


def instances():
    rule = pace.Rule(pace.Trend(5), pace.Cut(0.5))
    return [pace.sgdr(1, 0, 5), *map(example, DETECTORS + ACTIONS), rule, pace.Controller(1, rule)]


class Hostile:
    def __float__(self):
        raise ValueError("no")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        raise TypeError("no")


ODD = [None, True, -1, 2**53, 10**400, math.nan, "", "\ud800", b"x", [], [[1, 2]], {}, Hostile()]
ODD += [np.zeros((2, 2)), np.array(None), np.array("1"), 1j, object, pace.step, pace.Stop()]


def test_no_type_that_the_core_exports_is_left_out():
    tried = {type(owner).__name__ for owner in instances()}
    assert set(_core.__all__) - tried == {"Event", "auto"}  # A named tuple and a function.


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_rule_survives_extreme_losses_and_can_be_stored(detector, action):
    rule = pace.Rule(example(detector), example(action))
    c, resumed = pace.Controller(0.1, rule), pace.Controller(0.1, rule)
    extremes = [0, 1, 5e-324, 1.7e308, -1.7e308, math.inf, -math.inf, math.nan]
    for loss in np.random.default_rng(0).choice(extremes, 100).repeat(4):
        assert 0 <= c.advance(loss) <= 0.1
    resumed.load_state_dict(c.state_dict())
    assert resumed.state_dict() == c.state_dict()


@pytest.mark.parametrize("owner", instances(), ids=lambda owner: type(owner).__name__)
@pytest.mark.filterwarnings("error::UserWarning")
def test_every_method_survives_odd_arguments(owner):
    kind, refusals = type(owner), 0
    methods = [kind] + [getattr(owner, name) for name in vars(kind) if callable(vars(kind)[name])]
    unbound = [getattr(each, "fget", each) for each in vars(kind).values()]
    for method in filter(callable, methods + unbound):
        for arguments in [(), *zip(ODD), *itertools.product(ODD[::2], ODD[1::2]), tuple(ODD)]:
            for keywords in {}, {"value": arguments}, {"loss": 1, "step": 1}:
                try:
                    method(*arguments, **keywords)
                except (*EXPECTED, UserWarning):
                    refusals += 1
    assert refusals > 1000
    assert repr(owner)


@pytest.mark.parametrize("owner", instances(), ids=lambda owner: type(owner).__name__)
def test_no_instance_can_be_left_uninitialised_or_change_its_type(owner):
    kind = type(owner)
    for attempt in (
        lambda: object.__new__(kind),
        lambda: pace.NonFinite.__new__(pace.Trend),
        lambda: type("Sub", (kind,), {}),
        lambda: setattr(owner, "__class__", pace.Stop),
        lambda: setattr(kind, "__new__", object.__new__),
    ):
        with pytest.raises(TypeError):
            attempt()
    with contextlib.suppress(TypeError):  # Built whole, or not at all.
        assert repr(kind.__new__(kind)) == repr(kind())


def test_the_fast_calls_take_keywords_and_refuse_wrong_ones():
    c, trend = pace.Controller(pace.step), pace.Trend(3)
    assert (pace.step(step=2), c.advance(loss=1), trend.update(value=np.float32(1))) == (
        2,
        1,
        False,
    )
    for call in (
        lambda: pace.step(1, step=1),
        lambda: pace.step(),
        lambda: c.advance(1, 2),
        lambda: c.advance(los=1),
        lambda: pace.Tiered().update(rate=1),
    ):
        with pytest.raises(TypeError, match="expected"):
            call()
    assert (c.step, len(trend)) == (1, 1)


def test_an_argument_that_changes_its_container_or_its_receiver_does_no_harm():
    trend, values = pace.Trend(20), [1.0] * 100

    class Meddler:
        def __float__(self):
            values.clear()
            trend.reset()
            return 2.0

    values[50] = Meddler()
    assert len(trend.scan(values)) == 51
    assert (trend.update(Meddler()), len(trend)) == (False, 1)


def test_threads_may_share_a_schedule_a_detector_and_a_controller():
    s, trend, steps = pace.sgdr(1, 0, 7) * 2, pace.Trend(50), np.arange(50_000)
    c, expected = pace.Controller(s, pace.Rule(pace.Trend(3), pace.Cut(0.99))), s(steps)
    agreed = []

    def work(seed):
        for value in np.random.default_rng(seed).random(100):
            agreed.append(np.array_equal(s(steps), expected))
            trend.scan([value] * 7)
            trend.load_state_dict(trend.state_dict())
            c.advance(value)
            c.load_state_dict(c.state_dict())
            agreed.append(len(c.events) <= 400 and len(c.rules) == 1)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 800


class Loss:
    ndim, is_cpu, requires_grad = 0, True, True

    def item(self):
        return 1.0


class Optimizer:
    def __init__(self):
        self.param_groups = [{"lr": 1.0, "betas": (0.9, 0.9)}]


def private_instances(period=2):
    controller, optimizer = pace.Controller(1, pace.Rule(pace.Trend(5))), Optimizer()
    group = optimizer.param_groups[0]
    writer = RateWriter([optimizer], [(group, 1, None, None)], [(group, "betas", 0, 0.5, None)])
    stepper = Stepper(controller, lambda: None, lambda name, loss: loss)
    stepper.take_tensors(Loss, lambda: True, lambda _: None)
    stepper.set_slots(period, (id,) * period, (id,) * period, (id,) * period, True)
    stepper.write_with(writer, lambda: None)
    return [stepper, writer, ControllerHandle(controller)]


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("period", [0, 2])
def test_the_drivers_own_types_survive_odd_arguments_and_still_step(place, period):
    kind, refusals = type(private_instances()[place]), 0
    odd = [*ODD[::3], 1, (), (None,), Loss, Loss()]
    for name in (name for name in vars(kind) if not name.startswith("_")):
        for count in range(4):
            instances = private_instances(period)
            for arguments in itertools.product(odd, repeat=count):
                try:
                    getattr(instances[place], name)(*arguments)
                    instances[0].step(Loss())
                except (*EXPECTED, IndexError):
                    refusals += 1
    assert refusals > 1000


def test_a_step_survives_callbacks_that_replace_all_that_it_holds():
    stepper, _, handle = private_instances()

    def meddle(*_):
        stepper.set_slots(1, (meddle,), (), (), True)
        stepper.write_with(private_instances()[1], meddle)
        stepper.take_tensors(Loss, meddle, meddle)
        handle.deliver()
        return True

    meddle()
    for _ in range(50):
        stepper.step(Loss())
    assert handle.ticks == 50
