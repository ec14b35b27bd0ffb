"""Every public name of `logs` and `cli` has an example that runs, as do their classes' members."""

import doctest
import inspect

import pytest

from paceline import cli, logs

DOCUMENTED = {name: getattr(module, name) for module in (logs, cli) for name in module.__all__}
DOCUMENTED |= {
    f"{owner.__name__}.{name}": member
    for owner in (logs.Log, logs.CsvLog)
    for name, member in vars(owner).items()
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstrings_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = inspect.getdoc(DOCUMENTED[name])
    example = doctest.DocTestParser().get_doctest(docstring, dict(DOCUMENTED), name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0
