"""What users stored must open in every later version. The files in tests/frozen never change.

Each was saved after the first 14 of LOSSES. A new format version adds a folder beside `v1`.
"""

import json
import pickle
import shutil

import guard_support
import hosts
import keras_support
import lightning_support
import pytest
import tensorflow.compat.v1 as tf
import tensorpack_support
import torch
import torch.distributed.checkpoint as dcp
import torch_support
import transformers_support
from strategies import SHAPES
from support import ROOT, rates_of

import paceline as pace
import paceline.jax
import paceline.keras
import paceline.tensorpack
import paceline.torch
from paceline.logs import CsvLog, last_logged, report

FROZEN = ROOT / "tests" / "frozen" / "v1"
V2, V3 = FROZEN.with_name("v2"), FROZEN.with_name("v3")
LOSSES = [float(5 - min(step, 3) + step % 2) for step in range(28)]
SCHEDULE = pace.warmup(pace.sgdr(0.1, 0.01, 40, growth=1.5, peak_decay=0.9), 2, 0.05)

pytestmark = pytest.mark.filterwarnings("error:The (saved plan|run resumes)")


@pytest.fixture(params=[FROZEN, V2, V3], ids=["v1", "v2", "v3"])
def frozen(request):
    return request.param


def plan():
    return pace.Controller(SCHEDULE, pace.Rule(pace.Trend(5), pace.Cut(0.5, floor=1e-3)))


def detectors():
    tiered = pace.Tiered([(0.5, 9, 0)])
    return [
        pace.Trend(5),
        pace.Patience(20, atol=0.1),
        pace.LastK(3, mode="max"),
        tiered,
        pace.NonFinite(2),
    ]


def busy_controller(steps):
    actions = [pace.Cut(0.5, floor=1e-3), pace.Stop(), None, None, pace.Anneal(9, "sqrt")]
    rules = [pace.Rule(*pair, cooldown=2) for pair in zip(detectors(), actions, strict=True)]
    controller = pace.Controller(SCHEDULE, *rules)
    if steps:
        rates_of(controller, [*LOSSES[: steps - 2], float("nan"), float("inf")])
        controller.pin(0.5)
    return controller


def fed_detectors():
    fed = detectors()
    for value in [*LOSSES[:13], float("nan")]:
        for each in fed:
            each.update(value, *[1] * isinstance(each, pace.Tiered))
    return fed


def every_block():
    step = pace.step
    knots = pace.piecewise([(0, 1), (2, 2), (4, 1), (6, 3), (8, 1), (9, 0)], SHAPES)
    cycles = pace.repeat(knots, 9, growth=2, gain=0.5) + pace.sgdr(1, 0, 3, inclusive=True)(
        step // 2
    )
    return pace.chain(
        [(0, cycles), (30, pace.minimum(2**-step, pace.maximum(1 / (1 + step), 0.1) - 1e-5))]
    )


def test_schedule_text():
    assert pace.parse((FROZEN / "schedule.txt").read_text()) == every_block()


def test_controller_and_detector_state(frozen):
    saved, restored, unbroken = (
        json.loads((frozen / "states.json").read_text()),
        busy_controller(0),
        busy_controller(14),
    )
    restored.load_state_dict(saved["controller"])
    assert rates_of(restored, LOSSES) == pytest.approx(rates_of(unbroken, LOSSES))
    assert [event[:3] for event in restored.events] == [event[:3] for event in unbroken.events]
    for fresh, state, fed in zip(detectors(), saved["detectors"], fed_detectors(), strict=True):
        fresh.load_state_dict(state)
        assert fresh.state_dict() == fed.state_dict()


def test_pickles(frozen):
    schedule, controller, fed, event = pickle.loads((frozen / "core.pickle").read_bytes())
    assert (schedule, event[:3]) == (every_block(), busy_controller(14).events[0][:3])
    assert rates_of(controller, LOSSES) == pytest.approx(rates_of(busy_controller(14), LOSSES))
    assert [each.state_dict() for each in fed] == [each.state_dict() for each in fed_detectors()]


