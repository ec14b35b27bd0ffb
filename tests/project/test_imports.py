"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import re

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "python" / "paceline"
ADAPTERS = {"torch", "lightning", "transformers", "keras", "tensorpack", "tf1", "jax"}
SOURCES = sorted(PACKAGE.rglob("*.py"))
# A part may import those of earlier layers, and the public modules that are in none.
LAYERS = [
    {"_core", "_support"},
    {"_state", "_parser", "_diagnosis"},
    {"_driver"},
    {"tuning", "forecasting"},
    {*ADAPTERS, "logs"},
    {"cli"},
    {"__main__"},
]
IN_SAME_LAYER = {"lightning": {"torch"}, "transformers": {"torch"}, "keras": {"jax"}}
CPP_ALLOWED = {"state": set(), "schedule": set(), "stats": {"state"}}
CPP_ALLOWED["detectors"] = CPP_ALLOWED["divergence"] = {"detectors", "stats", "state"}
CPP_ALLOWED["search"] = {"detectors", "schedule", "stats", "state"}
CPP_ALLOWED["guard"] = {"control", "stats", "state"}
CPP_ALLOWED["control"] = CPP_ALLOWED["actions"] = {"control", "search", *CPP_ALLOWED["search"]}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes_in(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("path", SOURCES, ids=module_of)
def test_a_python_module_imports_only_from_below(path):
    part = part_of(path)
    used = {name.split(".")[1] for name in imports_in(path) if name.startswith("paceline.")}
    layer = next((index for index, parts in enumerate(LAYERS) if part in parts), 4)
    forbidden = set().union(*LAYERS[layer:]) - {part, "_core", *IN_SAME_LAYER.get(part, [])}
    if part in ("logs", "cli"):
        forbidden |= ADAPTERS
    assert used & forbidden == set()


def circle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_circle_of_imports_even_inside_a_function_or_for_types():
    modules = {"paceline._core", *map(module_of, SOURCES)}
    imports = {
        module_of(path): {n if n in modules else n.rpartition(".")[0] for n in imports_in(path)}
        for path in SOURCES
    }
    assert circle_in(imports) is None
    # The check can fail.
    imports["paceline._driver.hook"].add("paceline._driver.driver")
    assert "paceline._driver.hook" in circle_in(imports)


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name) is not None


def reaches_in(path):
    """Each use of another object's private name, each patch, and each look at the call stack."""
    own_names = {"_replace", "_paceline", "_paceline_momentum"}  # NamedTuple's, and our own.
    own_names |= {
        node.attr
        for node in nodes_in(path)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    }
    for node in nodes_in(path):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "super()") or node.attr in own_names
            if is_private(node.attr) and not is_own:
                yield node.attr
            elif node.attr == "set" and "patches" in ast.unparse(node.value):
                yield "Patches.set"
        elif isinstance(node, ast.Constant) and is_private(node.value):
            yield from {node.value} - own_names
    for name in imports_in(path):
        if name.startswith(("paceline._support.internals", "gc", "keras.src", "tf_keras.src")):
            yield name


@pytest.mark.parametrize("part", sorted(ADAPTERS))
def test_only_an_adapters_internals_reach_into_its_framework(part):
    paths = [path for path in SOURCES if part_of(path) == part]
    found = {module_of(path): sorted(set(reaches_in(path))) for path in paths}
    if f"paceline.{part}._internals" in found:
        assert found.pop(f"paceline.{part}._internals")
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("*/_internals.py")), ids=part_of)
def test_the_architecture_page_lists_all_that_an_adapters_internals_do(path):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.split(f"### {part_of(path)}\n")[1].split("\n#")[0]
    listed = {
        n for row in re.findall(r"^\| (.*?) \|", section, re.M) for n in re.findall(r"`(\w+)`", row)
    }
    defined = {
        node.name
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
    }
    assert listed == defined


def test_no_module_keeps_state_of_its_own():
    """A table that starts empty is there to be filled, and `global` is there to change a name."""
    found = []
    for path in SOURCES:
        found += [module_of(path) for node in nodes_in(path) if isinstance(node, ast.Global)]
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            value = ast.unparse(node.value) if getattr(node, "value", None) else ""
            if re.fullmatch(r"\{\}|\[\]|[\w.]*(set|Set|dict|Dictionary|deque)\(.*\)", value):
                found += [] if "frozenset" in value else [f"{module_of(path)}: {value}"]
    assert found == []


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
