"""`tune` for a Keras model."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from paceline._driver.ranks import Ranks
from paceline.keras._backends import backend_for
from paceline.keras._before_trials import DataAndSeeds, ModelState
from paceline.keras._callback import Scheduler
from paceline.keras._flavours import backend_of, keras_of, loaded_kerases
from paceline.keras._tf_data import fresh_copy
from paceline.keras._trial_scheduler import TrialScheduler
from paceline.keras._updates import Updates
from paceline.tuning import Tuning
from paceline.tuning._trainers import Measured, Mode, PlanOfRun, TrainerTrials, spread

_SET_BY_FIT = "history", "stop_training", "train_function", "test_function"


def tune(
    model: Any,
    *fit_arguments: Any,
    budget: float = 1.0,
    start: float | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    progress: bool | None = None,
    **fit_options: Any,
) -> Tuning:
    """Find the peak rate for `model.fit` by short trials, and leave the model as it was.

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
        progress: False for no bar. Only the first host shows one.
    """
    if not isinstance(model, tuple(each.Model for each in loaded_kerases())):
        raise TypeError(f"tune: model must be a Keras model, got {type(model).__name__}")
    signature = inspect.signature(keras_of(model).Model.fit)
    _, *given = signature.bind(model, *fit_arguments, **fit_options).arguments.items()
    options = dict(given)
    _check_can_be_put_back(model, options)
    return _Trials(model, options, metric).tune(start, budget, mode, progress)


class _Trials(TrainerTrials):
    _state: ModelState | None = None

    def __init__(self, model: Any, options: dict[str, Any], metric: str | None) -> None:
        super().__init__(metric)
        # It validates in no epoch, but a `validation_split` is still kept out.
        self._options: dict[str, Any] = options | {"verbose": 0, "validation_freq": []}
        self._model = model
        self._x, self._scheduler = options.get("x"), TrialScheduler()
        self._data = [self._x, options.get("validation_data")]
        self._seeds = DataAndSeeds(model, self._data)
        self._set_by_fit = {name: vars(model).get(name) for name in _SET_BY_FIT}

    def measure(self, plan: PlanOfRun) -> None:
        """It builds the model as the run would have, and that alone is not undone."""
        model, options, x = self._model, self._options, self._x
        builds = backend_of(model) != "tensorflow"  # That draws a batch, as no later fit will.
        with contextlib.ExitStack() as stack:
            # On JAX, even a fit with no update ends by copying an average over the weights.
            stack.enter_context(_skipping(model.optimizer, "finalize_variable_values"))
            if isinstance(x, keras.utils.Sequence):  # Every fit begins by calling it.
                stack.enter_context(_skipping(x, "on_epoch_end"))
            stack.enter_context(contextlib.suppress(Measured))
            own = {"x": x if builds else fresh_copy(x), "callbacks": [Scheduler(plan)]}
            model.fit(**options | own)
        if builds:
            self._seeds = DataAndSeeds(model, self._data)
        elif not all(each.built for each in model.layers or [model]):
            self._seeds.restore()
            size = options.get("batch_size")
            model.evaluate(fresh_copy(x), options.get("y"), size, verbose=0, steps=1)
        self._state = ModelState(model)

    def fit(self, plan: PlanOfRun) -> None:
        assert self._state is not None
        self._seeds.seed_if_unseeded()
        self._scheduler.plan = plan
        self._model.fit(
            **self._options | {"x": fresh_copy(self._x), "callbacks": [self._scheduler]}
        )
        self._state.check_nothing_was_added()

    def close(self) -> None:
        self._scheduler.close()
        vars(self._model).update(self._set_by_fit)
        self.restore()

    def evaluate(self) -> Mapping[str, Any]:
        options = self._options
        size = options.get("validation_batch_size") or options.get("batch_size")
        data, share = options.get("validation_data"), options.get("validation_split")
        if data is None and not share:
            return {}
        if data is None:
            data = options["x"], options.get("y"), options.get("sample_weight")
        else:
            share = 1
        x, y, weights = keras_of(self._model).utils.unpack_x_y_sample_weight(data)
        arrays = [each for each in keras.tree.flatten((x, y, weights)) if each is not None]
        if all(hasattr(each, "shape") for each in arrays):
            first = math.floor((length := arrays[0].shape[0]) * (1 - (share or 0)))
            rows = slice(first, None, spread(length - first, self.held_out_examples(size)).step)
            x, y, weights = keras.tree.map_structure(
                lambda each: None if each is None else each[rows], (x, y, weights)
            )
            steps = None
        else:
            steps = self.held_out_batches(getattr(x, "batch_size", size))
            steps = min(steps, _length_of(x) or steps, options.get("validation_steps") or steps)
        metrics = self._model.evaluate(
            fresh_copy(x), y, size, 0, sample_weight=weights, steps=steps, return_dict=True
        )
        return {f"val_{name}": value for name, value in metrics.items()}

    def restore(self) -> None:
        if self._state is not None:
            self._state.restore()
        self._seeds.restore()

    def ranks(self) -> Ranks | None:
        if backend_of(self._model) != "jax":
            return None
        from paceline._driver.jax_hosts import several_hosts

        return several_hosts()


@contextlib.contextmanager
def _skipping(owner: Any, method: str) -> Iterator[None]:
    vars(owner)[method] = lambda *_: None
    try:
        yield
    finally:
        del vars(owner)[method]


def _batches_applied(model: Any) -> int:
    return Updates(backend_for(model), lambda *_: None).batches_applied()


def _length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _check_can_be_put_back(model: Any, options: Mapping[str, Any]) -> None:
    if (optimizer := getattr(model, "optimizer", None)) is None:
        raise ValueError("tune: the model has no optimizer. Compile it first")
    if options.get("initial_epoch") or _batches_applied(model):
        raise ValueError(
            "tune: it tunes a run from its first update, and this one has begun. To train these "
            "weights further, compile the model with a new optimizer, and give no initial_epoch"
        )
    for name, each in vars(model).items():
        if hasattr(each, "apply_gradients") and each is not optimizer:
            raise ValueError(
                f"tune: the model has a second optimizer, {name}, which cannot be put back"
            )
    for name in "x", "validation_data":
        if isinstance(options.get(name), Iterator):
            raise ValueError(
                f"tune: {name} is a generator, which the trials would use up. Pass arrays, a "
                "PyDataset, a tf.data.Dataset or a DataLoader"
            )
