"""Hooks for TensorFlow 1 sessions, such as `MonitoredTrainingSession`."""

from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, TypeAlias

from paceline._core import MAX_WINDOW, Trend
from paceline._driver import migrations
from paceline._driver.adapter import Adapter
from paceline._driver.diagnostics import warn_if_lr_is_unused
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.plans import Plan, Rules, RunInfo, RunView, to_controller
from paceline._driver.rate_variable import RateVariable
from paceline._driver.resume import HostState
from paceline._support.arguments import checked_whole
from paceline._support.extras import needs_extra
from paceline._support.reporting import logger
from paceline._support.text import escape_for_terminal, list_names
from paceline.deadline import Deadline

with needs_extra("tensorflow"):
    import tensorflow.compat.v1 as tf

__all__ = ["LearningRateHook", "SchedulerHook"]

_TensorOrName: TypeAlias = tf.Tensor | tf.Variable | str
_READING_OPS = {"ReadVariableOp", "VarIsInitializedOp", "IsVariableInitialized", "Identity"}


class _Tf1Host(Host):
    resume_advice = "Store the hook's state_dict() beside it, and give that to load_state_dict"


class _Graph:
    """What a `SchedulerHook` finds in the graph, and adds to it."""

    def __init__(self, target: _TensorOrName, loss: _TensorOrName | None) -> None:
        variable = _find_variable(target)
        self.assign_rate: tf.Operation | None = None  # None if the target is a placeholder.
        if variable is None:
            self.rate = _find_scalar("target", target)
        else:
            _check_graph("target", variable)
            self.rate = tf.placeholder(variable.dtype.base_dtype, ())
            self.assign_rate = variable.assign(self.rate, read_value=False)
        self.loss = None if loss is None else _find_scalar("loss", loss)
        self._global_step = tf.train.get_global_step()
        self.read_step = None if self._global_step is None else tf.identity(self._global_step)
        self._has_loss_by_ops: dict[tuple[tf.Operation, ...], bool] = {}

    def can_fetch_loss(self, run_context: tf.train.SessionRunContext) -> bool:
        """In a run that neither trains nor computes it, the loss may lack a feed or eat a batch."""
        if self.loss is None:
            return False
        if self._global_step is None:
            return True
        ops = _ops_in(run_context.original_args.fetches, run_context.session.graph)
        if ops not in self._has_loss_by_ops:
            users = self._global_step.op.outputs[0].consumers()
            writers = {op for op in users if op.type not in _READING_OPS}
            self._has_loss_by_ops[ops] = not _ancestors(ops).isdisjoint({*writers, self.loss.op})
        return self._has_loss_by_ops[ops]


