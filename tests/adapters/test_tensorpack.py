import inspect

import pytest
from pytest import approx
from support import ROOT, run_python
from tensorpack import ModelSaver, PeriodicTrigger
from tensorpack.callbacks import param as theirs
from tensorpack.utils import logger
from tensorpack_support import Metric, train

import paceline as pace
import paceline.tensorpack as ours
from paceline.tensorpack import Scheduler

HALVING = 0.1 * 0.5**pace.step


@pytest.fixture(autouse=True)
def log_folder(tmp_path):
    logger.set_logger_dir(str(tmp_path), "k")


@pytest.mark.parametrize(
    "param", [lambda: "learning_rate", lambda: ours.GraphVarParam("learning_rate")]
)
def test_each_update_uses_the_plans_rate_and_gives_its_own_loss(param):
    plan = pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    rates = train(lambda: [Scheduler(param(), plan, loss="cost")], losses=[1, 3, 8], epochs=2)
    assert rates == approx(HALVING(range(6)))
    assert [event.value for event in plan.events] == [1, 3, 8] * 2


def test_by_epoch_an_attribute_is_set_and_rules_get_the_mean():
    plan, seen = pace.Controller(HALVING, pace.Rule(pace.LastK(1))), []

    class Target:
        value = property(None, lambda _, value: seen.append(value))

    param = ours.ObjAttrParam(Target(), "value")
    train(lambda: [Scheduler(param, plan, unit="epoch", loss="cost:0")], losses=[1, 3], epochs=2)
    assert (seen, [event.value for event in plan.events]) == ([0.1, 0.05, 0.025], [2, 2])


@pytest.mark.parametrize("order", [1, -1])
def test_monitored_metrics_cut_and_stop_whichever_callback_is_first(order):
    cut = pace.Cut(0.5, floor=0.05, stop_at_floor=True)
    plan = pace.Controller(0.1, *(pace.Rule(pace.Patience(1), cut, metric=m) for m in ("val", "x")))
    with pytest.warns(UserWarning, match="'x', which the trainer does not log. It logs: val"):
        rates = train(
            lambda: [Metric("val", [1] * 9), Scheduler("learning_rate", plan)][::order], epochs=9
        )
    assert rates == approx([0.1] * 6 + [0.05] * 3)


def test_a_control_file_stops_training_mid_epoch(tmp_path):
    (tmp_path / "orders").write_text("anneal: 2\n")
    rates = train(lambda: [Scheduler("learning_rate", 0.1, control_file=tmp_path / "orders")])
    assert rates == approx([0.1, 0.05])


@pytest.mark.parametrize("order", [1, -1])
def test_it_resumes_with_the_checkpoint_wherever_the_saver_stands(tmp_path, order):
    plans = []

    def callbacks():
        on_loss, on_metric = pace.Trend(5), pace.Patience(3)
        rules = pace.Rule(on_loss, pace.Cut(0.9)), pace.Rule(on_metric, pace.Cut(0.5), metric="val")
        plans.append(pace.Controller(pace.linear(1, 0.5, 24), *rules))
        saver = PeriodicTrigger(ModelSaver(), every_k_epochs=3)
        return [
            Metric("val", [1] * 8),
            *[saver, Scheduler("learning_rate", plans[-1], loss="cost")][::order],
        ]

    unbroken = train(callbacks, epochs=8)
    assert train(callbacks, epochs=8, start=4, checkpoint=str(tmp_path / "model-9")) == unbroken[9:]
    assert plans[0].state_dict() == plans[1].state_dict()


def test_rules_on_the_loss_need_its_name():
    with pytest.raises(ValueError, match="loss="):
        Scheduler("learning_rate", pace.Controller(1, pace.Rule(pace.Trend(5))))


def test_the_setters_keep_tensorpacks_names_and_signatures():
    for name in theirs.__all__:
        signatures = [inspect.signature(getattr(module, name)) for module in (ours, theirs)]
        described = [[(p.name, p.default) for p in s.parameters.values()] for s in signatures]
        assert described[0] == described[1]


@pytest.mark.parametrize("start", [1, 2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interp": "linear"},
        {"step_based": True},
        {"step_based": True, "interp": "linear"},
        {"set_at_beginning": False},
    ],
)
def test_a_scheduled_setter_equals_the_original_beside_another_setter(options, start):
    def run(module):
        knots = [(7, 0.25), (1, 0.5), (4, 0.1), (4, 0.3)]
        return train(
            lambda: [
                module.HyperParamSetterWithFunc("learning_rate", lambda epoch, old: old * 0.9),
                module.ScheduledHyperParamSetter("learning_rate", knots, **options),
            ],
            epochs=9,
            start=start,
        )

    assert run(ours) == approx(run(theirs), rel=1e-12)


@pytest.mark.parametrize("interp", [None, "linear"])
def test_a_scheduled_zero_is_kept_on_resuming(interp):
    def run(module):
        setter = module.ScheduledHyperParamSetter(
            "learning_rate", [(0, 0.1), (10, 0)], interp, True
        )
        return train(lambda: [setter], epochs=6, start=6, rate=0.1)

    assert run(ours) == [0, 0, 0] != run(theirs)


def test_a_monitor_setter_acts_on_a_plateau():
    setter = ours.StatMonitorParamSetter("learning_rate", "val", lambda old: old / 2, 0, 2)
    rates = train(lambda: [Metric("val", [3, 2, 2, 1]), setter], losses=[1], epochs=4)
    assert rates == approx([1, 1, 1, 0.5])


def test_a_human_setter_equals_the_original(tmp_path):
    texts = ["other:3", "learning_rate:0.5\nother:3", "learning_rate:", None, "learning_rate:0.25"]

    class Editor(Metric):
        def _trigger_epoch(self):
            (tmp_path / "hyper.txt").unlink(missing_ok=True)
            if text := self.values[(self.epoch_num - 1) % len(texts)]:
                (tmp_path / "hyper.txt").write_text(text + "\n")

    def run(module):
        (tmp_path / "hyper.txt").unlink(missing_ok=True)
        setter = module.HumanHyperParamSetter("learning_rate")
        return train(lambda: [Editor("", texts), setter], losses=[1], epochs=6)

    with pytest.warns(UserWarning, match="line 1"):
        assert run(ours) == run(theirs) == [1, 1, 0.5, 0.5, 0.5, 0.25]


def test_the_example_scales_the_rate_for_its_batch(tmp_path):
    printed = run_python(ROOT / "examples" / "tensorpack_steps.py", 512, cwd=tmp_path)
    assert "The rate went from 0.2 to 0.002" in printed
