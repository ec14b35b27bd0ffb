"""Each way of installing works in a clean environment, outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run, run_python

BUILD = {"CMAKE_BUILD_PARALLEL_LEVEL": "2"}
# The wheel is built as a user's is. Optimising the other builds would double their time.
QUICK_BUILD = BUILD | {
    "SKBUILD_CMAKE_BUILD_TYPE": "None",
    "SKBUILD_CMAKE_DEFINE": "CMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF",
}
EXTRAS = {"tf1": "tensorflow"} | {
    name: name for name in ["torch", "lightning", "transformers", "keras", "tensorpack", "jax"]
}


@pytest.fixture(scope="module")
def pythons():
    """The supported Pythons on this machine, oldest first."""
    candidates = [sys.executable, *(shutil.which(f"python3.{minor}") for minor in range(10, 20))]
    if shutil.which("pyenv"):
        candidates += Path(run("pyenv", "root").strip()).glob("versions/3.1[0-9].*/bin/python")
    found = {}
    for python in filter(None, candidates):
        probe = [python, "-c", "import ensurepip, sys; print(sys.version_info.minor)"]
        if (done := subprocess.run(probe, capture_output=True)).returncode == 0:
            found.setdefault(int(done.stdout), python)
    return [found[minor] for minor in sorted(found)]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run_python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


def install(python, folder, *requirements):
    if not (folder / "env").exists():
        run(python, "-m", "venv", folder / "env")
    pip = [folder / "env/bin/python", "-m", "pip", "install", "--no-compile"]
    run(*pip, *requirements, env=QUICK_BUILD, cwd=folder, timeout=1800)
    return folder / "env/bin"


def check_the_readme_and_the_command(scripts, folder):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    assert "stop" in run(scripts / "python", "-c", example, cwd=folder)
    run(scripts / "paceline", "show", "linear(1, 0, 9)", "--steps", 9, "-o", "a.csv", cwd=folder)
    assert "Match" in run(scripts / "paceline", "check", "a.csv", "linear(1, 0, 9)", cwd=folder)
    assert "┤" in run(scripts / "paceline", "show", "step", "--steps", 9, env={"PYTHONUTF8": "1"})


def check_the_core(scripts, folder):
    """The parts that depend on Python's version: the calling conventions, `ast` and pickles."""
    names = "call_slots", "parsing", "parse_plan", "state", "control_file", "life_of_a_run"
    tests = [*(ROOT / f"tests/core/test_{name}.py" for name in names), "-p", "no:cacheprovider"]
    assert " passed" in run(scripts / "pytest", *tests, cwd=folder, env={"PACELINE_EXAMPLES": "30"})


def test_a_wheel_needs_no_framework_and_names_each_missing_extra(sdist, tmp_path):
    run_python(
        "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", sdist, cwd=tmp_path, env=BUILD
    )
    (wheel,) = tmp_path.glob("*.whl")
    scripts = install(sys.executable, tmp_path, wheel)
    installed = run(scripts / "pip", "freeze").splitlines()
    assert [re.match(r"\w+", line)[0] for line in installed] == [
        "beautifulsoup4",
        "numpy",
        "paceline",
        "soupsieve",
        "typing_extensions",
    ]
    assert len([*tmp_path.rglob("paceline/py.typed"), *tmp_path.rglob("paceline/_core.pyi")]) >= 2
    attempts = {f"import paceline.{module}": extra for module, extra in EXTRAS.items()}
    attempts["import paceline; paceline.plot(1, 5)"] = "plot"
    (tmp_path / "table.csv").write_text("step,loss\n1,2\n")
    attempts["import paceline.logs; paceline.logs.read('table.csv')"] = "logs"
    attempts["import paceline.cli; paceline.cli.main()"] = "cli"
    for code, extra in attempts.items():
        with pytest.raises(AssertionError, match=rf"Error: .* install paceline\[{extra}\]"):
            run(scripts / "python", "-c", code, cwd=tmp_path)
    check_the_readme_and_the_command(install(sys.executable, tmp_path, f"{wheel}[cli]"), tmp_path)


def test_the_sdist_on_the_oldest_python(sdist, pythons, tmp_path):
    scripts = install(pythons[0], tmp_path, f"{sdist}[cli]", "pytest", "hypothesis")
    check_the_readme_and_the_command(scripts, tmp_path)
    check_the_core(scripts, tmp_path)


def test_a_git_url_on_the_newest_python(pythons, tmp_path):
    url = f"paceline[cli] @ git+{ROOT.as_uri()}"  # It installs what is committed.
    scripts = install(pythons[-1], tmp_path, url, "pytest", "hypothesis")
    check_the_readme_and_the_command(scripts, tmp_path)
    check_the_core(scripts, tmp_path)


def test_a_cpp_program_uses_the_installed_core_through_cmake(tmp_path):
    cmake, prefix = Path(sys.executable).with_name("cmake"), tmp_path / "prefix"
    run(cmake, "-S", ROOT, "-B", tmp_path / "core", "-DCMAKE_BUILD_TYPE=None")
    run(cmake, "--build", tmp_path / "core", env=BUILD)
    run(cmake, "--install", tmp_path / "core", "--prefix", prefix)
    run(cmake, "-S", ROOT / "examples/cpp", "-B", tmp_path / "use", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(cmake, "--build", tmp_path / "use")
    assert run(tmp_path / "use" / "train").splitlines() == [
        "step 150: cut, rate 0.01",
        "step 200: cut, rate 0.001",
        "step 250: stop, rate 0.001",
    ]
