"""Run each adapter's tests at the oldest versions that pyproject.toml allows.

Usage: python tests/floors.py [NAME ...]. Each set of floors is installed over the development
environment, in a folder of its own under build/floors.
"""

import re
import subprocess
import sys
from os import environ

import tomllib
from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [*PROJECT["dependencies"], *map(" ".join, PROJECT["optional-dependencies"].values())]
FLOORS = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(DECLARED)))

KERAS = ["adapters/test_keras_callback.py", "adapters/test_keras_resume.py"]
KERAS += ["adapters/test_keras_rollback.py", "adapters/test_keras_schedules.py"]
TORCH = [f"adapters/test_torch_{name}.py" for name in ("groups", "losses", "resume", "rollback")]
FOR_OLD_NUMPY = ["contourpy==1.2.0", "scipy==1.10.1", "pandas==2.0.3"]

# The packages at their floors, what those need beside them, the tests, and the Keras backend.
SETS = {
    "jax": (
        ["jax"],
        ["jaxlib=={jax}", "optax==0.2.4", "chex==0.1.87", "toolz", "etils"],
        ["adapters/test_jax.py"],
        "jax",
    ),
    "keras": (["keras", "jax"], ["jaxlib=={jax}"], KERAS, "jax"),
    "lightning": (
        ["lightning"],
        ["pytorch-lightning=={lightning}"],
        ["adapters/test_lightning.py"],
        "",
    ),
    "transformers": (
        ["transformers", "accelerate"],
        ["huggingface-hub<1", "tokenizers==0.22.*"],
        # Its own layer-wise scheduler fails under a recent torch, before any callback runs.
        ["adapters/test_transformers.py", "-k", "not layer_wise"],
        "",
    ),
    "torch": (["torch"], [], [*TORCH, "-k", "not transformers and not lightning"], ""),
    "tensorflow": (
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
        ["adapters/test_tf1.py", "adapters/test_tensorpack.py"],
        "tensorflow",
    ),
    "core": (
        ["numpy", "beautifulsoup4", "pyarrow", "regex", "scipy", "click", "rich", "matplotlib"],
        [*FOR_OLD_NUMPY, "pyparsing==3.1.1", "pytz"],
        ["core/test_schedules.py", "logs"],
        "",
    ),
}


def passes(name):
    at_floor, beside, tests, backend = SETS[name]
    folder = ROOT / "build" / "floors" / name
    pins = [f"{each}=={FLOORS[each]}" for each in at_floor] + [
        pin.format_map(FLOORS) for pin in beside
    ]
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
    subprocess.run([*pip, *(["--no-deps"] * (name != "torch")), *pins], check=True)
    print(f"{name}: {', '.join(pins)}", flush=True)
    env = {
        **environ,
        "PYTHONPATH": str(folder),
        "KERAS_BACKEND": backend or "torch",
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
    return subprocess.run([*pytest, *tests], cwd=ROOT / "tests", env=env).returncode == 0


if __name__ == "__main__":
    failed = [name for name in sys.argv[1:] or SETS if not passes(name)]
    sys.exit(f"These floors fail: {', '.join(failed)}" if failed else 0)
