"""Each way of installing works in a clean environment, outside the checkout.

They share one build of the C++: that of the sdist's files, for the oldest Python on this machine.
"""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tomllib
from support import ROOT, run, run_python

EXTRAS = {"tf1": "tensorflow"} | {
    name: name for name in ["torch", "lightning", "transformers", "keras", "tensorpack", "jax"]
}


@pytest.fixture(scope="module")
def oldest_python():
    candidates = [sys.executable, *(shutil.which(f"python3.{minor}") for minor in range(10, 20))]
    if shutil.which("pyenv"):
        candidates += Path(run("pyenv", "root").strip()).glob("versions/3.1[0-9].*/bin/python")
    found = {}
    for python in filter(None, candidates):
        probe = [python, "-c", "import ensurepip, sys; print(sys.version_info.minor)"]
        if (done := subprocess.run(probe, capture_output=True)).returncode == 0:
            found.setdefault(int(done.stdout), python)
    return found[min(found)]


class SharedBuild:
    """An environment whose pip takes the compiled part of any source from one CMake build."""

    def __init__(self, python, folder):
        run_python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
        (self.sdist,) = folder.glob("*.tar.gz")
        with tarfile.open(self.sdist) as archive:
            archive.extractall(folder, filter="data")
        self.source = folder / self.sdist.name.removesuffix(".tar.gz")
        self.build, self.scripts = folder / "build", new_environment(python, folder)
        project = tomllib.loads((self.source / "pyproject.toml").read_text("utf-8"))
        self.pip("install", "--no-compile", *project["build-system"]["requires"], "cmake", "ninja")
        self.pip("wheel", "--no-deps", "--wheel-dir", folder, self.sdist)
        (self.wheel,) = folder.glob("*.whl")
        self.pip("install", "--no-compile", f"{self.wheel}[cli]")

    def pip(self, command, *arguments):
        settings = {
            "CMAKE_BUILD_PARALLEL_LEVEL": "2",
            "SKBUILD_BUILD_DIR": str(self.build),
            "SKBUILD_CMAKE_SOURCE_DIR": str(self.source),
            # The other tests run an optimised build, and optimising this would double its time.
            "SKBUILD_CMAKE_BUILD_TYPE": "None",
            "SKBUILD_CMAKE_DEFINE": "CMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF",
        }
        pip = [self.scripts / "pip", command, "--no-build-isolation"]
        run(*pip, *arguments, env=settings, cwd=self.build.parent, timeout=1800)

    def install(self, file_or_url, *others):
        run(self.scripts / "pip", "uninstall", "--yes", "paceline")
        self.pip("install", "--no-compile", file_or_url, *others)
        return self.scripts

    def compile_times(self):
        return {path: path.stat().st_mtime_ns for path in self.build.glob("_core.*")}


@pytest.fixture(scope="module")
def shared(oldest_python, tmp_path_factory):
    return SharedBuild(oldest_python, tmp_path_factory.mktemp("shared"))


def new_environment(python, folder):
    run(python, "-m", "venv", folder / "env")
    return folder / "env/bin"


@pytest.mark.parametrize("way", ["wheel", "sdist", "git URL"])
def test_it_installs_and_runs_the_readmes_first_example_and_the_command(way, shared, tmp_path):
    address = {
        "wheel": shared.wheel,
        "sdist": shared.sdist,
        "git URL": f"git+{ROOT.as_uri()}",  # It installs what is committed.
    }[way]
    compiled = shared.compile_times()
    scripts = shared.install(address)
    assert shared.compile_times() == compiled != {}

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    program = f"{example}\nimport paceline; print(paceline.__file__)"
    assert str(scripts.parent) in run(scripts / "python", "-c", program, cwd=tmp_path)
    paceline, line = scripts / "paceline", "linear(1, 0, 9)"
    run(paceline, "show", line, "--steps", 9, "-o", "a.csv", cwd=tmp_path)
    assert "Match" in run(paceline, "check", "a.csv", line, cwd=tmp_path)
    assert "┤" in run(paceline, "show", "step", "--steps", 9, env={"PYTHONUTF8": "1"})


def test_git_has_every_file_that_the_shared_build_compiles(shared):
    files = [path for path in (shared.source / "cpp").rglob("*") if path.is_file()]
    tracked = run("git", "ls-files", "cpp", cwd=ROOT).splitlines()
    assert {path.relative_to(shared.source).as_posix() for path in files} == set(tracked)


def test_what_depends_on_pythons_version_works_on_the_oldest(shared, tmp_path):
    """That is the calling conventions, `ast` and pickles."""
    scripts = shared.install(shared.wheel, "pytest", "hypothesis")
    names = "call_slots", "parsing", "parse_plan", "state", "control_file", "life_of_a_run"
    tests = [*(ROOT / f"tests/core/test_{name}.py" for name in names), "-p", "no:cacheprovider"]
    printed = run(scripts / "pytest", *tests, cwd=tmp_path, env={"PACELINE_EXAMPLES": "30"})
    assert " passed" in printed


def test_a_wheel_needs_no_framework_and_names_each_missing_extra(shared, oldest_python, tmp_path):
    scripts = new_environment(oldest_python, tmp_path)
    run(scripts / "pip", "install", "--no-compile", shared.wheel)
    installed = run(scripts / "pip", "freeze").splitlines()
    assert [re.match(r"\w+", line)[0] for line in installed] == [
        "beautifulsoup4",
        "numpy",
        "paceline",
        "psutil",
        "soupsieve",
        "tqdm",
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


def test_a_cpp_program_uses_the_installed_core_through_cmake(shared, tmp_path):
    cmake, prefix = shared.scripts / "cmake", tmp_path / "prefix"
    run(cmake, "-S", shared.source, "-B", tmp_path / "without-python")
    run(cmake, "--install", shared.build, "--component", "core", "--prefix", prefix)
    run(cmake, "-S", ROOT / "examples/cpp", "-B", tmp_path / "use", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(cmake, "--build", tmp_path / "use")
    assert run(tmp_path / "use" / "train").splitlines() == [
        "step 150: cut, rate 0.01",
        "step 200: cut, rate 0.001",
        "step 250: stop, rate 0.001",
    ]
