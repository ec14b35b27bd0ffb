"""The examples in the README, the docs and the docstrings run."""

import doctest
import importlib
import inspect
import re
import shlex
import warnings

import pytest
import snapshot_sizes
from click.testing import CliRunner
from results import pages
from sphinx.cmd.build import build_main
from support import ROOT, run_python
from tables import read_csv

import paceline as pace
from paceline.cli._commands import paceline as command_line

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():  # Nor may an example draw one of our own warnings.
        warnings.filterwarnings("error", category=UserWarning, module="paceline|<string>")
        exec("\n".join(blocks(page, "python")), {})


def test_the_commands_in_the_docs_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text(
        "".join(f"step:{t} loss:{2 + 20 / (t + 9) ** 0.5} lr:0.001\n" for t in range(2000))
    )
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("paceline ")]
    assert len(commands) >= 6
    assert [each for each in commands if CliRunner().invoke(command_line, each).exit_code] == []


def test_the_site_builds_and_each_link_and_anchor_leads_somewhere(tmp_path):
    assert build_main(["--quiet", "--fail-on-warning", str(ROOT / "docs"), str(tmp_path)]) == 0
    api = (tmp_path / "api.html").read_text("utf-8")
    assert [name for name in PUBLIC if f'id="{name}"' not in api] == []


PARTS = ["logs", "torch", "lightning", "transformers", "keras", "tf1", "jax", "tensorpack"]
PUBLIC = {
    f"{module.__name__}.{name}": (getattr(module, name), module)
    for module in [pace, *(importlib.import_module(f"paceline.{part}") for part in PARTS)]
    for name in module.__all__
    if getattr(getattr(module, name), "__module__", "").startswith("paceline")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing, module = PUBLIC[name]
    home = getattr(thing.__init__ if inspect.isclass(thing) else thing, "__globals__", {})
    names = {**vars(pace), **home, **vars(module)}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(test)
    assert (failed, tried > 0) == (0, True)


def test_the_demo_learns_under_each_plan_and_draws(tmp_path):
    printed = run_python(ROOT / "examples" / "digits.py", cwd=tmp_path)
    losses = dict(re.findall(r"(.+): held-out loss ([\d.]+)", printed))
    assert len(losses) == 3
    assert max(float(losses["tune"]), float(losses["auto"])) < 0.15
    assert float(losses["The default rate"]) > 0.15
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_jax_example_survives_a_nan_batch_and_nan_weights_and_resumes(tmp_path):
    example = ROOT / "examples" / "jax_guard.py"
    first = run_python(example, tmp_path, "--stop-at", "400")
    second = run_python(example, tmp_path)
    assert "events: nonfinite nonfinite rollback\n" in first
    assert "resumed at step 400" in second
    assert float(re.search(r"held-out loss ([\d.]+)", second)[1]) < 0.2  # Chance is 2.3.


def test_the_language_model_learns_and_its_branch_cools_down(tmp_path):
    printed = run_python(ROOT / "examples" / "language_model.py", tmp_path)
    halfway, branch, main = map(float, re.findall(r"held-out loss ([\d.]+)", printed))
    low, high = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", printed).groups())
    assert 1 < low < branch < high < 3
    assert main < branch < halfway < 3


def test_the_example_of_two_rates_resumes_its_search_and_its_run_and_branches(tmp_path):
    example = ROOT / "examples" / "tune_two_rates.py"
    first = run_python(example, tmp_path, "--stop-at", "250")
    journal = (tmp_path / "tune.jsonl").read_text()
    second = run_python(example, tmp_path)
    assert second.startswith(first[: first.index("The real run")] + "Resumed at step 200\n")
    assert (tmp_path / "tune.jsonl").read_text() == journal
    cooled = float(re.search(r"halfway: ([\d.]+)", second)[1])
    final = float(re.search(r"The real run: ([\d.]+)", second)[1])
    assert final < cooled < 2.6  # With the rates that it starts from, the run ends near 2.7.


@pytest.mark.parametrize("options", [[], ["--fabric"]], ids=["accelerate", "fabric"])
def test_the_example_of_a_launcher_tunes_and_learns(options):
    printed = run_python(ROOT / "examples" / "accelerate_loop.py", *options)
    assert "Warning" not in printed
    assert float(re.search(r"The real run: ([\d.]+)", printed)[1]) < 0.05  # The variance is 1.


def test_the_table_of_snapshots_sizes_is_what_the_code_works_out():
    worked_out = [list(map(str, cells)) for cells in snapshot_sizes.table()]
    assert worked_out == read_csv(pages.DATA / "snapshot-sizes.csv")


def test_the_figures_in_the_readme_and_on_the_results_page_are_those_of_the_saved_tables():
    for path, text in pages.texts().items():
        assert path.read_text("utf-8") == text


def test_each_saved_table_is_on_the_results_page_or_linked_from_it():
    page = PAGES["results.md"].read_text("utf-8")
    left_out = [
        path.name
        for path in pages.DATA.glob("*.csv")
        if f"(results/{path.name})" not in page and pages.table(path.stem) not in page
    ]
    assert left_out == ["clean-runs.csv"]  # Its one cell is quoted.
