"""What decides a fit's batches and its random draws, apart from the model's own variables."""

from collections.abc import Sequence

from paceline._state.copies import Copy
from paceline._state.objects import AttributePolicy, Walker
from paceline._state.random_state import RandomState
from paceline.keras import _internals
from paceline.keras._flavours import Model, backend_of, keras_of


class DataAndSeeds:
    """As they are when this is made. `restore` may be called many times."""

    def __init__(self, model: Model, data: Sequence[object]) -> None:
        self._data = Walker().copy(tuple(data), _DataPolicy(keras_of(model).utils.Sequence))
        self._random_state = RandomState()
        is_tensorflow = backend_of(model) == "tensorflow"
        self._tensorflow_seeds = _internals.TensorFlowSeeds() if is_tensorflow else None

    def restore(self) -> None:
        self._data.restore(None)
        self._random_state.restore()
        if self._tensorflow_seeds is not None:
            self._tensorflow_seeds.restore()


class _DataPolicy(AttributePolicy):
    """Opens a `PyDataset`, which may shuffle its arrays in place, and torch's loaders."""

    def __init__(self, sequence_class: type) -> None:
        self._sequence_class = sequence_class

    def copy_array(self, owner: object, value: object) -> Copy | None:
        return super().copy_array(owner, value) if isinstance(owner, self._sequence_class) else None

    def opens(self, owner: object, value: object) -> bool:
        if isinstance(value, self._sequence_class):
            return True
        return any(kind.__module__.startswith("torch.utils.data") for kind in type(value).__mro__)
