"""Every patch of Keras, tf-keras or TensorFlow, and every use of their private parts.

docs/architecture.md lists them.
"""

import contextlib
import functools
import math
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import keras

from paceline._driver.hooks.held_saves import Save
from paceline._support.internals import Framework, calling_instance
from paceline._support.patches import Patches
from paceline.keras._flavours import (
    Callback,
    Layer,
    Metric,
    Model,
    Optimizer,
    Variable,
    innermost,
    is_tf_keras,
    keras_of,
)

_KERAS_3 = Framework("keras")
_TF_KERAS = Framework("tf-keras")
_TENSORFLOW = Framework("tensorflow", "tensorflow-cpu")

_AVERAGES = "_model_variables_moving_average"
_SLOT = "_paceline"
_GLOBAL_GENERATOR = "global_seed_generator"


def _framework_of(value: object) -> Framework:
    return _TF_KERAS if is_tf_keras(value) else _KERAS_3


# Optimizers and layers.


def is_legacy_optimizer(optimizer: Optimizer) -> bool:
    """Keras 2's own kind, which keeps its settings in a table and makes its slots late."""
    return hasattr(innermost(optimizer), "_hyper")


def has_settable_rate(optimizer: Optimizer) -> bool:
    """False for a rate that is a schedule or a function, and for K-FAC in adaptive mode."""
    inner = innermost(optimizer)
    if "learning_rate" not in getattr(inner, "mutable_hyperparameters", ["learning_rate"]):
        return False
    settings = getattr(inner, "_hyper", None)
    if settings:
        return not callable(settings["learning_rate"])
    return not callable(_framework_of(inner).get(inner, "_learning_rate"))


def holds_settings(name: str) -> bool:
    """Whether this attribute of a legacy optimizer has settings, and no running values."""
    return name == "_hyper"


def batch_counter(optimizer: Optimizer) -> Variable:
    """Keras 3's public `iterations` is divided by the accumulation."""
    counter = getattr(optimizer, "_iterations", None)
    return optimizer.iterations if counter is None else counter


def averages_of_weights(model: Model) -> list[Variable]:
    """Those of an optimizer with `use_ema`. A fit ends by copying them over the weights."""
    averages = getattr(innermost(model.optimizer), _AVERAGES, ())
    return [average for average in averages if average is not None]


def is_in_graph_mode(model: Model) -> bool:
    """TensorFlow 1's, which K-FAC needs."""
    return hasattr(model, "_make_train_function")


def make_legacy_slots(model: Model) -> None:
    if is_in_graph_mode(model):
        model._make_train_function()
    else:
        _TF_KERAS.get(model.optimizer, "_create_all_weights")(model.trainable_variables)


def all_layers(model: Model) -> list[Layer]:
    """With the model itself, and the layers inside other layers."""
    return list(_framework_of(model).get(model, "_flatten_layers")())


# The losses and the updates of a fit.


def wrap_train_function(
    model: Model, wrapper: Callable[..., object], patches: Patches, *, must_trace_again: bool
) -> None:
    """Callbacks are called once for each execution, and perhaps from another thread.

    `wrapper` is given the model's own train function, and then that function's arguments.
    """
    own_function = model.train_function
    train_function = functools.partial(wrapper, own_function)
    model.train_function = train_function

    def unwrap() -> None:
        if model.train_function is train_function:
            model.train_function = None if must_trace_again else own_function

    patches.on_undo(unwrap)


def tap_trackers(
    model: Model, name: str, record: Callable[[object, object], None], patches: Patches
) -> None:
    """Call `record(value, weight)` with each batch's own value. Callbacks get a running mean."""
    trackers = {id(metric): metric for metric in model.metrics if metric.name == name}
    if name == "loss" and is_tf_keras(model):  # It is not listed before the first step.
        tracker = _TF_KERAS.get(model.compiled_loss, "_total_loss_mean")
        trackers[id(tracker)] = tracker
    for tracker in trackers.values():
        patches.set(tracker, "update_state", _recording(tracker.update_state, record))


