"""What the scheduler needs from the other callbacks of a fit."""

import functools
from collections.abc import Callable
from typing import Any

_SAVES = "_save_model", "_backup"  # The second is tf-keras's BackupAndRestore's.


class OtherCallbacks:
    def __init__(self, owner: Any, keras: Any) -> None:
        """`owner` is the fit's `CallbackList`, or None."""
        self._owner, self._kinds = owner, keras.callbacks

    def all(self) -> list[Any]:
        return list(getattr(self._owner, "callbacks", ()))

    def boards(self) -> list[Any]:
        return self._of("TensorBoard")

    def rate_setters(self) -> list[Any]:
        return self._of("LearningRateScheduler", "ReduceLROnPlateau")

    def modes(self) -> dict[str, str]:
        monitors = self._of("EarlyStopping", "ModelCheckpoint")
        return {m.monitor: m.mode for m in monitors if getattr(m, "mode", None) in ("min", "max")}

    def restore_best_weights(self) -> bool:
        stoppers = self._of("EarlyStopping")
        return any(each.restore_best_weights and each.best_weights is not None for each in stoppers)

    def hold_saves(self, allows: Callable[[Any, Callable[[], object]], bool]) -> None:
        def guarded(saver: Any, save: Any, *args: Any, **kwargs: Any) -> None:
            if allows(saver, functools.partial(save, *args, **kwargs)):
                save(*args, **kwargs)

        self.release_saves()
        for saver in self._of("ModelCheckpoint", "BackupAndRestore"):
            name = next(name for name in _SAVES if hasattr(saver, name))
            vars(saver)[name] = functools.partial(guarded, saver, getattr(saver, name))

    def release_saves(self) -> None:
        for saver in self._of("ModelCheckpoint", "BackupAndRestore"):
            for name in _SAVES:
                vars(saver).pop(name, None)

    def _of(self, *names: str) -> list[Any]:
        kinds = tuple(getattr(self._kinds, name) for name in names)
        return [each for each in self.all() if isinstance(each, kinds)]
