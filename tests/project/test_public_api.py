"""Programs depend on every line of public_api.txt. Add lines to it; never change or remove one."""

import importlib
import inspect
from pathlib import Path

import click

from paceline.cli._commands import paceline as command_line

MODULES = ["", ".logs", ".torch", ".lightning", ".transformers", ".keras", ".tensorpack", ".tf1"]
MODULES += [".jax", ".cli", ".recipes", ".parsing", ".control_file"]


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


def test_the_public_api_is_the_snapshot():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