def test_torch_state_and_pickle(frozen):
    def build():
        optimizer = torch_support.sgd(0.1, 0.2)
        return optimizer, paceline.torch.Scheduler(optimizer, plan(), sync_every=4)

    expected = torch_support.train(*build(), LOSSES)[14:]
    restored = build()
    for part, state in zip(restored, torch.load(frozen / "torch.pt"), strict=True):
        part.load_state_dict(state)
    for pair in restored, torch.load(frozen / "torch.pickle", weights_only=False):
        assert torch_support.train(*pair, LOSSES[14:]) == pytest.approx(expected)


REST = pytest.approx(rates_of(plan(), LOSSES[:14] * 2)[14:], abs=1e-7)


def test_a_lightning_checkpoint(frozen, tmp_path):
    resume = frozen / "lightning.ckpt"
    assert (
        lightning_support.fit(plan(), LOSSES[:14], tmp_path, resume=resume, max_epochs=2)[0] == REST
    )


def test_a_transformers_checkpoint(frozen, tmp_path):
    resume = str(frozen / "transformers")
    assert (
        transformers_support.train(plan(), LOSSES[:14], tmp_path, resume, num_train_epochs=2)[0]
        == REST
    )


def test_keras_files(frozen):
    model = keras_support.keras.models.load_model(frozen / "callback.keras")
    scheduler = paceline.keras.Scheduler(plan())
    assert keras_support.fit(model, LOSSES[:14], scheduler, initial_epoch=1, epochs=2) == REST
    config = json.loads((FROZEN / "keras-schedule.json").read_text())
    schedule = keras_support.keras.optimizers.schedules.deserialize(config)
    assert (schedule.schedule, schedule.steps) == (SCHEDULE, 100)


def test_a_tensorpack_checkpoint(frozen):
    scheduler = paceline.tensorpack.Scheduler("learning_rate", plan(), loss="cost")
    options = {
        "losses": LOSSES[:14],
        "start": 2,
        "epochs": 2,
        "checkpoint": str(frozen / "model-14"),
    }
    assert tensorpack_support.train(lambda: [scheduler], **options) == REST


def newer_plan():
    """What version 2 added: a search, the untuned detectors, and more actions."""
    rules = "Rule(Plateau(), Anneal(99, to=1e-4)), Rule(Spike(), Rewarm(50)), "
    rules += "Rule(Divergence(), Rollback())"
    return pace.parse_plan(f"auto(4000, {rules}, ceiling=0.5)")


def test_what_version_2_added():
    saved = json.loads((V2 / "newer.json").read_text())
    for name in "searching", "settled":
        controller = newer_plan()
        controller.load_state_dict(saved[name])
        state = controller.state_dict()
        assert list(state) == list(saved[name])
        for key in state.keys() - {"version", "effects", "rules", "search"}:  # Those are migrated.
            assert state[key] == saved[name][key]
        assert controller.rate == saved[name]["rate"] > 0
    assert {"peak", "rewarm", "rollback", "scale"} <= {event.kind for event in controller.events}
    assert repr(pace.parse_plan(saved["text"])) == repr(
        pickle.loads((V2 / "newer.pickle").read_bytes())
    )


@pytest.mark.parametrize("frozen", [V2, V3], ids=["v2", "v3"])
def test_a_distributed_checkpoint_loads_in_place_and_jax_state_loads(frozen):
    optimizer, unbroken = torch_support.sgd(0.1, 0.2), torch_support.sgd(0.1, 0.2)
    scheduler, twin = (
        paceline.torch.Scheduler(o, plan(), sync_every=4) for o in (optimizer, unbroken)
    )
    dcp.load({"scheduler": scheduler}, checkpoint_id=frozen / "dcp", no_dist=True)
    expected = torch_support.train(unbroken, twin, LOSSES)[14:]
    assert torch_support.train(optimizer, scheduler, LOSSES[14:]) == pytest.approx(expected)
    for_jax = paceline.jax.Scheduler(plan(), sync_every=4)
    for_jax.load_state_dict(json.loads((V2 / "newer.json").read_text())["jax"])
    for loss in LOSSES[14:]:
        for_jax.step(loss)
    assert for_jax.controller.events == twin.controller.events


