"""Runs the GPU tests on the simulated device: as paceline is, and then with each planted fault.

It writes each test's outcome, and the error that each fault caused, to the JSON file it is given.
"""

import contextlib
import inspect
import json
import pkgutil
import sys
import textwrap
from pathlib import Path

import pytest
import simulated_cuda
from planted_faults import FAULTS

GPU_TESTS = sorted(map(str, Path(__file__).parent.parent.glob("test_torch_gpu*.py")))


class Outcomes:
    """A pytest plugin. It keeps "passed", "skipped" or the error of each test, by its name."""

    def __init__(self):
        self.by_test = {}

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::")[2]
        if report.failed:
            self.by_test[name] = report.longreprtext
        elif report.when == "call" or report.skipped:
            self.by_test[name] = report.outcome


def run_tests(selection=""):
    outcomes = Outcomes()
    options = ["--quiet", "--noconftest", "--tb=short", "-p", "no:cacheprovider", "-k", selection]
    pytest.main([*options, *GPU_TESTS], plugins=[outcomes])
    return outcomes.by_test


@contextlib.contextmanager
def planted(fault):
    """In the block, one of paceline's functions runs with a part of its source replaced."""
    function = pkgutil.resolve_name(fault.function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(fault.right) == 1, f"{fault.function} has changed: update its fault"
    defined = {}
    exec(source.replace(fault.right, fault.wrong), function.__globals__, defined)
    right_code = function.__code__
    function.__code__ = defined[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = right_code


simulated_cuda.install()
results = {"tests": run_tests("not jax"), "faults": {}}
for name, fault in FAULTS.items():
    with planted(fault):
        results["faults"][name] = list(run_tests(fault.test).values())
Path(sys.argv[1]).write_text(json.dumps(results))
