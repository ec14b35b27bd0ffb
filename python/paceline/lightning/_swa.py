"""What a rollback must restore of `StochasticWeightAveraging`, besides its averaged model."""

from typing import Any


class SwaCount:
    """How many models the average is of, which sets the share of the next one."""

    def __init__(self, callback: Any, module: Any) -> None:
        self._callback, self._module = callback, module

    def state_dict(self) -> dict[str, int]:
        count = self._callback.n_averaged
        return {"count": self._callback._init_n_averaged if count is None else int(count)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The weights have been restored by now."""
        if self._callback.n_averaged is None:
            return
        self._callback.n_averaged.fill_(state["count"])
        if not state["count"]:  # An empty average holds untrained weights, and the run may end.
            self._callback.transfer_weights(self._module, self._callback._average_model)
