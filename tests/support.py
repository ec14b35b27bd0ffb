"""Helpers that several test files share."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or file names")


def run(*command, env=None, cwd=None, timeout=600):
    """Run a command that must succeed, and return what it printed."""
    done = subprocess.run(
        [str(part) for part in command],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def python_path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def rates_of(controller, losses):
    """The rate that each update uses, when the updates give these losses."""
    rates = []
    for loss in losses:
        rates.append(controller.rate)
        controller.advance(loss)
    return rates


def migration_rows(heading):
    """The (theirs, ours) pairs in one section of docs/migrating.md."""
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| `(.+?)` \|", section, re.MULTILINE)
    assert rows
    return rows


def lists(series):
    return [part.tolist() for part in series]
