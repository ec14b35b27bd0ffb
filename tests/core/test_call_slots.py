"""Nothing from Python may crash the process. `make test` also runs these under the sanitizers."""

import contextlib
import itertools
import math
import threading

import numpy as np
import pytest

import paceline as pace
from paceline._core import Reins, take_short_way

EXPECTED = (TypeError, ValueError, AttributeError)


def instances():
    rule = pace.Rule(pace.Trend(5), pace.Cut(0.5))
    detectors = [pace.Trend(5), pace.Patience(2), pace.LastK(2), pace.Tiered(), pace.NonFinite()]
    actions = [pace.Cut(0.5), pace.Anneal(5), pace.Stop()]
    return [pace.sgdr(1, 0, 5), *detectors, *actions, rule, pace.Controller(1, rule)]


class Hostile:
    def __float__(self):
        raise ValueError("no")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        raise TypeError("no")


ODD = [None, True, -1, 2**53, 10**400, math.nan, "", "\ud800", b"x", [], [[1, 2]], {}, Hostile()]
ODD += [np.zeros((2, 2)), np.array(None), np.array("1"), 1j, object, pace.step, pace.Stop()]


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


def test_the_short_way_survives_any_odd_field():
    class Loss:
        ndim, is_cpu, requires_grad = 0, True, True

        def item(self):
            return 1.0

        def copy_(self, other):
            pass

    controller, outcomes = pace.Controller(1), set()
    for slots in (), (Loss(), Loss()):
        sound = [Reins(controller), True, slots, True, [], [], Loss, lambda: True, lambda _: None]
        for place, odd, loss in itertools.product(range(10), [*ODD, (1, None)], [Loss(), *ODD]):
            with contextlib.suppress(*EXPECTED):
                way = (*sound[:place], odd, *sound[place + 1 :])
                outcomes.add(take_short_way(way, loss, 1))
    assert outcomes == {None, False, True}
    assert controller.updates > 0
