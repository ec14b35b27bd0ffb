import logging

import dlib
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from pytest import approx
from tf1_support import Probe

import paceline as pace
from paceline.tf1 import LearningRateHook, SchedulerHook

HALVING = 0.1 * 0.5**pace.step


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


@pytest.mark.parametrize("target", ["placeholder", "variable", "old variable"])
def test_each_update_uses_the_plans_rate_and_other_runs_do_not_count(target):
    probe, plan = Probe(target), pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    hook, weights = SchedulerHook(probe.rate, plan, loss="loss"), [0]
    with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        for label in 1, 3, 8:
            session.run({"train": [probe.train]}, {probe.label: label})
            session.run(probe.loss, {probe.label: 99})
            weights.append(session.run(probe.weight))
    assert -np.diff(weights) == approx([0.1, 0.05, 0.025])
    assert [event.value for event in plan.events] == [1, 3, 8]


def test_without_a_global_step_each_run_is_a_step_until_the_plan_stops():
    rate, rates = tf.placeholder(tf.float32, ()), []
    plan = pace.Controller(HALVING, pace.Rule(pace.Trend(3), pace.Stop()))
    hook, used = SchedulerHook(rate, plan, loss=tf.constant(1.0)), rate * 1
    with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        while not session.should_stop():
            rates.append(session.run(used))
    assert rates == approx([0.1, 0.05, 0.025])


def test_an_observed_metric_stops_the_session():
    probe = Probe("variable")
    plan = pace.Controller(1, pace.Rule(pace.Patience(2), pace.Stop(), metric="val"))
    hook = SchedulerHook("rate", plan)
    with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        while not session.should_stop():
            session.run(probe.train, {probe.label: 1})
            hook.observe("val", 1)
    assert plan.step == 3


def test_it_resumes_at_the_checkpoints_global_step(tmp_path):
    for expected in [0.1, 0.05], [0.025, 0.0125]:
        with tf.Graph().as_default():
            probe = Probe()
            hooks = [SchedulerHook(probe.rate, HALVING)]
            used = probe.rate * 1
            with tf.train.MonitoredTrainingSession(
                checkpoint_dir=str(tmp_path), hooks=hooks
            ) as run:
                assert [run.run([used, probe.train], {probe.label: 1})[0] for _ in "12"] == expected


def test_flatlining_is_dlibs_verdict_logged_once_and_for_good(caplog):
    noise = np.random.default_rng(0).standard_normal(400) * 0.01
    values = np.r_[np.linspace(3, 1, 100), np.ones(150), np.linspace(1, 0, 150)] + noise
    total = tf.placeholder(tf.float64, (), "total")
    hook = LearningRateHook({"total_loss": "total", "flat": tf.constant(1.0)}, threshold=30)
    with (
        caplog.at_level(logging.INFO, "paceline"),
        tf.train.MonitoredTrainingSession(hooks=[hook]) as run,
    ):
        verdicts = [(run.run(total, {total: value}), hook.ok())[1] for value in values]
    counts = dlib.count_steps_without_decrease, dlib.count_steps_without_decrease_robust
    first = next(
        end
        for end in range(400)
        if all(count(values[: end + 1][-31:].tolist()) > 30 for count in counts)
    )
    assert verdicts == [True] * first + [False] * (400 - first)
    assert first > 100 and hook.run is False
    assert [record.getMessage() for record in caplog.records if record.name == "paceline"] == [
        f"learn_rate: {tag} has not fallen for 31 steps" for tag in ("flat", "total_loss")
    ]


def test_misuse_gets_a_clear_message():
    with tf.Graph().as_default():
        foreign = tf.constant(1.0)
    tf.split(tf.ones(2), 2, name="halves")
    for tensor, message in [
        ("nothing", "the graph has nothing named 'nothing'"),
        ("halves", "ambiguous. Name one of its outputs: halves:0, halves:1"),
        (foreign, "of the session's graph"),
        (tf.ones(2), "must be a scalar"),
    ]:
        with pytest.raises(ValueError, match=message):
            LearningRateHook({"total_loss": tensor}).begin()
    with pytest.raises(ValueError, match=r"one of the tags \(loss\), got 'total_loss'"):
        LearningRateHook({"loss": foreign})
    with pytest.raises(ValueError, match="loss="):
        SchedulerHook("rate", pace.Controller(1, pace.Rule(pace.Trend(5))))
