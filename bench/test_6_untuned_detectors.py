import numpy as np
import pytest
from measuring import allocated_bytes, curve

import paceline as pace

TARGETS = {"Plateau": 1, "Spike": 2, "Divergence": 2}


@pytest.mark.parametrize("kind", ["flat noise", "falling", "bfloat16 ties"])
@pytest.mark.parametrize("size", [2000, 50_000])
@pytest.mark.parametrize("name", TARGETS)
def test_an_update_beside_trends(race, name, size, kind):
    # Each round is a whole run, since these detectors do most of their work early in one.
    names = {"ours": getattr(pace, name)(), "trend": pace.Trend(501), "values": curve(kind, size)}
    ours, theirs = (
        (f"{side}.reset()\nfor value in values: {side}.update(value)", 50_000 // size, size)
        for side in ("ours", "trend")
    )
    work = f"{name}.update, {size:,} values, {kind}"
    race(work, "Trend(501).update", ours, theirs, names, at_most=TARGETS[name])
    fresh = getattr(pace, name)()
    fresh.scan(names["values"])
    assert fresh.state_dict() == names["ours"].state_dict()


@pytest.mark.parametrize("name", TARGETS)
def test_a_million_updates_take_no_more_memory(name):
    values, detector = np.array(curve("flat noise", 10**6)), getattr(pace, name)()
    detector.scan(values[:10])
    before = allocated_bytes()
    detector.scan(values)
    assert allocated_bytes() - before < 4096
