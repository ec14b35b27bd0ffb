"""`tune` for a Keras model."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from paceline._support.patches import Patches
from paceline._support.ranks import Ranks
from paceline.keras import _internals
from paceline.keras._backends import backend_for
from paceline.keras._callback import Scheduler
from paceline.keras._flavours import Model, backend_of, keras_of, loaded_kerases
from paceline.keras._host import ranks_of
from paceline.keras._internals import copy_if_reshuffled
from paceline.keras._random_draws import DataAndSeeds
from paceline.keras._state import KerasState
from paceline.keras._trial_scheduler import TrialScheduler
from paceline.tuning._journal import JournalPath
from paceline.tuning._result import Tuning
from paceline.tuning._trainers import Measured, Mode, PlanOfRun, TrainerTrials, spread

_SET_BY_FIT = ("history", "stop_training", "train_function", "test_function")


def tune(
    model: Model,
    *fit_arguments: object,
    budget: float = 1.0,
    start: float | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    progress: bool | None = None,
    journal: JournalPath = None,
    **fit_options: object,
) -> Tuning:
    """Find the peak rate for `model.fit` by short trials, and leave the model as it was.

    All trials share one compiled step. The draws of a Keras layer that is used inside a `tf.data`
    pipeline cannot be put back.

    >>> def train(model, x, y):
    ...     model.fit(x, y, epochs=5, callbacks=[Scheduler(tune(model, x, y, epochs=5).plan)])

    Args:
        model: A compiled model, whose optimizer has made no update. It is built if need be.
        fit_arguments, fit_options: As for `model.fit`. Its callbacks do not run in the trials.
        budget: The most that all trials may cost, in whole runs.
        start: The first rate to try. By default it is the optimizer's own.
        metric: What to judge by, such as "val_accuracy", or "loss" for the training loss. By
            default it is the loss on a part of the validation data, if there is any.
        mode: "min" or "max". By default the metric's name says.
        progress: False for no bar and no scores. Only the first host shows them.
        journal: A file that keeps each finished trial, so that an interrupted search can go on.
    """
    if not isinstance(model, tuple(flavour.Model for flavour in loaded_kerases())):
        raise TypeError(f"tune: model must be a Keras model, got {type(model).__name__}")
    signature = inspect.signature(keras_of(model).Model.fit)
    _, *named_arguments = signature.bind(model, *fit_arguments, **fit_options).arguments.items()
    options = dict(named_arguments)
    _check_can_be_put_back(model, options)
    return _Trials(model, options, metric).tune(start, budget, mode, progress, journal)


class _Trials(TrainerTrials):
    def __init__(self, model: Model, options: dict[str, Any], metric: str | None) -> None:
        """`options` are the arguments of `fit`, by name."""
        self._data = [options.get("x"), options.get("validation_data")]
        super().__init__(KerasState(lambda: model, data=self._data), metric)
        self._model = model
        # It validates in no epoch, but a `validation_split` is still kept out of the training.
        self._options: dict[str, Any] = options | {"verbose": 0, "validation_freq": []}
        self._scheduler = TrialScheduler()
        self._set_by_fit = {name: vars(model).get(name) for name in _SET_BY_FIT}
        self._weight_count = 0

    def measure(self, plan: PlanOfRun) -> None:
        """It builds the model as the run would have, and that alone is not undone."""
        model = self._model
        x = self._options.get("x")
        before = DataAndSeeds(model, self._data)
        is_tensorflow = backend_of(model) == "tensorflow"
        own = {"x": copy_if_reshuffled(x) if is_tensorflow else x, "callbacks": [Scheduler(plan)]}
        try:
            with Patches() as patches, contextlib.suppress(Measured):
                _internals.skip_side_effects_of_fit(model, x, patches)
                model.fit(**self._options | own)
        except BaseException:
            before.restore()
            raise
        # On JAX and torch, `fit` has built the model, with a batch that no later fit will draw for
        # that. On TensorFlow only the first update would build it, so it is built separately.
        if is_tensorflow:
            before.restore()
            self._build_by_evaluating()
            before.restore()
        self._weight_count = len(model.weights)
        self.capture()

    def fit(self, plan: PlanOfRun) -> None:
        if backend_of(self._model) == "tensorflow":  # So that it shuffles alike in each trial.
            _internals.TensorFlowSeeds().seed_if_unseeded()
        self._scheduler.plan = plan
        own = {"x": copy_if_reshuffled(self._options.get("x")), "callbacks": [self._scheduler]}
        self._model.fit(**self._options | own)
        if len(self._model.weights) != self._weight_count:
            raise ValueError(
                "tune: this model makes weights as it trains, and they cannot be put back. Make it "
                "anew, and build all of its layers before tuning"
            )

    def evaluate(self) -> Mapping[str, float]:
        options = self._options
        if options.get("validation_data") is not None:
            metrics = self._evaluate_on(options["validation_data"], share=1)
        elif options.get("validation_split"):
            data = options["x"], options.get("y"), options.get("sample_weight")
            metrics = self._evaluate_on(data, share=options["validation_split"])
        else:
            return {}
        return {f"val_{name}": value for name, value in metrics.items()}

    def close(self) -> None:
        self._scheduler.close()
        super().close()
        vars(self._model).update(self._set_by_fit)

    def ranks(self) -> Ranks | None:
        return ranks_of(self._model)

    def _build_by_evaluating(self) -> None:
        model = self._model
        options = self._options
        if not all(layer.built for layer in model.layers or [model]):
            x = copy_if_reshuffled(options.get("x"))
            model.evaluate(x, options.get("y"), options.get("batch_size"), verbose=0, steps=1)

    def _evaluate_on(self, data: object, share: float) -> Mapping[str, float]:
        """On rows from all over the last `share` of arrays, or else on the first batches."""
        options = self._options
        batch_size = options.get("validation_batch_size") or options.get("batch_size")
        parts = keras_of(self._model).utils.unpack_x_y_sample_weight(data)
        arrays = [array for array in keras.tree.flatten(parts) if array is not None]
        steps = None
        if all(hasattr(array, "shape") for array in arrays):
            length = arrays[0].shape[0]
            first = math.floor(length * (1 - share))
            rows = slice(
                first, None, spread(length - first, self.held_out_examples(batch_size)).step
            )
            parts = keras.tree.map_structure(lambda a: None if a is None else a[rows], parts)
        else:
            wanted = self.held_out_batches(getattr(parts[0], "batch_size", batch_size))
            limits = [wanted, _length_of(parts[0]), options.get("validation_steps")]
            steps = min(limit for limit in limits if limit)
        x, y, weights = parts
        metrics: Mapping[str, float] = self._model.evaluate(
            copy_if_reshuffled(x),
            y,
            batch_size,
            verbose=0,
            sample_weight=weights,
            steps=steps,
            return_dict=True,
        )
        return metrics


def _length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _check_can_be_put_back(model: Model, options: Mapping[str, object]) -> None:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ValueError("tune: the model has no optimizer. Compile it first")
    if options.get("initial_epoch") or backend_for(model).batches_applied():
        raise ValueError(
            "tune: it tunes a run from its first update, and this one has begun. To train these "
            "weights further, compile the model with a new optimizer, and give no initial_epoch"
        )
    for name, value in vars(model).items():
        if hasattr(type(value), "apply_gradients") and value is not optimizer:
            raise ValueError(
                f"tune: the model has a second optimizer, {name}, which cannot be put back"
            )
    for name in "x", "validation_data":
        if isinstance(options.get(name), Iterator):
            raise ValueError(
                f"tune: {name} is a generator, which the trials would use up. Pass arrays, a "
                "PyDataset, a tf.data.Dataset or a DataLoader"
            )
