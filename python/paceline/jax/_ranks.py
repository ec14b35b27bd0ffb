"""The hosts of a JAX program as ranks, for the JAX adapter and for Keras on JAX."""

import jax
import numpy as np
from jax.experimental import multihost_utils


class JaxHosts:
    talk_on_device = False  # The host waits for each message as it sends it.

    def __init__(self) -> None:
        self.size = jax.process_count()
        self.index = jax.process_index()

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        # They travel as their bits, since JAX would round them to float32.
        with jax.transfer_guard("allow"):
            bits = multihost_utils.process_allgather(np.array(values, np.float64).view(np.uint32))
        sums: list[float] = np.array(bits).view(np.float64).sum(0).tolist()
        return sums


def several_hosts() -> JaxHosts | None:
    return JaxHosts() if jax.process_count() > 1 else None
