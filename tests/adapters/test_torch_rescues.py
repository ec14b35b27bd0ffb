"""Resumes and rollbacks on two ranks, and snapshots under a limit on memory."""

import time
from pathlib import Path

import pytest
import torch
from ranks import agreed_by
from support import run_python

import paceline as pace
from paceline._state import memory, store
from paceline.torch import Scheduler


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    return agreed_by("rescues.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("way", ["dcp", "safe_to_save"])
def test_a_resume_in_mid_period_is_exact_where_all_ranks_take_part_in_the_save(agreed, way):
    assert agreed[way] == list(range(24))


def test_so_it_is_under_transformers_and_lightning(agreed):
    assert agreed["trainers"] == [list(range(12)), list(range(6)) * 2]


def test_a_process_group_that_starts_late_and_ends_early_is_followed(agreed):
    assert agreed["late group"] == [7] + [1.5] * 40 + [9] * 4


@pytest.mark.parametrize("kind", ["FSDP2", "FSDP1", "FSDP1 with its own weights", "ZeRO"])
def test_a_rollback_straight_after_a_validation_restores_every_shard(agreed, kind):
    assert agreed[kind] is True


@pytest.mark.parametrize(
    "kind", ["DDP", "FSDP2", "FSDP2, unfused", "FSDP1", "FSDP1 with its own weights"]
)
def test_an_update_that_is_not_finite_on_one_rank_is_dropped_on_all(agreed, kind):
    assert agreed[f"drops under {kind}"] == [True, 2]


def test_the_ranks_hold_a_trial_together(agreed):
    saves = [True, False, True]
    assert agreed["trials"] == [[["shift"], -0.25, saves], [["rollback"], 0, saves]]


def test_they_do_so_before_a_deadline_stops_them(agreed):
    outcomes = [[["shift", "stop"], -0.25, True], [["rollback", "stop"], 0, True]]
    assert agreed["trials at a deadline"] == outcomes


def test_no_rank_stops_for_a_score_whose_cause_is_in_one_ranks_late_losses(agreed):
    assert agreed["an early score"] == ["rollback"]


def test_lightning_saves_sound_weights_inside_an_except_block_and_after_an_exception(agreed):
    assert agreed["Lightning's saves"] == [-6, -6]  # After two updates at a rate of 3.


def test_every_rank_gets_the_same_answer_from_safe_to_save(agreed):
    assert agreed["one rank's NaN"] == [True, False, True]


def test_the_ranks_of_a_host_share_its_memory_whatever_launched_them(agreed):
    assert agreed["share of memory"] == 0.5


def test_under_a_cap_on_memory_fewer_snapshots_are_kept_and_the_job_goes_on():
    assert run_python(Path(__file__).parent / "jobs" / "capped.py") == "rollback True\n"


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "8000", "job/memory.stat": "anon 6000\nfile 900"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "3000"}),
    ],
)
def test_a_cgroups_limit_or_its_parents_bounds_them(line, files, tmp_path, monkeypatch):
    for name, text in {"self/cgroup": line, "job/step/memory.max": "max", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.snapshot_budget(None, 0) == 1500


def guarded(size, **options):
    model = torch.nn.Linear(size, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    return Scheduler(optimizer, rules="Rule(NonFinite(), Rollback())", model=model, **options)


def test_a_model_with_no_room_for_one_snapshot_is_refused_before_its_first_update():
    scheduler = guarded(1000, snapshots=pace.Snapshots(max_bytes=3999))
    with pytest.raises(ValueError, match=r"Rollback cannot work.*use Stop\(\)"):
        scheduler.optimizer.step()


@pytest.mark.parametrize(("total", "back_to"), [(100, 39), (512, 32), (None, 32)])
def test_a_short_run_has_closer_snapshots(total, back_to):
    scheduler = guarded(10, total=total)
    for _ in range(45):
        scheduler.step(1.0)
    scheduler.optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))
    scheduler.step(float("nan"))
    assert scheduler._session._guard._context.latest_restoration.back_to == back_to


@pytest.mark.parametrize(
    ("size", "expected"), [(10, [0, 8, 16, 32, *range(64, 1025, 64)]), (10**6, [0, 512, 1024])]
)
def test_by_default_copying_takes_about_a_hundredth_of_the_run(size, expected, monkeypatch):
    scheduler = guarded(size)
    # An update takes 0.1 ms, and a copy of 4 MB 0.4 ms: one in 400, or the next power of two.
    clock = type(time)("time")
    clock.monotonic = lambda: 1e-4 * scheduler.last_epoch
    monkeypatch.setattr(store, "time", clock)
    taken = set()
    for _ in range(1024):
        scheduler.step(1.0)
        taken |= {each.updates for each in scheduler._session._guard._store.kept}
    assert sorted(taken) == expected
