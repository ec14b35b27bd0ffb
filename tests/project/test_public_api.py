"""Programs depend on every line of public_api.txt, which lists what has been released.

Add a line for each new name or argument; never change or remove one.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import click
import pytest

from paceline.cli._commands import paceline as command_line

MODULES = ["", ".logs", ".torch", ".lightning", ".transformers", ".keras", ".tensorpack", ".tf1"]
MODULES += [".jax", ".cli", ".recipes", ".parsing", ".control_file", ".deadline", ".snapshots"]


def signature_of(thing):
    if inspect.isclass(thing) and inspect.isfunction(vars(thing).get("__init__")):
        thing = thing.__init__
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members_of(kind):
    """Its own, without the hooks that a framework's base class defines."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("paceline")]
    hooks = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return sorted(name for name in names if not (name in hooks and name.startswith("on_")))


def public_api():
    for suffix in MODULES:
        module = importlib.import_module(f"paceline{suffix}")
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            is_described = inspect.isclass(thing) or inspect.isroutine(thing)
            yield f"paceline{suffix}.{name}{signature_of(thing) if is_described else ''}"
            for member in members_of(thing) if inspect.isclass(thing) else []:
                yield f"paceline{suffix}.{name}.{member}{signature_of(getattr(thing, member))}"
    for name, command in command_line.commands.items():
        for each in command.params:
            flags = "/".join(each.opts) if isinstance(each, click.Option) else each.name.upper()
            yield f"$ paceline {name} {flags}"


def parameters_in(line):
    """Those that may be given by position, in order, and the others. Each is (name, default)."""
    line = re.sub("<.*?>", "...", line)  # A default that is a function.
    given = ast.parse(f"def f({line.partition('(')[2] or ')'}: pass").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults
    pairs = [
        *zip(ordered, defaults, strict=True),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    named = [(each.arg, default and ast.unparse(default)) for each, default in pairs]
    return named[: len(ordered)], named[len(ordered) :], (bool(given.vararg), bool(given.kwarg))


def takes_every_call(now, released):
    (ordered, named, starred), (old_ordered, old_named, old_starred) = map(
        parameters_in, (now, released)
    )
    defaults, old_defaults = dict(ordered + named), dict(old_ordered + old_named)
    return (
        [name for name, _ in ordered[: len(old_ordered)]] == [name for name, _ in old_ordered]
        and all(
            name in defaults and old in (None, defaults[name]) for name, old in old_defaults.items()
        )
        and all(
            default is not None for name, default in defaults.items() if name not in old_defaults
        )
        and all(new >= old for new, old in zip(starred, old_starred, strict=True))
        and not (old_starred[0] and len(ordered) > len(old_ordered))
    )


RELEASED = Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_every_released_name_still_takes_every_call_that_it_took():
    now = {line.partition("(")[0]: line for line in public_api()}
    lost = [line for line in RELEASED if line.partition("(")[0] not in now]
    assert lost == []
    assert [old for old in RELEASED if not takes_every_call(now[old.partition("(")[0]], old)] == []


def test_a_commands_arguments_keep_their_order():
    def arguments(lines):
        found = [line for line in lines if line.startswith("$") and line.split()[-1].isupper()]
        return sorted(found, key=lambda line: line.split()[2])  # By command, and stably.

    assert [line for line in arguments(public_api()) if line in RELEASED] == arguments(RELEASED)


def test_no_name_becomes_public_unnoticed():
    listed = {line.partition("(")[0] for line in RELEASED}
    assert [line for line in public_api() if line.partition("(")[0] not in listed] == []


@pytest.mark.parametrize(
    ("now", "passes"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=None, *, e=3, c=2, **more)", True),
        ("f(a=0, b=1, c=2)", True),
        ("f(b=1, a=0, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b=1, *, c=2, needed)", False),
        ("f(x, b=1, *, c=2)", False),
    ],
)
def test_a_new_optional_argument_passes_and_a_lost_or_reordered_one_fails(now, passes):
    assert takes_every_call(now, "f(a, b=1, *, c=2)") == passes