TROUBLED = [2 + 8 / (1 + step) for step in range(100)] + [30.0] * 60 + [2.1] * 40


def guarded_plan():
    rules = (
        "Rule(Spike(), Rewarm(5)), Rule(Divergence(), Rollback()), Rule(Plateau(), Stop(after=9))"
    )
    return pace.parse_plan(f"Controller(0.1, {rules})")


def test_a_run_that_version_3_saved_in_the_middle_of_trouble():
    resumed, unbroken = guarded_plan(), guarded_plan()
    resumed.load_state_dict(json.loads((V3 / "guarded.json").read_text()))
    assert rates_of(resumed, TROUBLED[103:]) == rates_of(unbroken, TROUBLED)[103:]
    assert resumed.events == unbroken.events
    assert "rollback" in [event.kind for event in resumed.events]


def rise_again_and_again(run, updates):
    """One update in 50 is dropped, and the weights go wrong whenever they have had 60 updates."""
    for _ in range(updates):
        run.train(1, dropped=run.controller.step % 50 == 49).harm(5 if run.trained == 60 else 1)
    return run


def test_a_run_that_version_4_saved_after_drops_and_rollbacks():
    """It was saved after 300 updates, with three rollbacks behind it and a drop on its way."""
    run = guard_support.Run(sync_every=8, every=5000)
    state = json.loads((FROZEN.with_name("v4") / "guarded.json").read_text())
    run.driver.load_state_dict(state).begin()
    dict(state["controller"]["effects"])["guard"].append(["made_up_at", None])  # It is optional.
    assert run.driver.state_dict() == state
    assert (run.session._handle.dropped, run.controller.rate) == (6, 0.025)
    with pytest.warns(UserWarning, match="after each of 5 rollbacks"):
        rise_again_and_again(run, 400)
    assert run.controller.rate == 0.1


MORE = FROZEN.with_name("v1-more")  # Written by the same release.


def test_a_distributed_checkpoint_in_version_1_is_read_by_its_own_keys():
    optimizer, unbroken = torch_support.sgd(0.1, 0.2), torch_support.sgd(0.1, 0.2)
    scheduler, twin = (
        paceline.torch.Scheduler(o, plan(), sync_every=4) for o in (optimizer, unbroken)
    )
    scheduler.load_state_dict(paceline.torch.read_checkpoint_state(MORE / "dcp", "app.scheduler"))
    expected = torch_support.train(unbroken, twin, LOSSES)[14:]
    assert torch_support.train(optimizer, scheduler, LOSSES[14:]) == pytest.approx(expected)
    assert scheduler.controller.events == twin.controller.events != []
    with pytest.raises(ValueError, match=r"nothing under 'scheduler'.*app\.scheduler"):
        paceline.torch.read_checkpoint_state(MORE / "dcp")


def test_pickled_callbacks(tmp_path):
    for_lightning, for_keras, orders = pickle.loads((MORE / "callbacks.pickle").read_bytes())
    optimizer = torch_support.sgd()
    late = torch_support.train(
        optimizer, paceline.torch.Scheduler(optimizer, plan(), sync_every=4), LOSSES
    )
    assert lightning_support.fit(for_lightning, LOSSES, tmp_path)[0] == pytest.approx(late)
    rates = keras_support.fit(keras_support.probe(), [1] * 2, for_keras, epochs=2)
    assert rates == pytest.approx([0.05, 0.05, 0.075, 0.075])
    orders.apply(controller := plan())
    assert controller.rate == 0.05


def unpickled(name, folder="v2-more"):
    return pickle.loads((FROZEN.with_name(folder) / f"{name}.pickle").read_bytes())