def _recording(
    own_update: Callable[..., object], record: Callable[[object, object], None]
) -> Callable[..., object]:
    def update_state(values: object, sample_weight: object = None) -> object:
        record(values, 1 if sample_weight is None else sample_weight)
        return own_update(values, sample_weight=sample_weight)

    return update_state


def compiled_metrics(model: Model) -> Iterable[Metric]:
    """Keras 3 lists them as one metric."""
    metrics: Iterable[Metric] = getattr(getattr(model, "_compile_metrics", None), "metrics", ())
    return metrics


# Dropping updates.


def filter_gradients(
    optimizer: Optimizer, filtered: Callable[[Sequence[Any]], Sequence[Any]], patches: Patches
) -> None:
    """Pass each update's gradients through this function, before any clipping."""
    if is_tf_keras(optimizer):
        own_apply_pairs = optimizer.apply_gradients

        def apply_gradients(grads_and_vars: Any, *args: object, **kwargs: object) -> object:
            pairs = list(grads_and_vars)
            gradients = filtered([gradient for gradient, _ in pairs])
            pairs = list(zip(gradients, [weight for _, weight in pairs], strict=True))
            return own_apply_pairs(pairs, *args, **kwargs)

        patches.set(optimizer, "apply_gradients", apply_gradients)
        return
    own_apply = optimizer.apply

    def apply(grads: Sequence[Any], *args: object, **kwargs: object) -> object:
        return own_apply(filtered(grads), *args, **kwargs)

    patches.set(optimizer, "apply", apply)


def filter_moving_statistics(
    layer: Layer, filtered: Callable[[Any, Any], Any], patches: Patches
) -> None:
    """If it is a batch normalisation, pass each old and new statistic through this function."""
    if not isinstance(layer, keras_of(layer).layers.BatchNormalization):
        return

    def wrap_tf_keras(name: str) -> None:
        own_method = _TF_KERAS.get(layer, name)

        def assign(variable: Variable, value: Any, *args: object) -> object:
            return own_method(variable, filtered(variable, value), *args)

        patches.set(layer, name, assign)

    def wrap(variable: Variable) -> None:
        own_assign = variable.assign
        patches.set(variable, "assign", lambda value: own_assign(filtered(variable, value)))

    if is_tf_keras(layer):
        wrap_tf_keras("_assign_moving_average")
        wrap_tf_keras("_assign_new_value")
    else:
        for weight in layer.non_trainable_weights:
            wrap(weight)


def after_jax_step(model: Model, action: Callable[[], None], patches: Patches) -> None:
    """Trace `action` at the end of the step, where it may assign to the metrics' variables."""
    own_step = model.train_step

    def train_step(state: Any, data: object) -> object:
        logs, (*others, metrics_values) = own_step(state, data)
        variables = model.metrics_variables
        with keras.StatelessScope(list(zip(variables, metrics_values, strict=True))) as scope:
            action()
        return logs, (*others, [scope.get_current_value(variable) for variable in variables])

    patches.set(model, "train_step", train_step)


# On JAX, a fit passes the values from step to step in a state of its own.


def are_values_in_jax_state(model: Model) -> bool:
    """If not, they are in the variables."""
    return not _KERAS_3.get(model, "_jax_state_synced")


def set_in_jax_state(model: Model, index: int, value: object) -> None:
    """Of the optimizer's variables. A callback's look at the model assigns them from there."""
    _KERAS_3.get(model, "_jax_state")["optimizer_variables"][index] = value


def drop_jax_state(model: Model) -> None:
    """An error leaves a fit's state in place."""
    vars(model).update(_jax_state=None, _jax_state_synced=True)


def pass_through_jax_steps(model: Model, variable: Variable, patches: Patches) -> None:
    """Only metrics' variables come out of a step. This one is not reset, logged or saved."""
    variables: list[Variable] = _KERAS_3.get(model.metrics[0], "_variables")
    variables.append(variable)
    model.test_function = None
    # Up to Keras 3.11, a fit lists where its variables lie before the callbacks begin.
    if hasattr(model, "_enforce_jax_state_sharding"):
        _KERAS_3.get(model, "_record_training_state_sharding_spec")()

    def remove() -> None:
        variables[:] = [other for other in variables if other is not variable]
        model.test_function = None

    patches.on_undo(remove)


