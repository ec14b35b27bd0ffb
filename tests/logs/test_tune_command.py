"""`paceline tune`, on real child processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import posix_only

from paceline.cli._commands import paceline

pytestmark = posix_only  # test_cli.py has what the command says on Windows.

# `score` is a parabola in the log of the rate, whose bottom is at 0.002 for 4,000 steps.
OPENING = """\
import math, os, sys, time
rate, steps = float(sys.argv[1]), int(sys.argv[2])
score = 1 + math.log(rate / (0.002 * (steps / 4000) ** -0.25)) ** 2
def losses(last):
    for i in range(11):
        print(f"step {i * steps // 10}: loss {last if i > 8 else 50 - i}")
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments_for(body, *options, more=()):
    Path("train.py").write_text(OPENING + body)
    command = [sys.executable, "-S", "train.py", "{lr}", "{steps}", *more]
    return ["tune", "--total", "4000", *options, "--", *command]


def run(arguments, status=0):
    runner = CliRunner()
    runner.mix_stderr = False  # For click 8.1.
    result = runner.invoke(paceline, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def found(body, *options, more=()):
    return json.loads(run(arguments_for(body, "--json", *options, more=more)).stdout)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("losses(score)", []),
        ("print('val loss', score)", []),
        ("losses(rate); print('val loss', score, file=sys.stderr)", []),
        ("losses(rate); print('val_acc', 1 / math.e - score / 1000)", []),
        ("print('step 0: val loss 9'); losses(score)", []),
        ("print('step 0: loss 9'); print('val loss', score)", []),
        ("for i in range(0, steps, 50): print(f'step {i}: loss', score)", []),
        ("losses(score); print('val loss', rate)", ["--metric", "LOSS"]),
        ("print('gain:', -score)", ["--metric", "gain", "--mode", "max"]),
        ("print('1 |', score)", ["--pattern", r"(?P<step>\d+) \| (?P<loss>\S+)"]),
    ],
)
def test_it_finds_the_best_rate_from_what_the_command_prints(body, options):
    facts = found(body, *options)
    assert facts["rate"] == pytest.approx(0.002, rel=0.01)
    assert list(facts) == ["rate", "plan", "trials", "cost"]
    assert facts["cost"] == sum(trial["steps"] for trial in facts["trials"]) / 4000 <= 1


def test_it_prints_a_table_and_the_command_to_paste_and_draws():
    body = "open('seen', 'a').write(repr(sys.argv[1:]) + '\\n'); losses(score)"
    odd = ["--warmup={warmup}", '{"a": 1}', "$(touch x); `y`", "--window", "5", "10"]
    printed = run(arguments_for(body, "--start", "1e-5", "-o", "t.png", more=odd)).stdout
    first = Path("seen").read_text().splitlines()[0]
    assert first == repr(["0.00001", "125", "--warmup=19", *odd[1:]])
    assert 'plan = "linear(0.002, 0, total, warmup=0.05 * total)"' in printed
    assert shlex.split(printed.splitlines()[-1])[3:] == ["0.002", "4000", "--warmup=200", *odd[1:]]
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(os.listdir()) == ["seen", "t.png", "train.py"]


def test_jobs_run_side_by_side_and_never_share_a_slot():
    body = """
slot = os.environ["PACELINE_SLOT"]
assert slot == sys.argv[3]
os.mkdir("held-" + slot)
open("seen-" + slot, "w").close()
while not os.path.exists("seen-0") or not os.path.exists("seen-1"):
    time.sleep(0.01)
os.rmdir("held-" + slot)
losses(score)
"""
    assert found(body, "--jobs", "2", more=["{slot}"]) == found("losses(score)")
    assert sorted(os.listdir()) == ["seen-0", "seen-1", "train.py"]


@pytest.mark.parametrize(
    "ruin",
    [
        "for i in range(6): print(f'step {i}: loss nan')\n    time.sleep(600)",
        "losses('nan'); 1 / 0",
    ],
)
def test_a_trial_that_turns_nan_is_a_bad_score_whether_it_hangs_or_fails(ruin):
    facts = found(f"if rate > 0.05:\n    {ruin}\nlosses(score)", "--start", "0.016")
    assert [trial["rate"] for trial in facts["trials"] if trial["score"] is None] == [0.064]
    assert facts["rate"] == pytest.approx(0.002, rel=0.01)


def test_named_rates_each_have_a_placeholder():
    body = "losses(score + math.log(float(sys.argv[3]) / (0.05 * (steps / 4000) ** -0.25)) ** 2)"
    arguments = arguments_for(
        body, "--start", "adamw=3e-4", "--start", "muon=0.02", more=["{muon}"]
    )
    assert "not clear which of them {lr} is" in run([*arguments, "{adamw}"], status=2).stderr
    arguments[arguments.index("{lr}")] = "{adamw}"
    printed = run(arguments).stdout
    adamw, steps, muon = map(float, shlex.split(printed.splitlines()[-1])[3:])
    assert (adamw, steps, muon) == pytest.approx((0.002, 4000, 0.05), rel=0.01)
    facts = json.loads(run(["tune", "--json", *arguments[1:]]).stdout)
    assert (facts["rate"], facts["rates"]) == (muon, {"adamw": adamw, "muon": muon})
    assert facts["trials"][0]["rates"] == {"adamw": 3e-4, "muon": 0.02}


