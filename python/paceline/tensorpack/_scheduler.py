"""A tensorpack callback that drives a hyperparameter from a plan."""

import json
import re
from typing import NamedTuple

import tensorflow.compat.v1 as tf
from tensorpack.callbacks import Callback, GraphVarParam, HyperParam
from tensorpack.train import StopTraining

from paceline._core import ControllerHandle
from paceline._driver import migrations
from paceline._driver.adapter import Adapter
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.own_rate import own_rate
from paceline._driver.plans import Plan, Rules, RunInfo
from paceline._driver.rate_variable import RateVariable, from_float32, overwrites_in
from paceline._driver.resume import HostState
from paceline._driver.stored import State
from paceline._support.patches import Patches
from paceline.deadline import Deadline
from paceline.tensorpack import _internals

_ENDLESS = 99_999  # tensorpack's defaults for max_epoch are this or more.
_RATE_NAME = re.compile(r"learning.?rate|(\b|_)lr(\b|_)")


class _Graph(NamedTuple):
    """What the callback has in the graph."""

    loss_fetches: tf.train.SessionRunArgs | None
    stored_state: tf.Variable  # As JSON, so that checkpoints hold it.
    saver_patches: Patches  # They last as long as the trainer, which trains only once.


class _Training(NamedTuple):
    variable: RateVariable
    values_fed: dict[str, int]  # For each watched metric, how much of its history the rules had.


class Scheduler(Adapter, Callback):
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

    # A pickle that was made before training holds neither of these.
    _graph: _Graph | None = None
    _training: _Training | None = None

    def __init__(
        self,
        param: str | HyperParam,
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
        options = Options(
            rules=rules,
            unit=unit,
            control_file=control_file,
            rewarm=rewarm,
            deadline=deadline,
            on_event=on_event,
        )
        self._driver = Driver(plan, Host, options)
        self._loss_name = loss
        self._has_evaluated = False
        self._check_that_it_has_the_loss()

    # What tensorpack calls.

    def _setup_graph(self) -> None:
        self.param.setup_graph()
        with tf.name_scope(None), tf.device("/cpu:0"):
            name = "paceline/" + re.sub(r"\W", "_", self.param.readable_name)
            stored_state = tf.Variable("", trainable=False, name=name, use_resource=True)
        patches = Patches()
        for saver in _internals.move_savers_behind(self.trainer, self, patches):
            _internals.list_variables_again(self.trainer, saver)
            _internals.guard_saves(saver, self._prepare_save, patches)
        self._graph = _Graph(self._find_loss(), stored_state, patches)

    def _before_train(self) -> None:
        assert self._graph is not None
        text = self._graph.stored_state.eval()
        saved = migrations.upgraded(json.loads(text)) if text else None
        counts_steps = self._driver.options.unit == "step"
        done = int(self.global_step) if counts_steps else self.epoch_num
        epoch = self.trainer.steps_per_epoch if counts_steps else 1
        total = done + (self.trainer.max_epoch - self.epoch_num) * epoch
        run = RunInfo(
            total=total if self.trainer.max_epoch < _ENDLESS else "Set max_epoch",
            epoch=epoch,
            lr=lambda: self._own_value(saved),  # Only if asked: some parameters cannot be read.
        )
        host = Host()
        host.sets_a_rate = _RATE_NAME.search(self.param.readable_name) is not None
        known = HostState(done, saved, host_step=int(self.global_step), follows_host=True)
        session = self._driver.start(host, run, known)
        self._check_that_it_has_the_loss()

        uses_lr = "lr" in self._driver.names_used or ControllerHandle(self.controller).is_searching
        variable = RateVariable(run.known_lr if uses_lr else None)
        self._training = _Training(variable, dict.fromkeys(session.metrics.watched, 0))
        session.begin()
        self._set_value()

    def _before_epoch(self) -> None:
        self._feed_metrics()  # Those of callbacks that stand after this one.
        self._warn_of_missing_metrics()
        self._session.run_hooks()
        self._set_value_or_stop()

    def _before_run(self, _: object) -> tf.train.SessionRunArgs | None:
        assert self._graph is not None
        return self._graph.loss_fetches if self._session.watches_loss else None

    def _after_run(self, _: object, values: tf.train.SessionRunValues) -> None:
        session = self._session
        session.end_update(float(values.results) if session.watches_loss else None)

    def _trigger_step(self) -> None:
        self._feed_metrics()
        if self.local_step + 1 < self.trainer.steps_per_epoch:  # Else, let the epoch end properly.
            self._set_value_or_stop()

    def _trigger_epoch(self) -> None:
        self._session.end_epoch()
        self._feed_metrics()
        self._has_evaluated = True
        self._set_value()
        self._store_state()

    def _after_train(self) -> None:
        self._warn_of_missing_metrics()

    # The loss and the metrics.

    def _find_loss(self) -> tf.train.SessionRunArgs | None:
        if self._loss_name is None:
            return None
        (loss,) = self.get_tensors_maybe_in_tower([self._loss_name])
        return tf.train.SessionRunArgs(loss.outputs[0] if isinstance(loss, tf.Operation) else loss)

    def _check_that_it_has_the_loss(self) -> None:
        if self._driver.watches_loss and self._loss_name is None:
            raise ValueError("rules watch the loss: pass the name of its tensor as loss=")

    def _feed_metrics(self) -> None:
        assert self._training is not None
        values_fed = self._training.values_fed
        for name, count in values_fed.items():
            history = self.trainer.monitors.get_history(name)
            for _, value in history[count:]:
                self._session.observe(name, value)
            values_fed[name] = len(history)

    def _warn_of_missing_metrics(self) -> None:
        if self._has_evaluated:
            self._session.metrics.warn_if_missing(_internals.logged_names(self.trainer))

    # The value.

    def _own_value(self, saved: State | None) -> float:
        """A checkpoint restores a variable, but not what it was built with."""
        if isinstance(self.param, GraphVarParam):
            return from_float32(float(self.param.var.initial_value.eval()))
        own = own_rate(float(self.param.get_value()), overwrites_in([saved]))
        assert own is not None
        return from_float32(own)

    def _set_value(self) -> None:
        assert self._training is not None
        value = self._training.variable.rate_to_write(self.controller)
        if value is not None:
            self.param.set_value(value)

    def _set_value_or_stop(self) -> None:
        self._set_value()
        if self.controller.stopped:
            raise StopTraining(f"from paceline, at step {self.controller.step}")

    # Checkpoints.

    def _prepare_save(self) -> bool:
        is_safe = self.safe_to_save()
        if is_safe:
            self._store_state()
        return is_safe

    def _store_state(self) -> None:
        assert self._graph is not None and self._training is not None
        state = self._session.state_dict(int(self.global_step))
        state["lr"] = list(self._training.variable.overwrite)
        assign = self._graph.stored_state.initializer  # The graph is final, so no op can be added.
        self.trainer.sess.run(assign, {assign.inputs[1]: json.dumps(state)})
