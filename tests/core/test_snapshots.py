"""How often snapshots are taken and how many are kept, at sizes that are only pretended."""

import math
import types
import warnings

import pytest
from guard_support import Run, late_or_not

import paceline as pace
from paceline._driver.hooks import snapshot_taker
from paceline._state import memory

GB = 10**9


class TimedRun(Run):
    """Its clock moves only for an update and for a copy. It notes when each snapshot is taken."""

    def __init__(self, monkeypatch, size, *, seconds=0.02, speed=5 * GB, total=None, **options):
        self.now = 0.0
        self.copying = 0.0
        self.taken = []
        self._seconds = seconds
        self._speed = speed
        monkeypatch.setattr(snapshot_taker, "time", types.SimpleNamespace(monotonic=self._clock))
        options.setdefault("snapshots", pace.Snapshots(max_bytes=5 * size))
        super().__init__(total=total, size=size, on_capture=self._note_copy, **options)

    def _clock(self):
        return self.now

    def _note_copy(self):
        self.taken.append(self.trained)
        self.copying += self.host.state.size / self._speed
        self.now += self.host.state.size / self._speed

    def train(self, updates, **options):
        for _ in range(updates):
            self.now += self._seconds
            super().train(1, **options)
        return self

    @property
    def kept(self):
        return [entry.updates for entry in self.session._guard._store.kept]

    def updates_lost_to_nan(self):
        trained = self.trained
        self.harm(math.nan)
        while self.is_harmed:
            self.train(1)
        return trained - self.trained


@pytest.fixture
def machine(monkeypatch):
    """It has 1,000 GB. Set `used` to what the job takes, and `run` to count its snapshots too."""
    machine = types.SimpleNamespace(used=0, run=None)

    def limit():
        held = 0 if machine.run is None else machine.run.session._guard._store.held_bytes
        return memory.Limit(1000 * GB, 1000 * GB - machine.used - held)

    monkeypatch.setattr(memory, "_machine_limit", limit)
    monkeypatch.setattr(memory, "_cgroup_limits", list)
    return machine


# How often.


@late_or_not
@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("total", [80, 400, 2000])
def test_however_costly_a_copy_at_most_an_eighth_is_lost(total, count, sync_every, monkeypatch):
    options = {"total": total, "sync_every": sync_every}
    options["snapshots"] = pace.Snapshots(count, max_bytes=1000 * GB)
    eighth = total // 8
    for start in range(0, total, eighth):
        for onset in start, start + 1, start + eighth - 1:
            run = TimedRun(monkeypatch, 100 * GB, **options).train(onset)
            assert run.updates_lost_to_nan() <= eighth, onset


def test_where_copies_are_cheap_at_most_a_sixteenth_is_lost(monkeypatch):
    for onset in range(1, 4000, 97):
        assert TimedRun(monkeypatch, 8, total=4000).train(onset).updates_lost_to_nan() <= 250


def test_a_run_whose_steps_count_tokens_loses_an_eighth_of_its_updates(monkeypatch):
    run = TimedRun(monkeypatch, 100 * GB, total=400 * 4096).train(380, by=4096)
    assert run.kept[-1] == 350


@pytest.mark.parametrize("count", [2, 5])
def test_a_batch_that_grows_does_not_widen_that(count, monkeypatch):
    snapshots = pace.Snapshots(count, max_bytes=1000 * GB)
    run = TimedRun(monkeypatch, 100 * GB, total=150 + 50 * 16, snapshots=snapshots).train(150)
    for updates in range(151, 200):
        latest = run.train(1, by=16).kept[-1]
        tokens_behind = 16 * (updates - max(latest, 150)) + max(150 - latest, 0)
        assert tokens_behind <= 950 / 8


@late_or_not
@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("onset", [105, 120, 124])
def test_the_last_snapshot_before_a_suspected_rise_stays(onset, count, sync_every, monkeypatch):
    def back_to(snapshots):
        run = TimedRun(monkeypatch, 8, snapshots=snapshots, sync_every=sync_every, total=200)
        run.train(onset).harm(1.5).train(200 - onset)
        assert (run.kinds(), run.is_harmed) == (["rollback"], False)
        return run.session._context.latest_restoration.back_to

    assert back_to(pace.Snapshots(count)) == back_to(pace.Snapshots(100))


def test_a_run_that_only_a_deadline_ends_loses_an_eighth(monkeypatch):
    updates = [0]
    deadline = pace.Deadline(400, clock=lambda: updates[0])
    run = TimedRun(monkeypatch, 100 * GB, deadline=deadline)
    for updates[0] in range(1, 381):
        assert updates[0] - run.train(1).kept[-1] <= 50


