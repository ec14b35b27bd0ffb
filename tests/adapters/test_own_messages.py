"""What a real scheduler logs, read back among a run's printed losses."""

import pytest
import torch

from paceline.logs import read, report
from paceline.torch import Scheduler


@pytest.mark.parametrize(
    "before", ["", "WARNING:paceline:", " 57%|#####7    | 172/300 [00:32<00:21]"]
)
def test_pacelines_own_messages_are_no_series(tmp_path, caplog, before):
    caplog.set_level("INFO", "paceline")
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    rules = ["Rule(Divergence(), Rollback(0.5))", "Rule(Patience(40), Cut(0.5))"]
    scheduler = Scheduler(optimizer, 1e-6, rules=rules, model=model, total=300)
    lines = []
    for step in range(1, 301):
        if step in (100, 200):
            model.weight.data.fill_(float("nan"))
        optimizer.zero_grad()
        loss = 0 * model.weight.sum().square() + (3 if step < 250 else 30)
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
        lines += [before + message for message in caplog.messages]
        caplog.clear()
        lines.append(f"step {step}: loss {5 - step / 100:.3f}")
    text = "\n".join(lines) + "\n"
    for words in "rollback (", "nonfinite (", "cut (", "shift (", "dropped in all", "trying":
        assert words in text
    (tmp_path / "train.log").write_text(text)
    log = read(tmp_path / "train.log")
    assert [name for name in log.names if not name.startswith("paceline/")] == ["loss"]
    decisions = [event for event in scheduler.controller.events if event.kind != "nonfinite"]
    assert [event[:2] for event in report(log).events] == [(e.step, e.kind) for e in decisions]
    assert log.series("loss")[0].tolist() == list(range(1, 301))
