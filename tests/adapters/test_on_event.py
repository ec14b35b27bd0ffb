"""`on_event` reaches a process that is spawned, and is never lost without a word."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys

import pytest
import torch
from ranks import HERE, LOOPBACK
from support import python_path_with

import paceline.lightning
import paceline.torch


def test_it_is_called_once_under_ddp_spawn(tmp_path):
    env = {**os.environ, **LOOPBACK, "PYTHONPATH": python_path_with(HERE)}
    command = [sys.executable, HERE / "jobs" / "spawned.py", tmp_path]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-3000:]
    assert (tmp_path / "events.txt").read_text() == "21 cut\n"


def test_a_lambda_is_refused_before_a_process_is_spawned():
    callback = paceline.lightning.Scheduler(0.1, on_event=lambda event: None)
    process = multiprocessing.get_context("spawn").Process(target=print, args=[callback])
    with pytest.raises(TypeError, match=r"on_event must go to a new process.*top level"):
        process.start()


def in_a_loop(**options):
    return paceline.torch.Scheduler(torch.optim.SGD([torch.zeros(1)], lr=0.1), **options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [in_a_loop, paceline.lightning.Scheduler])
def test_a_stored_pickle_loads_without_it_and_says_so(build):
    pickled = pickle.dumps(build(on_event=lambda event: None))
    with pytest.warns(UserWarning, match="leaves out its on_event"):
        loaded = pickle.loads(pickled)
    assert type(copy.deepcopy(loaded)) is type(loaded)  # With none to lose, there is no warning.