@pytest.mark.parametrize("first_update_seconds", [0, 60])
@pytest.mark.parametrize("speed", [GB, 5 * GB, 25 * GB])
def test_copying_takes_a_hundredth_of_a_long_run(speed, first_update_seconds, monkeypatch):
    run = TimedRun(monkeypatch, 12 * GB // 10, seconds=0.1, speed=speed, total=10**6)
    run.now += first_update_seconds
    run.train(20_000)
    assert run.copying < 0.01 * 2000
    assert run.kept[-1] > 20_000 - 2048


def test_the_spacing_follows_a_pace_that_changes(monkeypatch):
    run = TimedRun(monkeypatch, GB, seconds=0.001).train(1000)
    assert run.taken == [0, 8]  # One in 10,000 updates would be 1% of the time.
    run._seconds = 1
    assert run.train(1500).taken[-1] > 2300


@pytest.mark.parametrize(("total", "back_to"), [(100, 36), (512, 32), (None, 32)])
def test_a_short_run_has_closer_snapshots(total, back_to, monkeypatch):
    assert TimedRun(monkeypatch, 8, total=total).train(45).updates_lost_to_nan() == 45 - back_to


def test_by_default_three_early_ones_precede_the_regular_ones(monkeypatch):
    assert TimedRun(monkeypatch, 8).train(1024).taken == [0, 8, 16, 32, *range(64, 1025, 64)]


# How many.


def test_with_room_for_under_two_the_plan_is_refused_and_told_what_needs_none():
    advice = r"room for two.*takes 1,000 bytes.*skip_non_finite=True and Rule\(Divergence\(\), Stop"
    with pytest.raises(ValueError, match=advice):
        Run(size=1000, snapshots=pace.Snapshots(max_bytes=1900))


def test_what_the_refusal_names_takes_no_snapshot():
    copies = []
    options = {"skip_non_finite": True, "snapshots": pace.Snapshots(max_bytes=1)}
    run = Run("Rule(Divergence(), Stop())", on_capture=lambda: copies.append(1), **options)
    assert (run.train(50).harm(math.nan).train(10).kinds()[-1], copies) == ("stop", [])


def test_a_state_that_grows_more_than_was_foreseen_is_refused_in_its_first_updates():
    run = Run(size=1000, snapshots=pace.Snapshots(max_bytes=2500))
    run.host.state.size = 1300
    with pytest.raises(ValueError, match=r"room for two.*takes 1,300 bytes"):
        run.train(16)


@pytest.mark.filterwarnings("error:There was no memory")
@pytest.mark.parametrize("max_bytes", [3100, 3500, 4700])
def test_an_old_snapshot_that_is_larger_than_the_new_ones_does_not_block_them(
    max_bytes, monkeypatch
):
    run = TimedRun(monkeypatch, 1500, total=400, snapshots=pace.Snapshots(max_bytes=max_bytes))
    run.host.state.size = 1100
    assert run.train(390).updates_lost_to_nan() <= 50


def test_auto_needs_room_for_only_one():
    run = Run(None, "auto(1000)", size=1000, snapshots=pace.Snapshots(max_bytes=1000))
    assert len(run.session._guard._store.kept) == 1


@pytest.mark.parametrize(("size", "count"), [(30, 5), (100, 3), (200, 2)])
def test_past_the_first_two_they_leave_most_memory_to_the_job(size, count, machine, monkeypatch):
    machine.used = 200 * GB
    machine.run = TimedRun(monkeypatch, size * GB, seconds=10**4, snapshots=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(machine.run.train(500).kept) == count
    assert [f"only {count} of 5" in str(warning.message) for warning in caught] == [True] * (
        count < 5
    )


def test_they_are_given_up_while_memory_is_short_but_two_stay(machine, monkeypatch):
    run = machine.run = TimedRun(monkeypatch, 30 * GB, seconds=10**4, snapshots=None, total=4000)
    assert len(run.train(500).kept) == 5
    machine.used = 935 * GB
    assert len(run.train(64).kept) == 2
    with pytest.warns(UserWarning, match="only 2 of 5"):
        assert run.train(1000).updates_lost_to_nan() <= 500
    machine.used = 0
    assert len(run.train(600).kept) == 5


def test_after_an_allocation_fails_later_snapshots_take_an_old_ones_memory(monkeypatch):
    """As under a limit on pinned memory, which no budget shows."""
    run = TimedRun(monkeypatch, 8, total=2000)
    state = run.host.state
    own_capture = state.capture

    def capture(scope, reuse=None, *arguments, **options):
        if reuse is None and len(run.kept) >= 3:
            raise MemoryError
        return own_capture(scope, reuse, *arguments, **options)

    state.capture = capture
    with pytest.warns(UserWarning, match="no memory|only 3 of 5"):
        assert run.train(1500).updates_lost_to_nan() <= 250


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "8000", "job/memory.stat": "anon 6000\nfile 900"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "3000"}),
    ],
)
def test_a_cgroups_limit_or_its_parents_bounds_them(line, files, tmp_path, monkeypatch):
    for name, text in {"cgroup": line, "job/step/memory.max": "max", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.MemoryBudget(None, None).most_bytes(0) == 1500


def test_this_machine_refuses_a_petabyte_on_any_system():
    with pytest.raises(ValueError, match="room for two"):
        Run(size=10**15, snapshots=None)


def test_a_trial_is_held_though_memory_has_just_run_short(machine, monkeypatch):
    run = machine.run = TimedRun(monkeypatch, 30 * GB, seconds=10**4, snapshots=None).train(500)
    machine.used = 849 * GB
    run.train(11)
    assert (run.train(40, difficulty=2).kinds(), run.trained > 500) == (["shift"], True)


# Branches.


def test_a_branch_that_does_not_fit_is_refused_and_changes_nothing():
    run = Run(size=1000, snapshots=pace.Snapshots(every=4, max_bytes=2900))
    with pytest.warns(UserWarning, match="only 2 of 5"):
        before = list(run.train(20).session._guard._store.kept)
    refusal = r"branch: .*takes 1,000 bytes, and there is room for 900 bytes"
    with pytest.raises(ValueError, match=refusal), run.session.branch(pace.Anneal(3)):
        pass
    assert run.session._guard._store.kept == before


def test_spare_snapshots_make_room_for_a_branch_and_its_own_branch_counts_too():
    run = Run(size=1000, snapshots=pace.Snapshots(every=4, max_bytes=5000)).train(40)
    with run.session.branch(pace.Stop(after=9)) as branch:
        assert len(run.session._guard._store.kept) == 4
        with (
            pytest.raises(ValueError, match="branch: there is no room"),
            branch.branch(pace.Anneal(3)),
        ):
            pass
    assert run.harm(math.nan).train(10).trained >= 36
