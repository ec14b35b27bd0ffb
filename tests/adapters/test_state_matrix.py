"""What a rollback, a branch and a trial of `tune` each do to each kind of state, in each framework.

One small run holds every kind of state at once. state_matrix_torch.py and state_matrix_keras.py
have a function for each framework and operation, which reads all of them at three moments.
"""

import functools
import importlib

import pytest

RESTORED = "restored"
GOES_ON = "goes on"

# A rollback restores what a checkpoint would hold, and the rest goes on with the data. The other
# two leave no trace at all.
EXPECTED = {
    "weights": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "buffers": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "extra state": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "own state_dict": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "averages": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "odd optimizer": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "scaler": {"rollback": RESTORED, "branch": RESTORED, "tune": RESTORED},
    "attributes": {"rollback": GOES_ON, "branch": RESTORED, "tune": RESTORED},
    "generators": {"rollback": GOES_ON, "branch": RESTORED, "tune": RESTORED},
    "global generators": {"rollback": GOES_ON, "branch": RESTORED, "tune": RESTORED},
}
# Only a loop of one's own has branches. Its `train` builds each trial anew, so nothing is restored.
OPERATIONS = {
    "torch": ["rollback", "branch"],
    "accelerate": ["rollback", "branch"],
    "lightning": ["rollback", "tune"],
    "transformers": ["rollback", "tune"],
    "keras": ["rollback", "tune"],
}
NOT_IN_KERAS = ["extra state", "own state_dict"]  # A layer's saved state is its variables.
CELLS = [
    (framework, operation, kind)
    for framework, operations in OPERATIONS.items()
    for operation in operations
    for kind in EXPECTED
    if not (framework == "keras" and kind in NOT_IN_KERAS)
]


@pytest.fixture(scope="module")
def readings_of(tmp_path_factory):
    @functools.cache
    def run(framework, operation):
        runs = importlib.import_module(
            "state_matrix_keras" if framework == "keras" else "state_matrix_torch"
        )
        return getattr(runs, f"{operation}_in_{framework}")(tmp_path_factory.mktemp(framework))

    return run


@pytest.mark.parametrize(("framework", "operation", "kind"), CELLS)
def test_each_kind_of_state_is_restored_or_goes_on(readings_of, framework, operation, kind):
    before, during, after = (reading[kind] for reading in readings_of(framework, operation))
    assert during != before, "training must change this state, or the test shows nothing"
    if EXPECTED[kind][operation] == RESTORED:
        assert after == before
    else:
        assert after not in (before, during)
