"""What a session may ask of a Keras model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from paceline._driver.dashboards import ignore_tracker_errors
from paceline._driver.host import Decision, Host
from paceline._support.ranks import Ranks, is_first
from paceline.keras import _internals
from paceline.keras._flavours import Model, backend_of
from paceline.keras._other_callbacks import OtherCallbacks
from paceline.keras._state import KerasState


class KerasHost(Host):
    restorer = "host"
    resume_advice = "Save the model as .keras, and import paceline.keras before loading it"

    def __init__(
        self,
        current_model: Callable[[], Model],
        on_restore: Callable[[], None],
        others: OtherCallbacks,
    ) -> None:
        """`current_model` gives the model with its variables current, which on JAX takes a copy."""
        self._current_model = current_model
        self._on_restore = on_restore
        self._others = others
        self._ranks = ranks_of(current_model())

    def ranks(self) -> Ranks | None:
        return self._ranks

    def training_state(self, also: Sequence[object]) -> KerasState:
        return KerasState(
            self._current_model,
            also,
            on_restore=self._on_restore,
            swapped=self._others.swapped_variables,
        )

    def why_it_cannot_drop(self) -> str | None:
        if _internals.is_in_graph_mode(self._current_model()):
            return "a model in TensorFlow 1's graph mode has its training step built already"
        return None

    def announce(self, decision: Decision) -> None:
        if decision.line is not None and is_first(self._ranks):
            print(f"\n{decision.line}")  # The progress bar's line is not finished.
        self.write_to_tensorboards("scalar", decision.as_metrics(), decision.event.step)

    def write_to_tensorboards(
        self, kind: Literal["scalar", "text"], values: Mapping[str, object], step: int
    ) -> None:
        """Not through the epoch's logs, since `History` would get series of unequal lengths."""
        for board in self._others.tensorboards():
            with ignore_tracker_errors(board), _internals.train_writer(board).as_default():
                from tensorflow import summary

                with summary.record_if(True):
                    for name, value in values.items():
                        getattr(summary, kind)(name, value, step=step)


def ranks_of(model: Model) -> Ranks | None:
    """Only on JAX does each process have a loss of its own."""
    if backend_of(model) != "jax":
        return None
    from paceline.jax._ranks import several_hosts

    return several_hosts()
