"""Imports run one way, as docs/architecture.md draws them."""

import ast
import re

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "python" / "paceline"
ADAPTERS = {"torch", "lightning", "transformers", "keras", "tensorpack", "tf1", "jax"}
# What each part may import besides itself and the framework-free modules.
ALLOWED = {"lightning": {"torch"}, "transformers": {"torch"}, "cli": {"logs"}, "__main__": {"cli"}}
CPP_ALLOWED = {"state": set(), "schedule": set(), "stats": {"state"}}
CPP_ALLOWED["detectors"] = CPP_ALLOWED["divergence"] = {"detectors", "stats", "state"}
CPP_ALLOWED["search"] = {"detectors", "schedule", "stats", "state"}
CPP_ALLOWED["control"] = CPP_ALLOWED["actions"] = {"control", "search", *CPP_ALLOWED["search"]}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: path.stem)
def test_a_python_module_imports_only_from_below(path):
    part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    used = {name.split(".")[1] for name in imports_in(path) if name.startswith("paceline.")}
    assert used & {*ADAPTERS, "logs", "cli"} <= {part, *ALLOWED.get(part, [])}


@pytest.mark.parametrize("part", sorted(ADAPTERS))
def test_an_adapter_uses_a_driver_and_none_of_its_private_members(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    assert "Driver" in text or "TrainerCallbackBase" in text
    assert re.findall(r"controller\._\w+|_driver\._\w+", text) == []


def test_the_cpp_core_includes_only_from_below_and_the_standard_library():
    sources = [p for top in ("src", "include") for p in (ROOT / "cpp" / top).rglob("*/*.?pp")]
    assert len(sources) > 30
    for path in sources:
        text, folder = path.read_text(encoding="utf-8"), path.parent.name
        assert set(re.findall(r"#include <(.*[./].*)>", text)) <= {"immintrin.h"}
        used = set(re.findall(r'#include "(?:paceline/)?(\w+)/', text))
        assert folder == "paceline" or used <= {folder, *CPP_ALLOWED[folder]}, path


def test_importing_paceline_loads_nothing_but_the_standard_library():
    code = "import sys; old = {*sys.modules}; import paceline; new = {*sys.modules} - old\n"
    code += "print({name.partition('.')[0] for name in new} - sys.stdlib_module_names)"
    assert run_python("-c", code) == "{'paceline'}\n"


def test_shared_helpers_come_from_support_modules_and_not_from_other_tests():
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "bench").rglob("*.py")]
    imported = [(path.name, name) for path in paths for name in imports_in(path)]
    assert [pair for pair in imported if pair[1].startswith(("test_", "tests."))] == []