class SchedulerHook(Adapter, tf.train.SessionRunHook):
    """Set a rate from a plan, and stop the session when the plan says so.

    The plan follows the graph's global step, so validation runs do not count. Without a global
    step, each `run` is a step.

    Args:
        target: The rate's placeholder or variable, or the name of one.
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
        loss: A tensor or its name, for rules on the loss.
        total, epoch, lr: What the plan's names stand for.
        rules, control_file, rewarm, deadline, on_event: As for `paceline.torch.Scheduler`.

    >>> hook = SchedulerHook("learning_rate", "cosine(lr, 0, total)", lr=0.1, total=1000)
    """

    # A pickle that was made before the session holds none of these.
    _graph: _Graph | None = None
    _variable: RateVariable | None = None
    _steps_done = 0

    def __init__(
        self,
        target: _TensorOrName,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        loss: _TensorOrName | None = None,
        control_file: ControlPath = None,
        total: int | None = None,
        epoch: int | None = None,
        lr: float | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        on_event: OnEvent = None,
    ) -> None:
        self._run = RunInfo.from_arguments(total=total, epoch=epoch, lr=lr).under(plan)
        view = RunView(self._run)
        controller = to_controller(plan, view, rules)
        warn_if_lr_is_unused(controller, lr, view.names_used)
        options = Options(
            control_file=control_file, rewarm=rewarm, deadline=deadline, on_event=on_event
        )
        self._driver = Driver(controller, Host, options)
        if self._driver.watches_loss and loss is None:
            raise ValueError("rules watch the loss: pass its tensor as loss=")
        self._target = target
        self._loss = loss
        self._coordinator: tf.train.Coordinator | None = None
        self._saved: Mapping[str, Any] | None = None

    def observe(self, metric: str, value: SupportsFloat) -> None:
        """Feed the rules on a metric, such as a validation loss.

        Args:
            metric: The name that a rule has as its `metric`.
            value: Its new value.
        """
        if self._coordinator is None:
            raise RuntimeError("the hook's session has not been created yet")
        self._session.observe(metric, value)
        self._pass_on_stop()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, to store beside the session's checkpoint."""
        return self._driver.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it before the session is created. The run resumes from it if the session does.

        Args:
            state: What `state_dict` gave, in this release or an earlier one.
        """
        self._saved = state

    def begin(self) -> None:
        self._graph = _Graph(self._target, self._loss if self._driver.watches_loss else None)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        assert self._graph is not None
        read_step = self._graph.read_step
        saved = self._saved
        self._saved = None
        self._coordinator = coord
        self._steps_done = 0 if read_step is None else int(session.run(read_step))
        done = self._steps_done
        if read_step is None and saved is not None:
            done = 1  # With no global step, only the program can tell that this is a resume.
        state = migrations.upgraded(saved) if saved else None
        known = HostState(done, state, follows_host=read_step is not None)
        self._driver.start(_Tf1Host(), self._run, known).begin()
        self._variable = RateVariable()
        self._pass_on_stop()

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        assert self._graph is not None and self._variable is not None
        graph = self._graph
        self._session.run_hooks()
        self._pass_on_stop()
        fetches = [graph.loss] if graph.can_fetch_loss(run_context) else []
        if graph.assign_rate is None:
            return tf.train.SessionRunArgs(fetches, {graph.rate: self.controller.rate})
        rate = self._variable.rate_to_write(self.controller)
        if rate is not None:  # In a run of its own, or it would race with the update.
            run_context.session.run(graph.assign_rate, {graph.rate: rate})
        return tf.train.SessionRunArgs(fetches)

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        assert self._graph is not None
        steps_before = self._steps_done
        if self._graph.read_step is None:
            self._steps_done += 1
        else:  # In a run of its own, since beside the update it could have either value.
            self._steps_done = int(run_context.session.run(self._graph.read_step))
        if self._steps_done > steps_before:
            loss = float(run_values.results[0]) if run_values.results else None
            self._session.step(loss, self._steps_done - steps_before)
        elif self._steps_done < steps_before:
            self.controller.seek(self._steps_done)
        self._pass_on_stop()
        if self.controller.stopped:
            run_context.request_stop()

    def _pass_on_stop(self) -> None:
        if self.controller.stopped and self._coordinator is not None:
            self._coordinator.request_stop()


class LearningRateHook(tf.train.SessionRunHook):
    """Watch tensors for flatlining, each with its own `Trend(threshold + 1)`, on every `run`.

    It sets no rate. Its lines go to the `paceline` logger, at INFO.

    Args:
        tensors: Tensors or their names, by tag. Each tag is logged once, when it flatlines.
        total_loss: The tag whose flatlining turns `ok()` and `run` false for good.
        threshold: How many steps without a fall count as flatlining.
        name: What its lines in the log begin with.

    >>> LearningRateHook({"total_loss": "cost:0"}, threshold=500).ok()
    True
    """

    _fetches: tf.train.SessionRunArgs | None = None  # `begin` finds them.

    def __init__(
        self,
        tensors: Mapping[str, _TensorOrName],
        total_loss: str = "total_loss",
        threshold: int = 500,
        name: str = "learn_rate",
    ) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must map tags to tensors, got {type(tensors).__name__}")
        if total_loss not in tensors:
            raise ValueError(
                f"total_loss must be one of the tags ({list_names(tensors)}), got {total_loss!r}"
            )
        window = checked_whole("threshold", threshold, 2, MAX_WINDOW - 1) + 1
        self._tensors = dict(tensors)
        self._total_loss = total_loss
        self._falling = {tag: Trend(window) for tag in tensors}
        self.name = name
        self.run = True

    def ok(self) -> bool:
        """Whether the total loss is still falling."""
        return self.run

    def begin(self) -> None:
        found = {
            tag: _find_scalar(f"tensors[{tag!r}]", tensor) for tag, tensor in self._tensors.items()
        }
        self._fetches = tf.train.SessionRunArgs(found)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        return self._fetches

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        results = run_values.results
        for tag, trend in self._falling.items():
            if trend.update(results[tag]):
                self._note_flatline(tag, trend)

    def _note_flatline(self, tag: str, trend: Trend) -> None:
        shown_tag = escape_for_terminal(tag)
        logger.info("%s: %s has not fallen for %d steps", self.name, shown_tag, trend.window)
        # A new dict, because `after_run` is walking the old one.
        self._falling = dict(self._falling)
        del self._falling[tag]
        if tag == self._total_loss:
            self.run = False


def _find_variable(target: _TensorOrName) -> tf.Variable | None:
    """None if the target is no variable, and names none."""
    if not isinstance(target, str):
        return target if isinstance(target, tf.Variable) or hasattr(target, "assign") else None
    for variable in tf.global_variables() + tf.local_variables():
        if target in (variable.name, variable.op.name):
            return variable
    return None


def _ops_in(fetches: object, graph: tf.Graph) -> tuple[tf.Operation, ...]:
    ops = []
    for fetch in tf.nest.flatten(fetches, expand_composites=False):
        if isinstance(fetch, str | tf.Operation | tf.Tensor | tf.Variable):
            element = graph.as_graph_element(fetch)
            ops.append(getattr(element, "op", element))
    return tuple(ops)


def _ancestors(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """They, and all that they depend on."""
    found = set()
    waiting = list(ops)
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs]
            waiting += op.control_inputs
    return found


def _check_graph(what: str, element: object) -> None:
    if getattr(element, "graph", None) is not tf.get_default_graph():
        raise ValueError(f"{what} must be a tensor of the session's graph, or the name of one")


def _find_scalar(what: str, given: Any) -> tf.Tensor:
    if isinstance(given, str):
        try:
            given = tf.get_default_graph().as_graph_element(given)
        except (KeyError, ValueError):
            raise ValueError(
                f"{what}: the graph has nothing named {escape_for_terminal(given)!r}"
            ) from None
    _check_graph(what, given)
    if isinstance(given, tf.Operation):
        if len(given.outputs) != 1:
            choices = list_names(output.name for output in given.outputs)
            raise ValueError(
                f"{what}: {given.name!r} is ambiguous. Name one of its outputs: {choices}"
            )
        given = given.outputs[0]
    if given.shape.rank not in (None, 0):
        raise ValueError(f"{what} must be a scalar, got the shape {given.shape}. Reduce it first")
    return given
