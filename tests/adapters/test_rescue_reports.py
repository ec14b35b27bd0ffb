"""What the report says of real runs, at each moment after the guard has rescued them."""

import json

import lightning_support
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from transformers import Trainer, TrainerCallback, TrainingArguments

import paceline.lightning
import paceline.torch
import paceline.transformers
from paceline.logs import read, report

GUARD = "Rule(Divergence(), Rollback())"


class Regression(torch.nn.Linear):
    """At a rate of 0.002 its loss falls slowly from 9 towards 1."""

    def __init__(self):
        super().__init__(8, 1, bias=False)
        self.weight.data.zero_()

    def forward(self, labels=None):
        x = torch.randn(256, 8)
        return {"loss": (super().forward(x)[:, 0] - x.sum(1)).square().mean() + 1}


def assert_is_healthy(found):
    assert (found.verdict, found.lost_best) == ("falling", None)
    assert 1 < found.last_value < 9 and -8 < found.pace.change < 0


@pytest.mark.parametrize("harm", [10.0, float("nan")])
def test_each_checkpoint_of_transformers_reports_a_healthy_run(tmp_path, harm):
    class Harm(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 141:
                model.weight.data.fill_(harm)

    options = {"optim": "sgd", "learning_rate": 0.002, "lr_scheduler_type": "constant"}
    options |= {"max_steps": 220, "logging_steps": 5, "save_steps": 10, "max_grad_norm": 1e9}
    arguments = TrainingArguments(str(tmp_path), report_to="none", use_cpu=True, **options)
    callback = paceline.transformers.Scheduler(rules=GUARD)
    data = [{"labels": 0.0}] * 2000
    Trainer(Regression(), arguments, train_dataset=data, callbacks=[Harm(), callback]).train()

    [rollback] = [event.step for event in callback.controller.events if event.kind == "rollback"]
    assert rollback < 200
    for path in tmp_path.glob("checkpoint-*/trainer_state.json"):
        if json.loads(path.read_text())["global_step"] >= rollback:
            found = report(read(path))
            assert [(event.step, event.kind) for event in found.events] == [(rollback, "rollback")]
            assert_is_healthy(found)


def print_a_loop(caplog, harms, rules=GUARD, joined_at=0, by=1):
    """Return its events, and the lines that it prints. `harms` has new weights, by update."""
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    scheduler = paceline.torch.Scheduler(optimizer, rules=rules, model=model)
    scheduler.last_epoch = joined_at
    lines = []
    for update in range(1, 221):
        if update in harms:
            model.weight.data.fill_(harms[update])
        optimizer.zero_grad()
        loss = model()["loss"]
        loss.backward()
        optimizer.step()
        scheduler.step(loss, by=by)
        lines += 2 * caplog.messages  # As two ranks would print them.
        caplog.clear()
        lines.append(f"step {scheduler.last_epoch}: loss {loss.item():.4f}")
        if scheduler.stopped:
            break
    return scheduler.controller.events, lines


def report_on(folder, lines):
    (folder / "train.log").write_text("\n".join(lines) + "\n")
    return report(read(folder / "train.log"))


@pytest.mark.parametrize("harm", [10.0, float("nan")])
@pytest.mark.parametrize("options", [{}, {"joined_at": 5000}, {"by": 256}])
def test_a_loops_printed_rollback_is_read(tmp_path, caplog, harm, options):
    events, lines = print_a_loop(caplog, {148: harm}, **options)
    [rollback] = [event.step for event in events if event.kind == "rollback"]
    first = next(n for n, line in enumerate(lines) if line.startswith(f"step {rollback}: loss"))
    for last in first, first + 3, len(lines):
        found = report_on(tmp_path, lines[: last + 1])
        assert [(event.step, event.kind) for event in found.events] == [(rollback, "rollback")]
        assert_is_healthy(found)


def test_a_loop_that_the_guard_gave_up_on_has_diverged(tmp_path, caplog):
    rules = "Rule(Divergence(), Rollback(limit=1))"
    with pytest.warns(UserWarning, match="is used up"):
        _, lines = print_a_loop(caplog, dict.fromkeys([100, 150], float("nan")), rules)
    found = report_on(tmp_path, [line for line in lines if "loss nan" not in line])
    assert [event.kind for event in found.events] == ["rollback", "stop"]
    assert (found.verdict, found.guard) == ("diverged", None)


def test_lightning_logs_a_decision_at_its_own_step_with_two_optimizers(tmp_path):
    class Two(lightning_support.Probe):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.other = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                optimizer.step()
            self.log("loss", batch.mean())
            return batch.mean()

        def configure_optimizers(self):
            return [torch.optim.SGD([weight], lr=1.0) for weight in self.parameters()]

    callback = paceline.lightning.Scheduler(rules="Rule(Patience(20), Cut(0.5))")
    logger = CSVLogger(tmp_path)
    lightning_support.fit(
        callback, [1.0] * 30, tmp_path, model=Two(), logger=logger, log_every_n_steps=1
    )
    log = read(logger.log_dir)
    assert log.series("loss")[0].tolist() == list(range(30))
    assert log.series("paceline/cut")[0].tolist() == [21]
