"""The speed and the memory of the detectors that need no tuning, beside Trend's."""

import numpy as np
import pytest
from measuring import Side, allocated_bytes, curve

import paceline as pace

# The most that an update of each detector should cost, as a multiple of an update of Trend(501).
TARGETS = {"Plateau": 1, "Spike": 2, "Divergence": 2}
UPDATES_IN_A_ROUND = 50_000


@pytest.mark.parametrize("kind", ["flat noise", "falling", "bfloat16 ties"])
@pytest.mark.parametrize("size", [2000, 50_000])
@pytest.mark.parametrize("name", TARGETS)
def test_an_update_beside_trends(race, name, size, kind):
    detector_class = getattr(pace, name)
    detector = detector_class()
    values = curve(kind, size)
    names = {"ours": detector, "trend": pace.Trend(501), "values": values}
    # These detectors do most of their work early in a run, so whole runs are timed, from a reset.
    runs = UPDATES_IN_A_ROUND // size
    ours = Side("ours.reset()\nfor value in values: ours.update(value)", runs, units=size)
    theirs = Side("trend.reset()\nfor value in values: trend.update(value)", runs, units=size)
    work = f"{name}.update, {size:,} values, {kind}"
    race(work, "Trend(501).update", ours, theirs, names, at_most=TARGETS[name])

    scanned = detector_class()
    scanned.scan(values)
    assert scanned.state_dict() == detector.state_dict()


@pytest.mark.parametrize("name", TARGETS)
def test_a_million_updates_take_no_more_memory(name):
    values = np.array(curve("flat noise", 10**6))
    detector = getattr(pace, name)()
    detector.scan(values[:10])
    bytes_before = allocated_bytes()
    detector.scan(values)
    assert allocated_bytes() - bytes_before < 4096