# Callbacks.


class TfKerasCallbackFlags:
    """tf-keras asks these of a callback, and Keras 3's base class lacks them."""

    _supports_tf_logs = True
    _chief_worker_only = None

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def calling_callback_list(model: Model) -> Any:
    """The `CallbackList` of the fit that is calling `set_model`, or None outside a fit."""
    flavour = keras_of(model)
    callback_list = calling_instance(flavour.callbacks.CallbackList, within=5)
    if callback_list is None and calling_instance(flavour.Model, within=8) is not None:
        raise _framework_of(model).changed("a fit sets its callbacks up without a CallbackList")
    return callback_list


def around_savers_save(saver: Callback, around: Callable[[Save], bool], patches: Patches) -> None:
    """`around` is given each save, which it may also keep for later. It says if it made it now."""
    names = ("_backup", "_save_checkpoint", "_save_model")
    name = next((name for name in names if hasattr(saver, name)), names[-1])
    own_save = _framework_of(saver).get(saver, name)
    if name == "_backup" and saver.save_freq == "epoch":
        own_save = functools.partial(_back_up_finished_epoch, saver, own_save)
    # `OrbaxCheckpoint` notes its best score before it saves, and cannot save one step twice.
    is_orbax = name == "_save_checkpoint"
    saved_best = getattr(saver, "best", None)

    def save_if_allowed(*args: object, **kwargs: object) -> None:
        nonlocal saved_best
        is_made = False

        def save() -> None:
            nonlocal is_made
            if not (is_made and is_orbax):
                own_save(*args, **kwargs)
            is_made = True

        if around(save):
            saved_best = getattr(saver, "best", None)
        elif is_orbax and saver.save_best_only:
            worst = math.inf if saver.monitor_op(0, 1) else -math.inf
            saver.best = worst if saved_best is None else saved_best

    patches.set(saver, name, save_if_allowed)


def _back_up_finished_epoch(saver: Callback, back_up: Callable[[int], None], epoch: int) -> None:
    """tf-keras stores the current epoch as finished, so a late backup would skip the rest of it."""
    framework = _framework_of(saver)
    state = framework.get(saver, "_training_state")
    if framework.get(state, "_enable_save_before_preemption"):  # It then stores the batch too.
        back_up(epoch)
        return
    stored_epoch = framework.get(state, "_ckpt_saved_epoch")
    current_epoch = stored_epoch.numpy()
    stored_epoch.assign(epoch)
    try:
        back_up(epoch)
    finally:
        stored_epoch.assign(current_epoch)


def around_model_saves(
    model: Model, around: Callable[[object, Save], object], patches: Patches
) -> None:
    """`around` is given the path and the save. A program's own callback may call either method."""

    def wrap(name: str) -> None:
        own_save = getattr(model, name)

        def save(filepath: object, *args: object, **kwargs: object) -> object:
            return around(filepath, functools.partial(own_save, filepath, *args, **kwargs))

        patches.set(model, name, save)

    wrap("save")
    wrap("save_weights")


def excuse_early_stopping(
    stopper: Callback, is_excused: Callable[[], bool], patches: Patches
) -> None:
    """While `is_excused`, an `EarlyStopping` still notes a better score, but loses no patience."""
    own_method = stopper.on_epoch_end

    def on_epoch_end(*args: object, **kwargs: object) -> None:
        if is_excused():
            stopper.wait = -2  # It adds 1, and stops even at 0 if its patience is 0.
        own_method(*args, **kwargs)
        stopper.wait = max(stopper.wait, 0)

    patches.set(stopper, "on_epoch_end", on_epoch_end)


