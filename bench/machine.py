"""The machine and the versions that a figure was measured with."""

import functools
import os
import platform
from collections.abc import Iterator
from importlib.metadata import distributions

import cpuinfo
import torch
from tables import Row

PACKAGES = (
    "numpy",
    "torch",
    "lightning",
    "transformers",
    "keras",
    "tensorflow",
    "jax",
    "optax",
    "tensorpack",
    "dlib",
    "pandas",
    "pyarrow",
    "optuna",
    "prodigyopt",
    "schedulefree",
    "ai2-olmo-core",
)


@functools.cache
def processor() -> str:
    """Its name, and the instructions that torch uses on it. Those change how sums are rounded."""
    name = cpuinfo.get_cpu_info()["brand_raw"]
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"


def machine_table() -> Iterator[Row]:
    yield "Part", "Value"
    yield "Processor", processor()
    yield "Cores", os.cpu_count()
    if torch.cuda.is_available():
        yield "GPU", torch.cuda.get_device_name()
    yield "Python", platform.python_version()
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    for name in PACKAGES:
        if name in installed:
            yield name, installed[name]
