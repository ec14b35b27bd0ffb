"""The examples in the README, the docs and the docstrings run."""

import doctest
import re
import shlex

import pytest
from click.testing import CliRunner
from support import ROOT, run_python

import paceline as pace
from paceline.cli._commands import paceline as command_line

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert "pace" in names or "read" in names


def test_the_commands_in_the_docs_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text(
        "".join(f"step:{t} loss:{1 + 0.99**t}\n" for t in range(2000))
    )
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("paceline ")]
    assert [CliRunner().invoke(command_line, each).exit_code for each in commands] == [0] * 6


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[page].read_text("utf-8"))
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []


def test_the_docstrings_examples_give_what_they_show():
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name in pace.__all__:
        runner.run(
            parser.get_doctest(getattr(pace, name).__doc__ or "", dict(vars(pace)), name, None, 0)
        )
    assert (runner.failures, runner.tries >= 20) == (0, True)


def test_the_demo_learns_cuts_stops_by_itself_and_draws(tmp_path):
    printed = run_python(ROOT / "examples" / "digits.py", cwd=tmp_path)
    accuracies = re.findall(r"test accuracy ([\d.]+)%", printed)
    assert [float(each) > 95 for each in accuracies] == [True, True]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
