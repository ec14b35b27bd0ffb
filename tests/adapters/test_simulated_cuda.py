"""The GPU tests pass on a simulated CUDA device, and fail there when a fault is planted."""

import json
from pathlib import Path

import pytest
from planted_faults import FAULTS
from support import python_path_with, run_python

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    file = tmp_path_factory.mktemp("simulated") / "results.json"
    env = {
        "PYTHONPATH": python_path_with(HERE),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    run_python(HERE / "jobs" / "simulated_gpu.py", file, env=env)
    return json.loads(file.read_text())


def test_every_gpu_test_of_torch_and_its_trainers_passes(results):
    outcomes = results["tests"]
    assert {name: error for name, error in outcomes.items() if error != "passed"} == {}
    assert len(outcomes) >= 34


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(results, fault):
    errors = results["faults"][fault]
    assert errors
    for error in errors:
        assert FAULTS[fault].error in error
