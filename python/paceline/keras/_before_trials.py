"""A Keras model as it was before `tune`'s trials, so that it can be put back after each."""

import random
import sys
from collections.abc import Sequence
from typing import Any

from keras.src.backend.common import global_state

from paceline._support.random_state import RandomState
from paceline.keras._flavours import backend_of, innermost, is_tf_keras, keras_of
from paceline.keras._saved_state import slot_of
from paceline.keras._weights import KerasWeights
from paceline.tuning._attributes import Attributes

_GLOBAL_GENERATOR = "global_seed_generator"


class DataAndSeeds:
    """What decides the batches and the random draws, apart from the model's own variables."""

    def __init__(self, model: Any, data: Sequence[Any]) -> None:
        def is_sequence(each: object) -> bool:
            return isinstance(each, keras_of(model).utils.Sequence)

        def opens(each: object) -> bool:
            packages = (kind.__module__ for kind in type(each).__mro__)
            return is_sequence(each) or any(n.startswith("torch.utils.data") for n in packages)

        self._attributes, self._random = Attributes([data], opens, is_sequence), RandomState()
        self._context = None
        if backend_of(model) == "tensorflow":
            self._context = sys.modules["tensorflow.python.eager.context"].context()
            self._seed = self._context._seed
            self._op_seeds = getattr(self._context, "_rng", random.Random()).getstate()

    def restore(self) -> None:
        self._attributes.restore()
        self._random.restore()
        if self._context is not None:
            self._context._set_global_seed(self._seed)  # It also drops the random kernels' counts.
            self._context._rng.setstate(self._op_seeds)

    def seed_if_unseeded(self) -> None:
        """Until `restore`, so that TensorFlow shuffles alike in each trial."""
        if self._context is not None and self._seed is None:
            self._context._set_global_seed(0)


class ModelState:
    """Of a model that has been built."""

    def __init__(self, model: Any) -> None:
        self._model = model
        weights = {id(each) for each in model.weights}
        others = [each for each in model.variables if id(each) not in weights]  # Layers' seeds.
        generators = []
        if is_tf_keras(model):  # Each trace of such a layer takes its generator's next seed.
            layers = model._flatten_layers()
            generators = [*filter(None, (vars(each).get("_random_generator") for each in layers))]
            others += _unlisted_variables(model.optimizer, generators)
        else:
            self._global_generator = global_state.get_global_attribute(_GLOBAL_GENERATOR)
            others += [self._global_generator.state] if self._global_generator else []
        self._attributes = Attributes([slot_of(model), *generators], lambda _: False)
        # On JAX an error can leave any variable empty, so the frozen ones are copied too.
        self._weights = KerasWeights(lambda: model, [model, *others], lambda: None)
        self._snapshot, self._count = self._weights.snapshot(), len(model.weights)

    def check_nothing_was_added(self) -> None:
        if len(self._model.weights) != self._count:
            raise ValueError(
                "tune: this model makes weights as it trains, and they cannot be put back. Make it "
                "anew, and build all of its layers before tuning"
            )

    def restore(self) -> None:
        if backend_of(self._model) == "jax":  # An error leaves a fit's state in place.
            vars(self._model).update(_jax_state=None, _jax_state_synced=True)
        if not is_tf_keras(self._model):  # It is made at its first use.
            global_state.set_global_attribute(_GLOBAL_GENERATOR, self._global_generator)
        self._attributes.restore()
        self._weights.restore(self._snapshot)


def _unlisted_variables(optimizer: Any, generators: list[Any]) -> list[Any]:
    """tf-keras lists neither the rate, nor a loss scale, nor a generator's state."""
    scales = getattr(getattr(optimizer, "_loss_scale", None), "_weights", {})
    stateful = filter(None, (getattr(each, "_generator", None) for each in generators))
    return [innermost(optimizer).learning_rate, *scales.values(), *(e.state for e in stateful)]
