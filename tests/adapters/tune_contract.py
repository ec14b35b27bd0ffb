"""What the `tune` of every trainer must do. The peer of a tuned run is an untuned one.

Each trainer's tests derive a class from `TuneContract`, and give it a kind of `Job`.
"""

import abc

import pytest
from ranks import agreed_by
from trials_support import files_in

import paceline as pace

GUARD = "Rule(Divergence(), Rollback())"
WARNINGS_AS_ERRORS = "error:(tune. the trials|A rule|Something else|learning_rate=)"


class Job(abc.ABC):
    """A model, its data and its trainer. Two that are built alike train alike."""

    Scheduler: type

    @abc.abstractmethod
    def tune(self, **options):
        """The trainer's `tune`."""

    @abc.abstractmethod
    def train(self, *callbacks):
        """Train with these callbacks as well, and return all that shows of the run."""

    @abc.abstractmethod
    def set_rate(self, rate):
        """As docs/tune.md says, for a trainer that keeps its own schedule."""

    @abc.abstractmethod
    def callbacks(self):
        """A new list of those that the trainer has now."""


class TuneContract(abc.ABC):
    pytestmark = pytest.mark.filterwarnings(WARNINGS_AS_ERRORS)
    least_cost = 0.3  # Of the budget of one run.

    @abc.abstractmethod
    def job(self, folder, set_up=None):
        """`set_up` is a value of the class's fixture of that name."""

    @abc.abstractmethod
    def busy_job(self, folder, **options):
        """With checkpoints, logs, an early stop, and a Scheduler that is given these options."""

    @abc.abstractmethod
    def saving_job(self, folder):
        """With no Scheduler. It saves often, and keeps only its latest checkpoints."""

    @abc.abstractmethod
    def failing_job(self, folder, error, in_training):
        """It raises `error` once, in a trial's training or else in its evaluation."""

    def test_the_run_that_follows_equals_an_untuned_one(self, set_up, tmp_path, capsys):
        job = self.job(tmp_path, set_up)
        capsys.readouterr()
        tuning = job.tune()
        assert capsys.readouterr().out == ""
        tuned = job.train(job.Scheduler(tuning.plan))
        assert tuned == self.job(tmp_path, set_up).train(job.Scheduler(tuning.plan))
        assert 0.003 < tuning.rate < 1
        assert self.least_cost < tuning.cost <= 1

    def test_callbacks_loggers_checkpoints_and_a_control_file_see_only_the_run(self, tmp_path):
        events = []

        def busy_job(name):
            folder = tmp_path / name
            folder.mkdir()
            (folder / "orders").write_text("scale: 0.5\n")
            return self.busy_job(folder, control_file=folder / "orders", on_event=events.append)

        job = busy_job("tuned")
        before = files_in(tmp_path), job.callbacks()
        rate = job.tune().rate
        assert (files_in(tmp_path), job.callbacks()) == before
        assert events == []
        job.set_rate(rate)
        tuned = job.train()
        peer = busy_job("peer")
        peer.set_rate(rate)
        assert tuned == peer.train()
        assert [event.kind for event in events] == ["scale", "scale"]

    @pytest.mark.parametrize(
        ("error", "in_training"), [(KeyError, False), (KeyboardInterrupt, True)]
    )
    def test_an_error_or_ctrl_c_leaves_all_as_it_was(self, error, in_training, tmp_path):
        job = self.failing_job(tmp_path, error, in_training)
        with pytest.raises(error):
            job.tune()
        assert job.train() == self.failing_job(tmp_path, None, in_training).train()

    def test_a_journal_keeps_the_trials_and_the_run_after_its_replay_is_the_same(self, tmp_path):
        journal = tmp_path / "tune.jsonl"
        job = self.job(tmp_path)
        tuning = job.tune(journal=journal)
        run = job.train(job.Scheduler(tuning.plan))
        lines = journal.read_text().splitlines(keepends=True)
        journal.write_text("".join(lines[:-1]) + lines[-1][:20])
        resumed_job = self.job(tmp_path)
        resumed = resumed_job.tune(journal=journal)
        assert (str(resumed), journal.read_text()) == (str(tuning), "".join(lines))
        assert resumed_job.train(job.Scheduler(resumed.plan)) == run
        with pytest.raises(ValueError, match="a search whose metric was null"):
            self.job(tmp_path).tune(journal=journal, metric="loss")

    def test_a_trainer_that_train_builds_saves_and_deletes_nothing_in_a_trial(self, tmp_path):
        def train(plan):
            job = self.saving_job(tmp_path)
            job.train(job.Scheduler(plan, rules=GUARD))
            raise KeyError  # One trial will do.

        def contents():
            return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

        with pytest.raises(KeyError):
            train(0.01)
        before = contents()
        with pytest.raises(KeyError):
            pace.tune(train, 400, progress=False)
        assert contents() == before
        assert len(before) > 0

    def test_a_second_scheduler_beside_a_guard_is_refused(self, tmp_path):
        job = self.job(tmp_path)
        with pytest.raises(ValueError, match=r"more than one.*Scheduler\(plan, rules="):
            job.train(job.Scheduler(rules=GUARD), job.Scheduler(0.1))


class TorchTuneContract(TuneContract):
    """For the trainers that also run under DDP."""

    framework: str

    def test_two_ranks_agree_and_only_the_first_shows_a_bar(self, tmp_path):
        is_equal, rate, trials = agreed_by("tune_trainers.py", tmp_path, self.framework)
        assert is_equal and 0.003 < rate < 1 and len(trials) > 3
        assert len((tmp_path / "tune.jsonl").read_text().splitlines()) == 1 + len(trials)
        logs = [(tmp_path / f"{rank}.log").read_text() for rank in (0, 1)]
        assert ["Tuning" in log for log in logs] == [True, False]


def failing_once(error, in_training, at_call):
    """A function of a model and its labels, which raises at that call in that mode."""
    calls = []

    def fail(model, labels):
        if model.training == in_training:
            calls.append(labels)
            if error is not None and len(calls) == at_call:
                raise error

    return fail
