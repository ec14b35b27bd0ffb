"""No finished trial is lost. The peer of a resumed search is one that was never interrupted."""

import codecs
import math
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
from support import ROOT, posix_only, python_path_with, run_python
from tuning_support import LastFirst, bowl, bowls, regression

import paceline as pace

tune = partial(pace.tune, total=4000, progress=False)


class Counted:
    """A bowl that is ruined at high rates. It raises `error` in place of its trial `fails_at`."""

    def __init__(self, fails_at=None, error=KeyError):
        self.finished = 0
        self._fails_at = fails_at
        self._error = error

    def __call__(self, plan):
        if self.finished == self._fails_at:
            raise self._error
        self.finished += 1
        return bowl(0.002, 4000, plan) if plan.schedule(plan.total // 2) < 0.008 else math.inf


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "new folder" / "tune.jsonl"


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_an_error_in_any_trial_carries_the_table_and_a_resume_repeats_none(error, tmp_path):
    unbroken = tune(Counted())
    assert math.inf in [trial.score for trial in unbroken.trials]
    for count in range(1, len(unbroken.trials)):
        journal = tmp_path / f"{count}.jsonl"
        with pytest.raises(error) as caught:
            tune(Counted(count, error), journal=journal)
        (note,) = caught.value.__notes__
        rows = note.splitlines()[2:]
        assert len(rows) == count and set(rows) < set(str(unbroken).splitlines())
        train = Counted()
        assert str(tune(train, journal=journal)) == str(unbroken)
        assert train.finished == len(unbroken.trials) - count


def test_a_journal_that_is_cut_at_any_byte_resumes(journal, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It would take most of the time.
    unbroken = tune(Counted(), journal=journal)
    whole = journal.read_bytes()
    second_trials_end = len(b"".join(whole.splitlines(keepends=True)[:3]))
    for length in [*range(second_trials_end + 2), *range(len(whole) - 3, len(whole) + 1)]:
        padding = bytes(length % 2 * 7)  # A power cut may leave zeros after the last byte.
        journal.write_bytes(whole[:length] + padding)
        assert tune(Counted(), journal=journal).trials == unbroken.trials
        assert journal.read_bytes() == whole


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: codecs.BOM_UTF8 + content,
        lambda content: content.replace(b"\n", b"\n\n"),
        lambda content: content.rstrip(),
    ],
)
def test_a_journal_that_an_editor_has_saved_reads_as_it_did(edit, journal):
    unbroken = tune(Counted(), journal=journal)
    journal.write_bytes(edit(journal.read_bytes()))
    assert str(tune(Counted(fails_at=0), journal=journal)) == str(unbroken)


@pytest.mark.parametrize(
    "change",
    [{"total": 5000}, {"start": 0.01}, {"start": {"lr": 1e-3}}, {"budget": 2}, {"mode": "max"}],
)
def test_other_settings_are_refused_and_the_journal_is_left_as_it_was(change, journal):
    tune(Counted(), journal=journal)
    journal.write_bytes(journal.read_bytes()[:-9])
    before = journal.read_bytes()
    with pytest.raises(ValueError, match=f"a search whose {next(iter(change))} was"):
        tune(Counted(), journal=journal, **change)
    assert journal.read_bytes() == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: b"my notes", "is no journal"),
        (lambda content: b'{"step": 1, "loss": 2}\n{"st', "is no journal"),
        (lambda content: content.decode().encode("utf-16"), "is no journal"),
        (lambda content: b"[" * 100_000 + b"\n", "is no journal"),
        (lambda content: content.replace(b'"version": 4', b'"version": 99'), "a later release"),
        (lambda content: content.replace(b'"spent": 125', b'"spent": "x"', 1), "line 2 is damaged"),
        (lambda content: content.replace(b"[0.001]", b"[0.001", 1), "line 2 is damaged"),
    ],
)
def test_a_file_that_is_no_sound_journal_is_refused_and_left_as_it_was(edit, message, journal):
    tune(Counted(), journal=journal)
    content = edit(journal.read_bytes())
    journal.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tune(Counted(), journal=journal)
    assert journal.read_bytes() == content


@posix_only
def test_a_search_that_is_killed_in_its_last_trial_resumes(journal):
    code = """
import os, signal, sys
import paceline as pace
from tuning_support import regression

def train(plan):
    calls.append(plan)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    regression(plan)

calls = []
if os.fork() == 0:
    pace.tune(train, 4000, journal=sys.argv[1])
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    unbroken = tune(regression)
    count = len(unbroken.trials)
    environment = {"PYTHONPATH": python_path_with(ROOT / "tests")}
    assert run_python("-c", code, journal, str(count), env=environment).split() == ["-9"]
    assert len(journal.read_text().splitlines()) == count
    assert str(tune(regression, journal=journal)) == str(unbroken)


@pytest.mark.parametrize("name", ["processes", "last first"])
def test_any_executor_writes_a_journal_that_a_search_without_one_reads(name, journal):
    start = {"muon": 0.02, "adamw": 3e-4}
    train = partial(bowls, {"muon": 0.01, "adamw": 0.004}, dict.fromkeys(start, 1), 4000)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context) if name == "processes" else LastFirst() as executor:
        tuning = tune(train, start=start, executor=executor, journal=journal)
    assert len(journal.read_text().splitlines()) == 1 + len(tuning.trials)
    assert str(tune(lambda plan, **rates: 1 / 0, start=start, journal=journal)) == str(tuning)


def test_a_trial_is_kept_while_an_earlier_one_of_its_round_still_runs(journal):
    is_first = threading.Lock()

    def train(plan):
        if not is_first.acquire(blocking=False):
            return bowl(0.002, 4000, plan)
        deadline = time.monotonic() + 30
        while len(journal.read_text().splitlines()) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyError(len(journal.read_text().splitlines()))

    with ThreadPoolExecutor(2) as executor, pytest.raises(KeyError) as caught:
        tune(train, executor=executor, journal=journal)
    assert caught.value.args == (3,)


def test_each_score_is_shown_before_the_next_trial_starts(capsys):
    shown = []

    def train(plan):
        shown.append(capsys.readouterr().err)
        return bowl(0.002, 4000, plan)

    *trials, _ = tune(train, progress=True).trials
    for trial, text in zip(trials, shown[1:], strict=True):
        assert f"{trial.steps} steps at rate={trial.rate:g}: {trial.score:#.5g}\n" in text
