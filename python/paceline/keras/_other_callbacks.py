"""What the scheduler needs from the other callbacks of a fit."""

from paceline._support.ordering import with_savers_behind
from paceline.keras import _internals
from paceline.keras._flavours import Callback, Model, Variable, keras_of


class OtherCallbacks:
    """Make it in `set_model`. Outside a fit there are none."""

    def __init__(self, model: Model) -> None:
        self._callback_list = _internals.calling_callback_list(model)
        self._classes = keras_of(model).callbacks

    def move_savers_behind(self, scheduler: Callback) -> None:
        """So that they save its latest decisions. The list is this fit's own."""
        if self._callback_list is not None:
            savers = self.savers()
            self._callback_list.callbacks = with_savers_behind(
                self.all(), lambda callback: callback is scheduler, savers.__contains__
            )

    def all(self) -> list[Callback]:
        return [] if self._callback_list is None else list(self._callback_list.callbacks)

    def savers(self) -> list[Callback]:
        return self._of_class("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")

    def early_stoppers(self) -> list[Callback]:
        return self._of_class("EarlyStopping")

    def nan_terminators(self) -> list[Callback]:
        return self._of_class("TerminateOnNaN")

    def swapped_variables(self, model: Model) -> list[tuple[Variable, Variable]]:
        """The pairs that hold each other's values for now, as during a validation."""
        swappers = self._of_class("SwapEMAWeights")
        return [pair for one in swappers for pair in _internals.swapped_with_averages(one, model)]

    def tensorboards(self) -> list[Callback]:
        return self._of_class("TensorBoard")

    def rate_setters(self) -> list[Callback]:
        return self._of_class("LearningRateScheduler", "ReduceLROnPlateau")

    def modes(self) -> dict[str, str]:
        """Of the metrics that they monitor, where the program has given one."""
        return {
            callback.monitor: callback.mode
            for callback in self._of_class("EarlyStopping", "ModelCheckpoint")
            if getattr(callback, "mode", None) in ("min", "max")
        }

    def will_restore_best_weights(self) -> bool:
        return any(
            stopper.restore_best_weights and stopper.best_weights is not None
            for stopper in self.early_stoppers()
        )

    def _of_class(self, *names: str) -> list[Callback]:
        """Not every version has every class."""
        classes = tuple(getattr(self._classes, name, ()) for name in names)
        return [callback for callback in self.all() if isinstance(callback, classes)]
