"""What the driver may ask of a Keras model."""

from collections.abc import Callable, Sequence
from typing import Any

from paceline._driver import Host
from paceline._driver.dashboards import telling
from paceline._driver.host import Decision
from paceline._driver.ranks import Ranks, is_first
from paceline.keras._flavours import backend_of
from paceline.keras._weights import KerasWeights


class KerasHost(Host):
    restorer = "host"
    resume_advice = "Save the model as .keras, and import paceline.keras before loading it"

    def __init__(
        self, model: Callable[[], Any], on_restore: Callable[[], None], boards: Sequence[Any]
    ) -> None:
        """`model` gives the model with its variables current, which on JAX takes a copy.

        `boards` are the fit's TensorBoard callbacks.
        """
        self._model, self._on_restore, self._boards = model, on_restore, boards
        self._weights: KerasWeights | None = None
        self._hosts = None
        if backend_of(model()) == "jax":
            from paceline._driver.jax_hosts import several_hosts

            self._hosts = several_hosts()

    def ranks(self) -> Ranks | None:
        return self._hosts

    def weights(self, also: Sequence[Any] = ()) -> KerasWeights:
        self._weights = self._weights or KerasWeights(self._model, also, self._on_restore)
        return self._weights

    def announce(self, decision: Decision) -> None:
        if decision.line is not None and is_first(self._hosts):
            print(f"\n{decision.line}")  # The progress bar's line is not finished.
        self.write_to_boards("scalar", decision.as_metrics(), decision.event.step)

    def write_to_boards(self, kind: str, values: dict[str, Any], step: int) -> None:
        """Not through the epoch's logs, since `History` would get series of unequal lengths."""
        for board in self._boards:
            with telling(board), board._train_writer.as_default():
                from tensorflow import summary

                with summary.record_if(True):
                    for name, value in values.items():
                        getattr(summary, kind)(name, value, step=step)
