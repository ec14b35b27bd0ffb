"""A tensorpack callback that drives a hyperparameter from a plan."""

import json
import re
from typing import Any

import tensorflow.compat.v1 as tf
from tensorpack.callbacks import Callback, GraphVarParam, HyperParam, MinSaver, ModelSaver
from tensorpack.train import StopTraining

from paceline._driver import (
    ControlPath,
    Driver,
    EpochAdapter,
    Host,
    HostState,
    OnEvent,
    Plan,
    Rules,
    RunInfo,
    migrations,
)
from paceline._driver.rate_variable import RateRecord, RateVariable
from paceline._support.ordering import with_savers_behind
from paceline.deadline import Deadline

_ENDLESS = 99_999  # tensorpack's defaults for max_epoch are this or more.
_RATE_NAME = re.compile(r"learning.?rate|(\b|_)lr(\b|_)")


class Scheduler(EpochAdapter, Callback):
    """Set `param` from a plan, feed its rules, and stop training when it says so.

    >>> callback = Scheduler("learning_rate", "multistep(lr, [30 * epoch, 60 * epoch])")

    Args:
        param: A variable's name, or a `HyperParam`.
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
        rules: More rules for the plan: a `Rule`, a list of them, or their text.
        unit: What the plan's step counts: "step", or "epoch" from 0.
        loss: The name of the loss tensor, for rules on the loss. They get each step's value, or
            each epoch's mean. Other rules get each new value of their name from the monitors.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        on_event: A function that is called with each `Event`.
    """

    _chief_only = False

    def __init__(
        self,
        param: Any,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        unit: str = "step",
        loss: str | None = None,
        control_file: ControlPath = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        on_event: OnEvent = None,
    ) -> None:
        self.param = GraphVarParam(param) if isinstance(param, str) else param
        if not isinstance(self.param, HyperParam):
            raise TypeError(f"param must be a name or a HyperParam, got {type(param).__name__}")
        options: dict[str, Any] = {
            "control_file": control_file,
            "rewarm": rewarm,
            "deadline": deadline,
        }
        self._driver = Driver(plan, rules=rules, unit=unit, on_event=on_event, **options)
        self._loss_name, self._has_evaluated = loss, False
        self._check_that_it_has_the_loss()

    def _setup_graph(self) -> None:
        self.param.setup_graph()
        self._fetches = None
        if self._loss_name is not None:
            (loss,) = self.get_tensors_maybe_in_tower([self._loss_name])
            self._fetches = tf.train.SessionRunArgs(
                loss.outputs[0] if isinstance(loss, tf.Operation) else loss
            )
        with tf.name_scope(None), tf.device("/cpu:0"):
            name = "paceline/" + re.sub(r"\W", "_", self.param.readable_name)
            self._stored = tf.Variable("", trainable=False, name=name, use_resource=True)
        self._join_savers()

    def _join_savers(self) -> None:
        """Make checkpoints hold the latest state, wherever their savers stand in the list."""
        owner = self.trainer._callbacks
        owner.cbs = with_savers_behind(
            owner.cbs,
            lambda each: _inside(each) is self,
            lambda each: isinstance(_inside(each), ModelSaver | MinSaver),
        )
        for saver in map(_inside, owner.cbs):
            if not isinstance(saver, ModelSaver):
                continue
            if hasattr(saver, "saver"):  # It has listed the variables without ours.
                tf.get_collection_ref(tf.GraphKeys.SAVERS).remove(saver.saver)
                with tf.name_scope(None):
                    saver.setup_graph(self.trainer)

            def store_and_save(save: Any = saver._trigger) -> None:
                if self.safe_to_save():
                    self._store()
                    save()

            saver._trigger = store_and_save

    def _store(self) -> None:
        state = self._driver.state_dict(int(self.global_step)) | {"lr": list(self._variable.record)}
        assign = self._stored.initializer  # The graph is final, so no other op can be added.
        self.trainer.sess.run(assign, {assign.inputs[1]: json.dumps(state)})

    def _before_train(self) -> None:
        host, trainer, text = Host(), self.trainer, self._stored.eval()
        host.sets_a_rate = _RATE_NAME.search(self.param.readable_name) is not None
        done = int(self.global_step) if self._by_step else self.epoch_num
        epoch = trainer.steps_per_epoch if self._by_step else 1
        total = done + (trainer.max_epoch - self.epoch_num) * epoch
        saved = migrations.upgraded(json.loads(text)) if text else None
        self._variable = RateVariable()
        run = RunInfo(
            total=total if trainer.max_epoch < _ENDLESS else "Set max_epoch",
            epoch=epoch,
            lr=lambda: self._own_value([RateRecord(*saved["lr"])] if saved else []),
        )
        known = HostState(done, saved, host_step=int(self.global_step), follows_host=True)
        self._driver.start(host, run, known)
        self._check_that_it_has_the_loss()
        self._values_fed = dict.fromkeys(self._metrics.watched, 0)
        self._driver.begin()
        self._set_value()

    def _own_value(self, records: list[RateRecord]) -> float:
        """A checkpoint restores a variable, but not what it was built with."""
        if isinstance(self.param, GraphVarParam):
            return self._variable.own_rate(float(self.param.var.initial_value.eval()), [])
        return self._variable.own_rate(float(self.param.get_value()), records)

    def _check_that_it_has_the_loss(self) -> None:
        if self._driver.watches_loss and self._loss_name is None:
            raise ValueError("rules watch the loss: pass the name of its tensor as loss=")

    def _before_epoch(self) -> None:
        self._feed_metrics()  # Those of callbacks that stand after this one.
        self._check_metrics()
        self._driver.run_hooks()
        self._set_value_or_stop()

    def _before_run(self, _: object) -> Any:
        return self._fetches if self._driver.watches_loss else None

    def _after_run(self, _: object, values: Any) -> None:
        self._update_done(float(values.results) if self._driver.watches_loss else None)

    def _trigger_step(self) -> None:
        self._feed_metrics()
        if self.local_step + 1 < self.trainer.steps_per_epoch:  # Else, let the epoch end properly.
            self._set_value_or_stop()

    def _trigger_epoch(self) -> None:
        self._epoch_done()
        self._feed_metrics()
        self._has_evaluated = True
        self._set_value()
        self._store()

    def _after_train(self) -> None:
        self._check_metrics()

    def _feed_metrics(self) -> None:
        for name, fed in self._values_fed.items():
            history = self.trainer.monitors.get_history(name)
            for _, value in history[fed:]:
                self._observe(name, value)
            self._values_fed[name] = len(history)

    def _check_metrics(self) -> None:
        if self._has_evaluated:
            histories = self.trainer.monitors._scalar_history._dic
            self._metrics.warn_if_missing([name for name, each in histories.items() if each])

    def _set_value(self) -> None:
        if (value := self._variable.rate_to_write(self.controller)) is not None:
            self.param.set_value(value)

    def _set_value_or_stop(self) -> None:
        self._set_value()
        if self.controller.stopped:
            raise StopTraining(f"from paceline, at step {self.controller.step}")


def _inside(callback: Any) -> Any:
    """The callback inside any wrappers, such as PeriodicTrigger."""
    while isinstance(getattr(callback, "cb", None), Callback):
        callback = callback.cb
    return callback