# The pickled plan is a line from 0.5 to 0 over 8 steps, which a flat loss halves at step 4.
HALVED = [0.5 * (1 - step / 8) / (1 + step // 4) for step in range(8)]


@pytest.mark.parametrize("name", ["lightning", "transformers", "keras", "tensorpack"])
@pytest.mark.parametrize("folder", ["v2-more", "v3"])
def test_each_pickled_callback_still_trains(name, folder, tmp_path, monkeypatch):
    callback = unpickled(name, folder)
    monkeypatch.setattr(getattr(paceline, name), "Scheduler", lambda *_, **__: callback)
    rates, _ = getattr(hosts, f"in_{name}")("lr", [1.0] * 8, tmp_path)
    assert list(rates) == pytest.approx(HALVED, abs=1e-6)
    options = callback._driver.options
    assert (options.rewarm, options.deadline.cooldown) == (3, 0.1)
    assert options.control_file.path == "control.txt"


def test_the_session_hook_that_version_2_pickled_still_trains():
    with tf.Graph().as_default():
        rate = tf.placeholder(tf.float32, (), "rate")
        used, _ = rate * 1, tf.constant(1.0, name="loss")
        with tf.train.MonitoredSession(hooks=[unpickled("tf1")]) as session:
            assert [session.run(used) for _ in range(8)] == pytest.approx(HALVED)


def test_the_torch_scheduler_deadline_and_snapshots_that_version_2_pickled():
    scheduler, deadline, snapshots = map(unpickled, ("torch", "deadline", "snapshots"))
    assert torch_support.train(scheduler.optimizer, scheduler, [1.0] * 6) == HALVED[2:]
    assert "Rollback(0.5)" in repr(scheduler.controller)
    assert repr(deadline) == repr(pace.Deadline(1e12, cooldown=0.1))
    assert (repr(snapshots), snapshots.also) == ("Snapshots(3, every=4, max_bytes=1000000)", ())


def test_a_csv_log(tmp_path):
    path = shutil.copy(FROZEN / "log.csv", tmp_path)
    assert last_logged(path) == (2, 5e-05)
    with CsvLog(path, ["epoch", "note", "loss", "lr"], title="=run 1") as log:
        log.write(epoch=3, lr=2.5e-05)
    assert last_logged(path) == (3, 2.5e-05)


def test_a_result_of_tune_from_version_3():
    tuning = pickle.loads((FROZEN.with_name("v3-tuning") / "tuning.pickle").read_bytes())
    assert tuning.trials == [(0.1, 50, 1.5), (0.4, 50, float("inf"))]
    assert (tuning.rate, tuning.rates, tuning.cost, tuning.doubts) == (0.06, {}, 0.55, ["a doubt"])
    assert str(tuning).endswith('plan = "linear(0.06, 0, total, warmup=0.05 * total)"')
    with pytest.raises(ValueError, match="Set its `total` first"):
        tuning.rate_for(4000)
    tuning.total = 1000
    assert tuning.rate_for(4000) == 0.0424


def test_a_log_and_its_report_from_version_3():
    log, stored = pickle.loads((FROZEN.with_name("v3-logs") / "report.pickle").read_bytes())
    assert (stored.verdict, stored.best.step, stored.nearest_schedule.leaves_at) == (
        "falling",
        29,
        20,
    )
    assert (stored.pace.change, stored.last_sound_step, stored.quotes) == (-0.0532, None, ())
    again = report(log)
    assert (again.verdict, again.best, again.quotes) == ("falling", stored.best, [])
    assert again.nearest_schedule == stored.nearest_schedule


def test_a_journal_and_a_result_of_tune_from_version_4(tmp_path):
    tuning, plan = pickle.loads((FROZEN.with_name("v4") / "tuning.pickle").read_bytes())
    assert (tuning.rates, plan, plan.total) == ({"muon": 0.01, "adamw": 0.004}, tuning.plan, 4000)
    journal = shutil.copy(FROZEN.with_name("v4") / "tune.jsonl", tmp_path)
    start = {"muon": 0.02, "adamw": 3e-4}
    replayed = pace.tune(lambda plan, **rates: 1 / 0, 4000, start=start, journal=journal)
    assert str(replayed) == str(tuning)


def test_a_callback_that_was_pickled_with_on_event_loads_and_says_that_it_is_gone():
    pickled = FROZEN.with_name("v4") / "callback-with-on-event.pickle"
    with pytest.warns(UserWarning, match="leaves out its on_event"):
        callback = pickle.loads(pickled.read_bytes())
    assert callback.controller.schedule == pace.cosine(0.1, 0, 100)
