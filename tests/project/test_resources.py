"""Limits, leaks and instruction sets: what needs the ordinary build, or a process of its own."""

from pathlib import Path

import pytest
from support import run_python

CAPPED = """
import itertools, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))  # So that a hang fails.
from paceline import *
from paceline.logs import read

def doubled(s):
    while True:
        s = s + s

def log(text):
    with open("log", "w") as file:
        file.write(text)
    return "log"

def state_with(values, copies=1):
    state = Controller(1, Rule(Trend(5))).state_dict()
    rule = [*state["rules"][0][:-1], ["detector", [["values", values]]]]
    return {**state, "rules": [rule] * copies}

try:
    eval(sys.argv[1])
except ValueError as error:
    print(error)
"""
PAST_A_LIMIT = {
    "doubled(step)": "10000 nodes",
    "parse('1+' * 10**6 + '1')": "10,000 nodes",
    "parse('9**9**9**9')": "finite",
    "parse('piecewise([(0, 1)] * 10**10)')": "got list",
    "parse('piecewise([' + '(0, 1), ' * 100_001 + '])')": "100,000 knots",
    "parse(' ' * 10**8)": "8,000,000 characters",
    "piecewise(itertools.repeat((0, 1)))": "at most 100000",
    "multistep(1, itertools.count())": "at most 100000",
    "Trend(10**12)": "at most 10000000",
    "Trend(5).scan(range(10**12))": "at most 100000000",
    "Controller(1, *[Rule(LastK(10**6))] * 1000)": "at most 30000000",
    "Trend(5).load_state_dict({**Trend(5).state_dict(), 'head': 10**12})": "head",
    "Controller(1).load_state_dict({'version': 2, 'x': [[[None] * 999] * 999] * 999})": "items",
    "parse_plan('Controller(1, ' + 'Rule(Trend(10**7)), ' * 1000 + ')')": "at most 30000000",
    "Controller(1).load_state_dict(state_with([0.0] * (10**7 + 1)))": "at most 10000000",
    "Controller(1).load_state_dict(state_with([0.0] * 10**6, 1000))": "at most 30000000",
    "read(log('9' * 10**8))": "longer than 1,000,000",
    "read(log('[' * 10**7))": "nested more than 32",
}


@pytest.mark.parametrize("code", PAST_A_LIMIT)
def test_input_past_a_limit_gets_a_short_refusal_under_a_2_gib_cap(code, tmp_path):
    message = run_python("-c", CAPPED, code, cwd=tmp_path, env={"OPENBLAS_NUM_THREADS": "1"})
    assert PAST_A_LIMIT[code] in message
    assert len(message) < 200


# Both counts are the whole process's, so no other test's threads or garbage may be in it.
GROWTH_OVER_CALLS = """
import contextlib, sys
import numpy as np, paceline as pace

schedule, trend, tiered = pace.sgdr(1, 0, 7), pace.Trend(50), pace.Tiered()
controller = pace.Controller(schedule)
number, numpy_number, text = 12_345.5, np.float32(1), "x" * 100
watched = [schedule, trend, tiered, controller, number, numpy_number, text, pace.Schedule]

def call(times):
    for _ in range(times):
        schedule(number), trend.update(number), controller.advance(number)
        controller.rate, controller.step, controller.stopped
    for _ in range(times // 100):
        schedule(step=numpy_number), schedule(schedule)
        tiered.update(numpy_number, rate=number), controller.advance(loss=None)
        for method in schedule, trend.update, controller.advance:
            with contextlib.suppress(TypeError):
                method(text)

def reference_counts():
    return np.array([sys.getrefcount(value) for value in [*watched, None, True, False]])

call(1000)
references = reference_counts()
blocks = sys.getallocatedblocks()
call(10**7)
print(sys.getallocatedblocks() - blocks, np.abs(reference_counts() - references).max())
"""


def test_the_call_slots_leak_nothing_over_ten_million_calls():
    blocks, references = map(int, run_python("-c", GROWTH_OVER_CALLS).split())
    assert blocks < 100
    assert references < 100


DIGEST = """
import hashlib, numpy as np, paceline as pace
rng, digest = np.random.default_rng(0), hashlib.sha256()
knots = np.c_[np.sort(rng.random(300)) * 1e5, rng.random(300) + 0.1]
schedules = [pace.piecewise(knots, s) for s in ("hold", "linear", "cosine", "geometric", "sqrt")]
schedules += [pace.sgdr(1, 0, 7.5, growth=g) for g in (1, 1.001, 2)]
schedules += [pace.rex(1, 0, 1e5, warmup=9)]
for s in schedules:
    for steps in np.arange(100_003), np.sort(rng.random(100_003)) * 1e5:
        digest.update(s(steps).tobytes())
for values in rng.standard_normal((300, 200)) - np.linspace(0, 0.3, 200):
    digest.update(bytes([pace.count_steps_without_decrease_robust(values)]))
print(pace._core.instruction_set(), digest.hexdigest())
"""


def test_the_vector_and_the_portable_paths_give_the_same_bits():
    settings = {}, {"PACELINE_NO_AVX512": "1"}, {"PACELINE_PORTABLE": "1"}
    names, digests = zip(
        *(run_python("-c", DIGEST, env=each).split() for each in settings), strict=True
    )
    if (cpu := Path("/proc/cpuinfo")).exists():
        narrow = "avx2" if " avx2" in cpu.read_text() else "portable"
        assert names == ("avx512" if " avx512vl" in cpu.read_text() else narrow, narrow, "portable")
    assert len(set(digests)) == 1
