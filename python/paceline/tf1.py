"""Hooks for TensorFlow 1 sessions, such as `MonitoredTrainingSession`."""

from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat

from paceline._core import MAX_WINDOW, Trend
from paceline._driver import (
    Adapter,
    ControlPath,
    Driver,
    Host,
    HostState,
    OnEvent,
    Plan,
    Rules,
    RunInfo,
    logger,
    migrations,
    to_controller,
)
from paceline._driver.diagnostics import warn_if_lr_is_unused
from paceline._driver.rate_variable import RateVariable
from paceline._support.arguments import checked_whole
from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal, list_names
from paceline.deadline import Deadline

with needs_extra("tensorflow"):
    import tensorflow.compat.v1 as tf

__all__ = ["LearningRateHook", "SchedulerHook"]


class _Tf1Host(Host):
    resume_advice = "Store the hook's state_dict() beside it, and give that to load_state_dict"


class SchedulerHook(Adapter, tf.train.SessionRunHook):
    """Set `target`, a placeholder or a variable, from a plan, and stop the session when it says so.

    The plan follows the graph's global step, so validation runs do not count. Without a global
    step, each `run` is a step. `loss` is a tensor or its name, for rules on the loss.
    `total`, `epoch` and `lr` are for a plan that uses those names. The other arguments are those of
    `paceline.torch.Scheduler`.

    >>> hook = SchedulerHook("learning_rate", "cosine(lr, 0, total)", lr=0.1, total=1000)
    """

    def __init__(
        self,
        target: Any,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        loss: Any = None,
        control_file: ControlPath = None,
        total: int | None = None,
        epoch: int | None = None,
        lr: float | None = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        on_event: OnEvent = None,
    ) -> None:
        self._run = RunInfo.from_arguments(total=total, epoch=epoch, lr=lr)
        controller = to_controller(plan, self._run, rules)
        warn_if_lr_is_unused(self._run, lr, controller)
        options: dict[str, Any] = {
            "control_file": control_file,
            "rewarm": rewarm,
            "deadline": deadline,
        }
        self._driver = Driver(controller, on_event=on_event, **options)
        if self._driver.watches_loss and loss is None:
            raise ValueError("rules watch the loss: pass its tensor as loss=")
        self._target, self._loss = target, loss
        self._coordinator: Any = None
        self._saved: Mapping[str, Any] | None = None

    def observe(self, metric: str, value: SupportsFloat) -> None:
        """Feed the rules on `metric`, such as a validation loss."""
        if self._coordinator is None:
            raise RuntimeError("the hook's session has not been created yet")
        self._observe(metric, value)
        self._stop_if_told()

    def state_dict(self) -> dict[str, Any]:
        """Plain builtins, to store beside the session's checkpoint."""
        return self._driver.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give this before the session is created. The run resumes from it if the session does."""
        self._saved = state

    def begin(self) -> None:
        variables = tf.global_variables() + tf.local_variables()
        if isinstance(target := self._target, str):
            target = next((v for v in variables if target in (v.name, v.op.name)), target)
        self._assign = None
        if isinstance(target, tf.Variable) or hasattr(target, "assign"):
            _check_graph("target", target)
            self._value = tf.placeholder(target.dtype.base_dtype, ())
            self._assign = target.assign(self._value, read_value=False)
        else:
            self._value = _find_scalar("target", target)
        self._loss_tensor: Any = (
            _find_scalar("loss", self._loss) if self._driver.watches_loss else None
        )
        self._global_step = tf.train.get_global_step()
        self._read_step = None if self._global_step is None else tf.identity(self._global_step)
        self._trains: dict[tuple[Any, ...], bool] = {}

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._coordinator, saved, self._saved = coord, self._saved, None
        self._done = 0 if self._read_step is None else int(session.run(self._read_step))
        # Without a global step, only the program can tell that this is a resume.
        done = self._done or int(saved is not None and self._read_step is None)
        known = HostState(done, saved and migrations.upgraded(saved))
        self._driver.start(
            _Tf1Host(), self._run, known._replace(follows_host=self._read_step is not None)
        )
        self._driver.begin()
        self._variable = RateVariable()
        self._stop_if_told()

    def before_run(self, run_context: Any) -> Any:
        self._driver.run_hooks()
        self._stop_if_told()
        wanted = self._loss_tensor is not None and self._is_training(run_context)
        fetches = [self._loss_tensor] if wanted else []
        if self._assign is None:
            return tf.train.SessionRunArgs(fetches, {self._value: self.controller.rate})
        if (rate := self._variable.rate_to_write(self.controller)) is not None:
            run_context.session.run(
                self._assign, {self._value: rate}
            )  # By itself, or it would race.
        return tf.train.SessionRunArgs(fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        before, self._done = self._done, self._done + 1
        if self._read_step is not None:  # Read beside the train op, it could be either value.
            self._done = int(run_context.session.run(self._read_step))
        if self._done > before:
            loss = float(run_values.results[0]) if run_values.results else None
            self._driver.step(loss, self._done - before)
        elif self._done < before:
            self.controller.seek(self._done)
        self._stop_if_told()
        if self.controller.stopped:
            run_context.request_stop()

    def _stop_if_told(self) -> None:
        if self.controller.stopped and self._coordinator is not None:
            self._coordinator.request_stop()

    def _is_training(self, run_context: Any) -> bool:
        """Whether the loss can be fetched too. In other runs it may lack a feed or eat a batch."""
        if self._global_step is None:
            return True
        graph, fetches = run_context.session.graph, run_context.original_args.fetches
        elements = [graph.as_graph_element(fetch) for fetch in _graph_elements(fetches)]
        ops = tuple(getattr(element, "op", element) for element in elements)
        if ops not in self._trains:
            users = self._global_step.op.outputs[0].consumers()
            writers = {op for op in users if op.type not in _READING_OPS}
            self._trains[ops] = not _ancestors(ops).isdisjoint({*writers, self._loss_tensor.op})
        return self._trains[ops]


class LearningRateHook(tf.train.SessionRunHook):
    """Watch tensors for flatlining, each with its own `Trend(threshold + 1)`, on every `run`.

    `tensors` maps tags to tensors or their names. Each tag is logged once, under `name`, when it
    flatlines. When the tag `total_loss` does, `ok()` and `run` turn false for good.

    >>> LearningRateHook({"total_loss": "cost:0"}, threshold=500).ok()
    True
    """

    def __init__(
        self,
        tensors: Mapping[str, Any],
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
        self._tensors, self._total_loss = dict(tensors), total_loss
        self._falling = {tag: Trend(window) for tag in tensors}
        self.name = name
        self.run = True

    def ok(self) -> bool:
        """Whether the total loss is still falling."""
        return self.run

    def begin(self) -> None:
        found = {
            tag: _find_scalar(f"tensors[{tag!r}]", each) for tag, each in self._tensors.items()
        }
        self._arguments = tf.train.SessionRunArgs(found)

    def before_run(self, run_context: Any) -> Any:
        return self._arguments

    def after_run(self, run_context: Any, run_values: Any) -> None:
        results = run_values.results
        for tag, trend in self._falling.items():
            if trend.update(results[tag]):
                self._flatlined(tag, trend)

    def _flatlined(self, tag: str, trend: Trend) -> None:
        logger.info(
            "%s: %s has not fallen for %d steps", self.name, escape_for_terminal(tag), trend.window
        )
        # A new dict, because after_run is walking the old one.
        self._falling = {other: each for other, each in self._falling.items() if other != tag}
        self.run &= tag != self._total_loss


_READING_OPS = {"ReadVariableOp", "VarIsInitializedOp", "IsVariableInitialized", "Identity"}


def _graph_elements(fetches: Any) -> list[Any]:
    return [fetch for fetch in tf.nest.flatten(fetches, expand_composites=False) if _has_op(fetch)]


def _has_op(fetch: Any) -> bool:
    return isinstance(fetch, str | tf.Operation | tf.Tensor | tf.Variable)


def _ancestors(ops: Iterable[Any]) -> set[Any]:
    found, waiting = set(), list(ops)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs] + list(op.control_inputs)
    return found


def _check_graph(what: str, element: Any) -> None:
    if getattr(element, "graph", None) is not tf.get_default_graph():
        raise ValueError(f"{what} must be a tensor of the session's graph, or the name of one")


def _find_scalar(what: str, given: Any) -> Any:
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
