"""The GPU check, for a machine that may have no network and no `make`.

    python3 tests/gpu.py wheels    fetches the build and test tools into build/wheels
    python3 tests/gpu.py build     builds paceline into build/gpu from those, with no network
    python3 tests/gpu.py           builds it, and runs the GPU tests and the GPU benchmark
    python3 tests/gpu.py cpu       the same with no GPU: the simulated device, and a tiny benchmark

The benchmark's table is saved in build/gpu, as gpu.csv and gpu-machine.csv.

The Python that runs it brings torch for CUDA and NumPy, and the machine a compiler and CMake.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS, TARGET = ROOT / "build" / "wheels", ROOT / "build" / "gpu"
TOOLS = ["scikit-build-core>=0.11", "pybind11>=3.0", "ninja", "pytest>=7", "pytest-benchmark"]
LIBRARIES = ["beautifulsoup4>=4.14.2", "psutil>=5.9.4", "tqdm"]  # What paceline needs, but NumPy.
# Only Python 3.10 needs these, and the wheels may be fetched by another version.
BACKPORTS = ["exceptiongroup", "tomli", "typing-extensions"]


def python(*arguments):
    """Runs it with what is in build/gpu first on its paths, and returns the exit status."""
    env = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's plugins may need another pytest.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX shares the GPU with torch.
    }
    for name, folder in ("PYTHONPATH", TARGET), ("PATH", TARGET / "bin"):
        env[name] = os.pathsep.join(filter(None, [str(folder), env.get(name)]))
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=env).returncode


def pip(*arguments):
    if python("-m", "pip", "--quiet", "--disable-pip-version-check", *arguments):
        sys.exit(f"pip {arguments[0]} failed")


def wheels():
    shutil.rmtree(WHEELS, ignore_errors=True)
    pip("download", "--dest", WHEELS, "--only-binary=:all:", *TOOLS, *LIBRARIES)
    # With no platform, pip takes the pure wheel of a package that also has compiled ones.
    pip("download", "--dest", WHEELS, "--no-deps", "--platform=any", *BACKPORTS)


def build():
    if not any(WHEELS.glob("*.whl")):
        sys.exit(
            "build/wheels is empty: run `python3 tests/gpu.py wheels` where there is a network"
        )
    if shutil.which("cmake") is None:
        sys.exit("CMake is not on the PATH")
    shutil.rmtree(TARGET, ignore_errors=True)
    install = ["install", "--no-index", "--upgrade", "--no-warn-conflicts", "--target", TARGET]
    pip(*install, "--find-links", WHEELS, *TOOLS, *LIBRARIES)
    # An isolated build would hide a CMake that pip has installed.
    pip(*install, "--no-deps", "--no-build-isolation", ROOT)


def check():
    if python("-c", "import sys, numpy, torch; sys.exit(not torch.cuda.is_available())"):
        sys.exit(f"{sys.executable} needs NumPy, and a torch that sees a GPU")
    build_and_run(["tests/adapters/test_torch_gpu.py", "tests/adapters/test_torch_gpu_steps.py"])


def check_without_gpu():
    os.environ["PACELINE_BENCH_DEVICE"] = "cpu"
    build_and_run(["tests/adapters/test_simulated_cuda.py"])


def build_and_run(test_files):
    build()
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    # tests/conftest.py needs hypothesis, which these tests do not.
    tests = python(*pytest, "--noconftest", *test_files)
    timing = ["-p", "pytest_benchmark.plugin", "--benchmark-quiet", "bench/test_7_gpu.py"]
    timing.append(f"--table={TARGET / 'gpu.csv'}")
    sys.exit(python(*pytest, *timing) or tests)


if __name__ == "__main__":
    steps = {"wheels": wheels, "build": build, "check": check, "cpu": check_without_gpu}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", nargs="?", choices=steps, default="check")
    steps[parser.parse_args().step]()