def test_a_failure_shows_the_finished_trials_and_a_journal_goes_on_from_them():
    body = """
assert steps == 125 or os.path.exists("mended")
open("calls", "a").write("+")
losses(rate)
print("val_acc", 1 - score / 1000)
"""
    arguments = arguments_for(body, "--json", "--journal", "tune.jsonl", more=["--token=secret"])
    said = run(arguments, status=2).stderr
    assert "125 steps at rate=0.001: 0.99657\n" in said
    assert "these trials had finished:" in said
    Path("mended").touch()
    resumed = json.loads(run(arguments).stdout)
    assert len(Path("calls").read_text()) == len(resumed["trials"])
    assert resumed == found(body) == json.loads(run(arguments).stdout)
    assert "secret" not in Path("tune.jsonl").read_text()
    assert "a search whose command was" in run([*arguments, "--seed=2"], status=2).stderr


def test_it_warns_of_trials_that_do_not_start_alike():
    body = "print('step 0: loss', rate * 1e6); print(f'step {steps}: loss', score)"
    assert "Warning: the trials do not start alike" in run(arguments_for(body)).stderr


def test_a_command_that_fails_is_shown_with_the_inert_end_of_its_output():
    body = "print(*range(100), sep='\\n'); sys.exit('no \\x1b[2J data')"
    said = run(arguments_for(body), status=2).stderr
    assert "a trial failed, with exit status 1\nThe command: " in said
    assert said.endswith("\n  98\n  99\n  no \\x1b[2J data\n") and "\n  50\n" not in said


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("pass", [], "It printed nothing"),
        ("print('step 1: speed 3, heat 4')", [], "printed no loss"),
        ("losses(score)", ["--metric", "bleu"], "no series 'bleu'"),
        ("print('step 0: val loss 9'); losses(1)", ["--metric", "val loss"], "second half"),
        ("for i in range(30): print(f'step {i}: loss', score)", [], "ends at step 29 of 125"),
        ("print('step 10: loss', score)", [], "ends at step 10 of 125"),
        ("for i in 5, 10: print(f'step {i}: val loss', score)", [], "ends at step 10 of 125"),
        ("1 / 0", ["--start", "fast"], "must be a rate or NAME=RATE"),
        ("1 / 0", ["--start", "1", "--start", "2"], "needs a name"),
        ("1 / 0", ["--start", "lr=1", "--start", "lr=2"], "'lr' is already in use"),
        ("1 / 0", ["--start", "steps=1"], "'steps' is already in use"),
        ("1 / 0", ["--start", "lr=1", "--start", "head=2"], "does not use {head}"),
        ("1 / 0", ["-o", "t.pdf"], "ending must be"),
        ("1 / 0", ["-o", "absent/t.png"], "does not exist"),
        ("1 / 0", ["--pattern", "("], "not a regular expression"),
        ("1 / 0", ["--budget", "0.001"], "too small"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(body, options, message):
    assert message in run(arguments_for(body, *options), status=2).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["touch", "{lr}"], "does not use {steps}"),
        (["touch", "{steps}"], "does not use {lr}"),
        (["./absent", "{lr}", "{steps}"], "No such file"),
    ],
)
def test_a_command_that_cannot_be_a_trial_is_refused(command, message):
    assert message in run(["tune", "--total", "4000", "--", *command], status=2).stderr
    assert os.listdir() == []


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGQUIT", "SIGKILL"])
def test_an_interruption_leaves_no_process_and_no_file_behind(name):
    number = getattr(signal, name)
    Path("temporary").mkdir()
    body = """
import signal
if os.fork() == 0:  # A worker that will not be asked to end.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
open(f"{os.getpid()}.pid", "w").close()
time.sleep(90)
"""
    # A test runner that is started in the background passes SIGINT and SIGQUIT on as ignored.
    code = """
import signal, paceline.cli
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
paceline.cli.main()
"""
    command = [sys.executable, "-c", code, *arguments_for(body, "--jobs", "2")]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": "temporary"}) as job:
        wait_until(lambda: len(list(Path().glob("*.pid"))) == 4)
        job.send_signal(number)
        assert job.wait(60) == (-number if name == "SIGKILL" else 128 + number)
    pids = [path.stem for path in Path().glob("*.pid")]
    wait_until(lambda: not any(map(is_running, pids)))
    wait_until(lambda: os.listdir("temporary") == [])
    assert len(pids) == 4
