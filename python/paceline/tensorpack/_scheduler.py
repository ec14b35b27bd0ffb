"""A tensorpack callback that drives a hyperparameter from a plan."""

import json
from typing import Any

import tensorflow.compat.v1 as tf
from tensorpack.callbacks import Callback, GraphVarParam, HyperParam, MinSaver, ModelSaver
from tensorpack.train import StopTraining

from paceline._arguments import one_of
from paceline._core import Controller
from paceline._driver import ControlPath, Driver, Plan
from paceline._stored import check_version, field

_VERSION = 1


class Scheduler(Callback):
    """Set `param` from a plan, feed its rules, and stop training when it says so.

    Args:
        param: A variable's name, or a `HyperParam`.
        plan: A schedule, its text, a number or a `Controller`.
        unit: What the plan's step counts: "step", or "epoch" from 0.
        loss: The name of the loss tensor, for rules on the loss. They get each step's value, or
            each epoch's mean. Other rules get each new value of their name from the monitors.
        control_file: A file of orders, as `paceline.ControlFile` reads.
    """

    _chief_only = False

    def __init__(
        self,
        param: Any,
        plan: Plan,
        *,
        unit: str = "step",
        loss: str | None = None,
        control_file: ControlPath = None,
    ) -> None:
        self.param = GraphVarParam(param) if isinstance(param, str) else param
        if not isinstance(self.param, HyperParam):
            raise TypeError(f"param must be a name or a HyperParam, got {type(param).__name__}")
        self._by_step = one_of("unit", unit, "step", "epoch") == "step"
        self._driver = Driver(plan, control_file)
        if self._driver.watches_loss and loss is None:
            raise ValueError("rules watch the loss: pass the name of its tensor as loss=")
        self._loss_name = loss
        self._epoch_losses: list[float] = []
        self._values_fed = dict.fromkeys(self._driver.other_metrics, 0)
        self._assigned: float | None = None
        self._has_evaluated = False

    @property
    def controller(self) -> Controller:
        return self._driver.controller

    def _setup_graph(self) -> None:
        self.param.setup_graph()
        self._fetches = None
        if self._driver.watches_loss:
            (loss,) = self.get_tensors_maybe_in_tower([self._loss_name])
            self._fetches = tf.train.SessionRunArgs(
                loss.outputs[0] if isinstance(loss, tf.Operation) else loss
            )
        with tf.name_scope(None), tf.device("/cpu:0"):
            name = "paceline/" + "".join(
                c if c.isalnum() else "_" for c in self.param.readable_name
            )
            self._stored = tf.Variable("", trainable=False, name=name, use_resource=True)
        self._join_savers()

    def _join_savers(self) -> None:
        """Make checkpoints hold the latest state, wherever their savers stand in the list."""
        owner = self.trainer._callbacks
        ours = [each for each in owner.cbs if _inside(each) is self]
        place = owner.cbs.index(ours[0]) if ours else 0
        before = owner.cbs[:place]
        early = [each for each in before if isinstance(_inside(each), ModelSaver | MinSaver)]
        # A new list, because the trainer is walking the old one.
        others = [each for each in before if each not in early]
        owner.cbs = [*others, owner.cbs[place], *early, *owner.cbs[place + 1 :]]
        for saver in map(_inside, owner.cbs):
            if not isinstance(saver, ModelSaver):
                continue
            if hasattr(saver, "saver"):  # It has listed the variables without ours.
                tf.get_collection_ref(tf.GraphKeys.SAVERS).remove(saver.saver)
                with tf.name_scope(None):
                    saver.setup_graph(self.trainer)

            def store_and_save(save: Any = saver._trigger) -> None:
                self._store()
                save()

            saver._trigger = store_and_save

    def _store(self) -> None:
        state = {
            "version": _VERSION,
            "global_step": int(self.global_step),
            "controller": self.controller.state_dict(),
        }
        assign = self._stored.initializer  # The graph is final, so no other op can be added.
        self.trainer.sess.run(assign, {assign.inputs[1]: json.dumps(state)})

    def _before_train(self) -> None:
        if text := self._stored.eval():
            state = json.loads(text)
            check_version(state, _VERSION)
            # With another global step, only the weights of that run were borrowed.
            if field(state, "global_step", int) == self.global_step:
                self._driver.load(field(state, "controller", dict))
        self.controller.seek(self.global_step if self._by_step else self.epoch_num)
        self._set_value()

    def _before_epoch(self) -> None:
        self._feed_metrics()  # Those of callbacks that stand after this one.
        self._check_metrics()
        self._set_value_or_stop()

    def _before_run(self, _: object) -> Any:
        return self._fetches

    def _after_run(self, _: object, values: Any) -> None:
        loss = None if self._fetches is None else float(values.results)
        if self._by_step:
            self.controller.advance(loss)
        elif loss is not None:
            self._epoch_losses.append(loss)

    def _trigger_step(self) -> None:
        self._feed_metrics()
        if self.local_step + 1 < self.trainer.steps_per_epoch:  # Else, let the epoch end properly.
            self._set_value_or_stop()

    def _trigger_epoch(self) -> None:
        if not self._by_step:
            losses, self._epoch_losses = self._epoch_losses, []
            self.controller.advance(sum(losses) / len(losses) if losses else None)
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
                self.controller.observe(name, value)
            self._values_fed[name] = len(history)

    def _check_metrics(self) -> None:
        if self._has_evaluated:
            histories = self.trainer.monitors._scalar_history._dic
            self._driver.watched({name: each for name, each in histories.items() if each})

    def _set_value(self) -> None:
        if (value := self._driver.settle()) != self._assigned:
            self.param.set_value(value)
            self._assigned = value

    def _set_value_or_stop(self) -> None:
        self._set_value()
        if self.controller.stopped:
            raise StopTraining(f"from paceline, at step {self.controller.step}")


def _inside(callback: Any) -> Any:
    """The callback inside any wrappers, such as PeriodicTrigger."""
    while isinstance(getattr(callback, "cb", None), Callback):
        callback = callback.cb
    return callback