def excuse_nan_losses(
    terminator: Callback, is_excused: Callable[[], bool], patches: Patches
) -> None:
    """While `is_excused`, a `TerminateOnNaN` does nothing."""
    own_method = terminator.on_batch_end

    def on_batch_end(*args: object, **kwargs: object) -> None:
        if not is_excused():
            own_method(*args, **kwargs)

    patches.set(terminator, "on_batch_end", on_batch_end)


def swapped_with_averages(swapper: Callback, model: Model) -> list[tuple[Variable, Variable]]:
    """Each weight and its average, if a `SwapEMAWeights` has exchanged their values for now."""
    if not _KERAS_3.get(swapper, "_ema_weights_in_model"):
        return []
    averages = _KERAS_3.get(innermost(model.optimizer), _AVERAGES)
    pairs = zip(model.trainable_variables, averages, strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


def train_writer(board: Callback) -> Any:
    """A `TensorBoard` callback's. A running TensorBoard would not follow a second one's file."""
    return _framework_of(board).get(board, "_train_writer")


# Saved models. These patches stay, since a file is loaded before any callback exists.


def equip_models(
    flavour: ModuleType,
    slot_class: type,
    around_load: Callable[[Model], contextlib.AbstractContextManager[None]],
) -> None:
    """Give every model a slot that is saved with it, and wrap `load_weights`."""
    if _SLOT in vars(flavour.Model):
        return
    # Only a few kinds of object are saved. A Loss is the one that a layer does not also track.
    saveable = type("Slot", (slot_class, flavour.losses.Loss), {})
    setattr(flavour.Model, _SLOT, property(lambda model: vars(model).setdefault(_SLOT, saveable())))
    own_load = flavour.Model.load_weights

    @functools.wraps(own_load)
    def load_weights(model: Model, *args: object, **kwargs: object) -> object:
        with around_load(model):
            return own_load(model, *args, **kwargs)

    flavour.Model.load_weights = load_weights


def slot_in(model: Model) -> Any:
    """For tf-keras, this also adds the slot to the model's TensorFlow checkpoints."""
    slot = getattr(model, _SLOT)
    if is_tf_keras(model) and _TF_KERAS.get(model, "_lookup_dependency")(_SLOT) is None:
        import tensorflow as tf

        class InCheckpoints(tf.train.experimental.PythonState):
            def serialize(self) -> str:
                return str(slot.serialize())

            def deserialize(self, string_value: str) -> None:
                slot.deserialize(string_value)

        _TF_KERAS.get(model, "_track_trackable")(InCheckpoints(), _SLOT)
    return slot


def read_hdf5_model(
    flavour: ModuleType, file: object, custom_objects: Mapping[str, object]
) -> Model:
    """Uncompiled. Neither flavour has a public way to read an open file."""
    if flavour is keras:
        reader = _KERAS_3.module("keras.src.legacy.saving.legacy_h5_format")
    else:
        reader = _TF_KERAS.module("tf_keras.src.saving.legacy.hdf5_format")
    return reader.load_model_from_hdf5(file, custom_objects, compile=False)


def read_compile_arguments(
    flavour: ModuleType, config: Mapping[str, object], custom_objects: Mapping[str, object]
) -> dict[str, Any]:
    if flavour is keras:
        utils = _KERAS_3.module("keras.src.legacy.saving.saving_utils")
    else:
        utils = _TF_KERAS.module("tf_keras.src.saving.legacy.saving_utils")
    return dict(utils.compile_args_from_training_config(config, custom_objects))


def resolve_metric_function(metric: object, functions: Mapping[str, object]) -> None:
    """Keras 3 leaves the function of a metric from Keras 2 as its name."""
    name = getattr(metric, "_fn", None)
    if isinstance(name, str):
        if not callable(functions.get(name)):
            raise ValueError(f"unknown metric function {name!r}")
        _KERAS_3.set(metric, "_fn", functions[name])


def give_kfac_its_backend(optimizers: ModuleType) -> None:
    """Its module imports a copy of Keras's backend that tf-keras does not use."""
    vars(optimizers)["backend"] = _TF_KERAS.module("tf_keras.src.backend")


# Random draws, which a trial of `tune` must put back.


class GlobalSeedGenerator:
    """Keras 3's, as it is now. It is made at its first use."""

    def __init__(self) -> None:
        self._global_state = _KERAS_3.module("keras.src.backend.common.global_state")
        self._generator = self._global_state.get_global_attribute(_GLOBAL_GENERATOR)
        self.variables = [] if self._generator is None else [self._generator.state]

    def restore(self) -> None:
        self._global_state.set_global_attribute(_GLOBAL_GENERATOR, self._generator)


class TensorFlowSeeds:
    """TensorFlow's global seed as it is now, and its place in the seeds for operations."""

    def __init__(self) -> None:
        self._context = _TENSORFLOW.module("tensorflow.python.eager.context").context()
        self._seed = _TENSORFLOW.get(self._context, "_seed")
        self._operation_seeds = getattr(self._context, "_rng", random.Random()).getstate()

    def restore(self) -> None:
        # This also drops the random kernels' counts.
        _TENSORFLOW.get(self._context, "_set_global_seed")(self._seed)
        _TENSORFLOW.get(self._context, "_rng").setstate(self._operation_seeds)

    def seed_if_unseeded(self) -> None:
        if self._seed is None:
            _TENSORFLOW.get(self._context, "_set_global_seed")(0)


def random_generators_of(layers: Iterable[Layer]) -> list[object]:
    """tf-keras's. Each trace of such a layer takes its generator's next seed."""
    generators = [vars(layer).get("_random_generator") for layer in layers]
    return [generator for generator in generators if generator is not None]


def variables_of_generators(generators: Iterable[object]) -> list[Variable]:
    """tf-keras does not list them among a model's variables."""
    stateful = [getattr(generator, "_generator", None) for generator in generators]
    return [generator.state for generator in stateful if generator is not None]


def copy_if_reshuffled(data: Any) -> Any:
    """A copy of a `tf.data.Dataset` that leaves the original's shuffling where it is.

    Every such copy gives the same batches. Any other data is returned as it is.
    """
    if not _is_reshuffled(data):
        return data
    tf = sys.modules["tensorflow"]
    serialize = _TENSORFLOW.get(data, "_as_serialized_graph")
    try:
        text = serialize(external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE)
        graph = tf.compat.v1.GraphDef.FromString(text.numpy())
        _give_shuffles_their_own_generators(graph, tf)
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except tf.errors.OpError as error:
        raise ValueError(
            "tune: the trials would change how this data set is shuffled, and it cannot be copied, "
            "as one that holds over 2 GB cannot. Pass the arrays themselves"
        ) from error
    return tf.data.experimental.from_variant(variant, data.element_spec)


def _is_reshuffled(data: Any) -> bool:
    """Whether each pass over it moves a generator on, which nothing can set back."""
    if not (hasattr(data, "_variant_tensor") and hasattr(data, "_inputs")):
        return False
    if getattr(data, "_reshuffle_each_iteration", False):
        return True
    return any(map(_is_reshuffled, data._inputs()))


def _give_shuffles_their_own_generators(graph: Any, tf: ModuleType) -> None:
    """Version 3 of the shuffling operation shares a generator, and version 1 keeps its own."""
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op != "ShuffleDatasetV3":
            continue
        node.op = "ShuffleDataset"
        del node.input[4]  # The shared generator.
        seeds = [nodes[name].attr["value"].tensor for name in node.input[2:4]]
        if not any(map(tf.make_ndarray, seeds)):  # Two zeros ask for a random seed.
            seeds[0].CopyFrom(tf.make_tensor_proto(1, tf.int64))


def skip_side_effects_of_fit(model: Model, data: object, patches: Patches) -> None:
    """For a fit that makes no update, and is run only to measure its length."""
    # On JAX, even such a fit ends by copying an average over the weights.
    patches.set(model.optimizer, "finalize_variable_values", lambda *_: None)
    if isinstance(data, keras.utils.Sequence):  # Every fit begins by calling it.
        patches.set(data, "on_epoch_end", lambda *_: None)
