"""Run each adapter's tests at the oldest versions that pyproject.toml allows.

Usage: python tests/floors.py [NAME ...]. Each set of floors is installed over the development
environment, in a folder of its own under build/floors.
"""

import re
import shutil
import subprocess
import sys
from os import environ
from typing import NamedTuple

import tomllib
from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [*PROJECT["dependencies"], *map(" ".join, PROJECT["optional-dependencies"].values())]
FLOORS = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(DECLARED)))

FOR_OLD_NUMPY = ["contourpy==1.2.0", "scipy==1.10.1", "pandas==2.0.3"]


def files(*patterns):
    return [str(path) for pattern in patterns for path in sorted((ROOT / "tests").glob(pattern))]


class Floor(NamedTuple):
    packages: list[str]  # Those at their floors.
    beside: list[str]  # What they need, in versions of their own time.
    tests: list[str]
    backend: str = "torch"  # Keras's.
    # Words in the names of tests of what this version does not have, and what that is.
    lacks: tuple[tuple[str, str], ...] = ()


SETS = {
    "jax": Floor(
        ["jax"],
        ["jaxlib=={jax}", "optax==0.2.4", "chex==0.1.87", "toolz", "etils"],
        files("adapters/test_jax*.py"),
        "jax",
    ),
    "keras": Floor(
        ["keras", "jax"],
        ["jaxlib=={jax}"],
        files("adapters/test_keras_*.py"),
        "jax",
        lacks=(
            ("orbax", "OrbaxCheckpoint"),
            ("keras3", "a way to read the HDF5 files of later versions"),
            ("a_loss_that_is_not_known", "an error that names the loss"),
        ),
    ),
    "lightning": Floor(
        ["lightning"],
        ["pytorch-lightning=={lightning}"],
        files("adapters/test_lightning*.py"),
        lacks=(
            ("an_average_that_a_callback_keeps", "EMAWeightAveraging"),
            ("callbacks_loggers_checkpoints", "EMAWeightAveraging"),
            ("save_on_exception", "that argument of ModelCheckpoint"),
        ),
    ),
    "transformers": Floor(
        ["transformers", "accelerate"],
        [
            "huggingface-hub<1",
            "tokenizers==0.22.*",
            "datasets==4.1.1",
            "peft==0.17.1",
            "trl==0.23.1",
            "torchao==0.13.0",
        ],
        files("adapters/test_transformers*.py"),
        lacks=(
            ("layer_wise", "a layer-wise scheduler that runs under a recent torch"),
            ("sigterm", "enable_jit_checkpoint"),
            ("greedy", "that kind of schedule"),
            ("(every_step and inverse_sqrt)", "a `timescale` in lr_scheduler_kwargs"),
        ),
    ),
    "torch": Floor(
        ["torch"],
        ["accelerate=={accelerate}"],
        files("adapters/test_torch_*.py"),
        lacks=(
            ("(FSDP2 or test_torch_distributed or test_torch_rescues)", "FSDP2, which those use"),
            ("(transformers or lightning or lora)", "what today's trainers and PEFT need"),
            ("(Adafactor or Muon or torchao)", "those optimizers"),
        ),
    ),
    "tensorflow": Floor(
        ["tensorflow", "numpy"],
        [
            "tf-keras==2.16.*",
            "protobuf<5",
            "ml-dtypes==0.3.*",
            "keras=={keras}.*",
            "jax==0.4.26",
            "jaxlib==0.4.26",
            *FOR_OLD_NUMPY,
        ],
        files("adapters/test_tf1.py", "adapters/test_tensorpack.py"),
        "tensorflow",
    ),
    "core": Floor(
        [
            "numpy",
            "beautifulsoup4",
            "psutil",
            "tqdm",
            "pyarrow",
            "regex",
            "scipy",
            "click",
            "rich",
            "matplotlib",
        ],
        [*FOR_OLD_NUMPY, "pyparsing==3.1.1", "pytz"],
        files("core/test_schedules.py", "core/test_snapshots.py", "core/test_tune.py", "logs"),
    ),
}


def is_installed(folder, pins):
    record = folder / "pins.txt"
    return record.exists() and record.read_text().split("\n") == pins


def passes(name):
    floor = SETS[name]
    folder = ROOT / "build" / "floors" / name
    pins = [f"{package}=={FLOORS[package]}" for package in floor.packages]
    pins += [pin.format_map(FLOORS) for pin in floor.beside]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--only-binary=:all:",
        "--upgrade",
        "--target",
        folder,
    ]
    # Only torch needs its own dependencies: its wheels load CUDA's libraries even with no GPU.
    if not is_installed(folder, pins):
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([*pip, *(["--no-deps"] * (name != "torch")), *pins], check=True)
        (folder / "pins.txt").write_text("\n".join(pins))
    print(f"{name}: {', '.join(pins)}", flush=True)
    env = {
        **environ,
        "PYTHONPATH": str(folder),
        "KERAS_BACKEND": floor.backend,
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A newer package's plugin may not be there.
    }
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "--tb=short",
        "-p",
        "no:cacheprovider",
    ]
    pytest += ["-k", " and ".join(f"not {words}" for words, _ in floor.lacks), *floor.tests]
    return subprocess.run(pytest, cwd=ROOT / "tests", env=env).returncode == 0


if __name__ == "__main__":
    failed = [name for name in sys.argv[1:] or SETS if not passes(name)]
    sys.exit(f"These floors fail: {', '.join(failed)}" if failed else 0)
